/* The portable kernels of each slot, best first. Every list ends in a comma, so that a plugin can
 * put kernels of its own on either side. */
#ifndef MOE_PORTABLE_KERNELS_H
#define MOE_PORTABLE_KERNELS_H

#include <moe/backend.h>

#ifdef __cplusplus
extern "C" {
#endif

/* No kernel is const: HIP's compiler would copy it to the device, where it does not link. */
extern moe_kernel portable_route_sieve, portable_route_merge, portable_route_warp;
extern moe_kernel portable_route_grad, portable_router;
extern moe_kernel portable_plan, portable_plan_windows, portable_plan_chunks;
extern moe_kernel portable_plan_sorted_windows, portable_plan_sorted;
extern moe_kernel portable_gather_by_token, portable_gather;
extern moe_kernel portable_combine_by_token, portable_combine_by_slot;
extern moe_kernel portable_combine_wgrad_by_slot, portable_combine_wgrad_by_token;
extern moe_kernel portable_act, portable_act_grad;

#define PORTABLE_ROUTE &portable_route_sieve, &portable_route_merge, &portable_route_warp,
#define PORTABLE_ROUTE_GRAD &portable_route_grad,
#define PORTABLE_PLAN &portable_plan, &portable_plan_windows,
#define PORTABLE_PLAN_CHUNKS &portable_plan_chunks,
#define PORTABLE_PLAN_SORTED &portable_plan_sorted_windows, &portable_plan_sorted,
#define PORTABLE_GATHER &portable_gather_by_token, &portable_gather,
#define PORTABLE_COMBINE &portable_combine_by_slot, &portable_combine_by_token,
#define PORTABLE_COMBINE_WGRAD &portable_combine_wgrad_by_token, &portable_combine_wgrad_by_slot,
#define PORTABLE_ACT &portable_act,
#define PORTABLE_ACT_GRAD &portable_act_grad,
#define PORTABLE_ROUTER &portable_router,

/* ---- Products ---- */

extern moe_kernel portable_matmul_dot, portable_matmul_tensor, portable_matmul_fma,
    portable_matmul_general;
extern moe_kernel portable_matmul_wgrad_bias, portable_matmul_wgrad_tensor,
    portable_matmul_wgrad_fma;
extern moe_kernel portable_matmul_act_tensor, portable_matmul_act_fma;
extern moe_kernel portable_matmul_act_grad_tensor, portable_matmul_act_grad_fma;

#define PORTABLE_MATMUL_TILES                                                                      \
    &portable_matmul_tensor, &portable_matmul_fma, &portable_matmul_general,
#define PORTABLE_MATMUL &portable_matmul_dot, PORTABLE_MATMUL_TILES
#define PORTABLE_MATMUL_WGRAD                                                                      \
    &portable_matmul_wgrad_bias, &portable_matmul_wgrad_tensor, &portable_matmul_wgrad_fma,
#define PORTABLE_MATMUL_ACT &portable_matmul_act_tensor, &portable_matmul_act_fma,
#define PORTABLE_MATMUL_ACT_GRAD &portable_matmul_act_grad_tensor, &portable_matmul_act_grad_fma,

/* ---- Vtables ---- */

#define GPU_SLOT(...) ((const moe_kernel *const[]){__VA_ARGS__ NULL})

/* The slots whose kernels multiply no matrices. */
#define PORTABLE_MEMORY_SLOTS                                                                      \
    [MOE_OP_ROUTE] = GPU_SLOT(PORTABLE_ROUTE),                                                     \
    [MOE_OP_ROUTE_GRAD] = GPU_SLOT(PORTABLE_ROUTE_GRAD), [MOE_OP_PLAN] = GPU_SLOT(PORTABLE_PLAN),  \
    [MOE_OP_PLAN_CHUNKS] = GPU_SLOT(PORTABLE_PLAN_CHUNKS),                                         \
    [MOE_OP_PLAN_SORTED] = GPU_SLOT(PORTABLE_PLAN_SORTED),                                         \
    [MOE_OP_GATHER] = GPU_SLOT(PORTABLE_GATHER), [MOE_OP_COMBINE] = GPU_SLOT(PORTABLE_COMBINE),    \
    [MOE_OP_COMBINE_WGRAD] = GPU_SLOT(PORTABLE_COMBINE_WGRAD),                                     \
    [MOE_OP_ACT] = GPU_SLOT(PORTABLE_ACT), [MOE_OP_ACT_GRAD] = GPU_SLOT(PORTABLE_ACT_GRAD)

/* The whole vtable of a plugin that has no kernels of its own. */
#define PORTABLE_SLOTS                                                                             \
    [MOE_OP_ROUTER] = GPU_SLOT(PORTABLE_ROUTER), [MOE_OP_MATMUL] = GPU_SLOT(PORTABLE_MATMUL),      \
    [MOE_OP_MATMUL_WGRAD] = GPU_SLOT(PORTABLE_MATMUL_WGRAD),                                       \
    [MOE_OP_MATMUL_ACT] = GPU_SLOT(PORTABLE_MATMUL_ACT),                                           \
    [MOE_OP_MATMUL_ACT_GRAD] = GPU_SLOT(PORTABLE_MATMUL_ACT_GRAD), PORTABLE_MEMORY_SLOTS

#ifdef __cplusplus
}
#endif
#endif

/* The portable kernels of each slot, best first. Every list ends in a comma, so that a plugin can
 * put kernels of its own on either side. */
#ifndef MOE_PORTABLE_KERNELS_H
#define MOE_PORTABLE_KERNELS_H

#include <moe/backend.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PORTABLE_ROUTE
#define PORTABLE_ROUTE_GRAD
#define PORTABLE_PLAN
#define PORTABLE_PLAN_CHUNKS
#define PORTABLE_GATHER
#define PORTABLE_COMBINE
#define PORTABLE_COMBINE_WGRAD
#define PORTABLE_ACT
#define PORTABLE_ACT_GRAD
#define PORTABLE_ROUTER

/* ---- Products ---- */

extern moe_kernel portable_matmul_dot, portable_matmul_tensor, portable_matmul_general;
extern moe_kernel portable_matmul_wgrad_bias, portable_matmul_wgrad_tensor,
    portable_matmul_wgrad_general;
extern moe_kernel portable_matmul_act_tensor, portable_matmul_act_grad_tensor;

#define PORTABLE_MATMUL &portable_matmul_dot, &portable_matmul_tensor, &portable_matmul_general,
#define PORTABLE_MATMUL_WGRAD                                                                      \
    &portable_matmul_wgrad_bias, &portable_matmul_wgrad_tensor, &portable_matmul_wgrad_general,
#define PORTABLE_MATMUL_ACT &portable_matmul_act_tensor,
#define PORTABLE_MATMUL_ACT_GRAD &portable_matmul_act_grad_tensor,

/* ---- Vtables ---- */

#define GPU_SLOT(...) ((const moe_kernel *const[]){__VA_ARGS__ NULL})

/* The slots whose kernels multiply no matrices. */
#define PORTABLE_MEMORY_SLOTS                                                                      \
    [MOE_OP_ROUTE] = GPU_SLOT(PORTABLE_ROUTE),                                                     \
    [MOE_OP_ROUTE_GRAD] = GPU_SLOT(PORTABLE_ROUTE_GRAD), [MOE_OP_PLAN] = GPU_SLOT(PORTABLE_PLAN),  \
    [MOE_OP_PLAN_CHUNKS] = GPU_SLOT(PORTABLE_PLAN_CHUNKS),                                         \
    [MOE_OP_GATHER] = GPU_SLOT(PORTABLE_GATHER), [MOE_OP_COMBINE] = GPU_SLOT(PORTABLE_COMBINE),    \
    [MOE_OP_COMBINE_WGRAD] = GPU_SLOT(PORTABLE_COMBINE_WGRAD),                                     \
    [MOE_OP_ACT] = GPU_SLOT(PORTABLE_ACT), [MOE_OP_ACT_GRAD] = GPU_SLOT(PORTABLE_ACT_GRAD)

/* The whole vtable of a plugin that has no kernels of its own. */
#define PORTABLE_SLOTS                                                                             \
    PORTABLE_MEMORY_SLOTS, [MOE_OP_ROUTER] = GPU_SLOT(PORTABLE_ROUTER),                            \
                           [MOE_OP_MATMUL] = GPU_SLOT(PORTABLE_MATMUL),                            \
                           [MOE_OP_MATMUL_WGRAD] = GPU_SLOT(PORTABLE_MATMUL_WGRAD),                \
                           [MOE_OP_MATMUL_ACT] = GPU_SLOT(PORTABLE_MATMUL_ACT),                    \
                           [MOE_OP_MATMUL_ACT_GRAD] = GPU_SLOT(PORTABLE_MATMUL_ACT_GRAD)

#ifdef __cplusplus
}
#endif
#endif

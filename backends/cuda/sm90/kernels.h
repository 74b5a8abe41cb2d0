/* The kernels that need Hopper. */
#ifndef MOE_SM90_KERNELS_H
#define MOE_SM90_KERNELS_H

#include "portable/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const moe_kernel sm90_matmul, sm90_matmul_wgrad, sm90_matmul_act, sm90_matmul_act_grad;
extern const moe_kernel sm90_matmul_skinny, sm90_experts_decode, sm90_layer_decode;
extern const moe_kernel sm90_matmul_padded, sm90_matmul_wgrad_padded, sm90_matmul_act_padded,
    sm90_matmul_act_grad_padded;

/* One kernel under two names: before the GEMM for the calls that suit it, and after it for any. */
typedef struct sm90_tiled_pair {
    moe_kernel suited, general;
} sm90_tiled_pair;
extern const sm90_tiled_pair sm90_tiled_matmul, sm90_tiled_matmul_wgrad, sm90_tiled_matmul_act,
    sm90_tiled_matmul_act_grad;

bool sm90_carries(void *device, const moe_kernel *kernel, const moe_op *op, const moe_kernel *own,
                  const moe_op *rider);

#define SM90_PRODUCT(op)                                                                           \
    &sm90_tiled_##op.suited, &sm90_##op, &sm90_##op##_padded, &sm90_tiled_##op.general

/* The whole vtable. On other GPUs these kernels decline, and leave the portable ones. */
#define HOPPER_SLOTS                                                                               \
    PORTABLE_MEMORY_SLOTS,                                                                         \
        [MOE_OP_MATMUL] = GPU_SLOT(&sm90_matmul_skinny, SM90_PRODUCT(matmul), PORTABLE_MATMUL),    \
        [MOE_OP_MATMUL_WGRAD] = GPU_SLOT(SM90_PRODUCT(matmul_wgrad), PORTABLE_MATMUL_WGRAD),       \
        [MOE_OP_MATMUL_ACT] = GPU_SLOT(SM90_PRODUCT(matmul_act), PORTABLE_MATMUL_ACT),             \
        [MOE_OP_MATMUL_ACT_GRAD] =                                                                 \
            GPU_SLOT(SM90_PRODUCT(matmul_act_grad), PORTABLE_MATMUL_ACT_GRAD),                     \
        [MOE_OP_ROUTER] = GPU_SLOT(PORTABLE_ROUTER),                                               \
        [MOE_OP_EXPERTS] = GPU_SLOT(&sm90_experts_decode, ),                                       \
        [MOE_OP_LAYER] = GPU_SLOT(&sm90_layer_decode, )

#ifdef __cplusplus
}
#endif
#endif

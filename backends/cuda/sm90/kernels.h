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

/* A kernel for the calls that it is expected to end soonest, and a later one for any. */
typedef struct sm90_pair {
    moe_kernel suited, general;
} sm90_pair;
extern const sm90_pair sm90_tiled_matmul, sm90_tiled_matmul_wgrad, sm90_tiled_matmul_act,
    sm90_tiled_matmul_act_grad;
extern const sm90_pair sm90_f32_matmul, sm90_f32_matmul_wgrad, sm90_f32_matmul_act,
    sm90_f32_matmul_act_grad;
extern const sm90_pair sm90_stream_matmul, sm90_stream_matmul_wgrad, sm90_stream_matmul_act;

/* About how long sm90_tiled_matmul takes for a call that it could take. */
double sm90_tiled_microseconds(const void *device, const moe_matmul_args *args);

/* Likewise the sooner of the tiled loop and the GEMM, for a call that a streamed kernel takes. */
double sm90_rival_microseconds(const void *device, const moe_op *op);

bool sm90_carries(void *device, const moe_kernel *kernel, const moe_op *op, const moe_kernel *own,
                  const moe_op *rider);

#define SM90_16_BIT(op)                                                                            \
    &sm90_tiled_##op.suited, &sm90_##op, &sm90_##op##_padded, &sm90_tiled_##op.general
#define SM90_STREAMED(op) &sm90_stream_##op.suited, SM90_16_BIT(op), &sm90_stream_##op.general
#define SM90_F32(op) &sm90_f32_##op.suited, &sm90_f32_##op.general

/* The whole vtable. On other GPUs these kernels decline, and leave the portable ones. */
#define HOPPER_SLOTS                                                                               \
    PORTABLE_MEMORY_SLOTS,                                                                         \
        [MOE_OP_MATMUL] = GPU_SLOT(&sm90_matmul_skinny, SM90_STREAMED(matmul),                     \
                                   &portable_matmul_dot, SM90_F32(matmul), PORTABLE_MATMUL_TILES), \
        [MOE_OP_MATMUL_WGRAD] =                                                                    \
            GPU_SLOT(SM90_STREAMED(matmul_wgrad), SM90_F32(matmul_wgrad), PORTABLE_MATMUL_WGRAD),  \
        [MOE_OP_MATMUL_ACT] =                                                                      \
            GPU_SLOT(SM90_STREAMED(matmul_act), SM90_F32(matmul_act), PORTABLE_MATMUL_ACT),        \
        [MOE_OP_MATMUL_ACT_GRAD] = GPU_SLOT(SM90_16_BIT(matmul_act_grad),                          \
                                            SM90_F32(matmul_act_grad), PORTABLE_MATMUL_ACT_GRAD),  \
        [MOE_OP_ROUTER] = GPU_SLOT(PORTABLE_ROUTER),                                               \
        [MOE_OP_EXPERTS] = GPU_SLOT(&sm90_experts_decode, ),                                       \
        [MOE_OP_LAYER] = GPU_SLOT(&sm90_layer_decode, )

#ifdef __cplusplus
}
#endif
#endif

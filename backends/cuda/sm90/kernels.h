/* The kernels that need Hopper. */
#ifndef MOE_SM90_KERNELS_H
#define MOE_SM90_KERNELS_H

#include <moe/backend.h>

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

#ifdef __cplusplus
}
#endif
#endif

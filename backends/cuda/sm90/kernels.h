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

/* Whether a call can be the second product of a chain. */
bool sm90_can_follow(void *device, const moe_op *op);

bool sm90_carries(void *device, const moe_kernel *kernel, const moe_op *op, const moe_op *rider);

#ifdef __cplusplus
}
#endif
#endif

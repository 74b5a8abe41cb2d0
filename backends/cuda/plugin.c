/* The CUDA backend's vtable. */
#include "launches.h"
#include "portable/kernels.h"
#include "portable/runtime.h"
#include "sm90/kernels.h"

#define SM90_PRODUCT(op)                                                                           \
    &sm90_tiled_##op.suited, &sm90_##op, &sm90_##op##_padded, &sm90_tiled_##op.general

static const moe_slot slots[MOE_OP_COUNT] = {
    PORTABLE_MEMORY_SLOTS,
    [MOE_OP_MATMUL] = GPU_SLOT(&sm90_matmul_skinny, SM90_PRODUCT(matmul), PORTABLE_MATMUL),
    [MOE_OP_MATMUL_WGRAD] = GPU_SLOT(SM90_PRODUCT(matmul_wgrad), PORTABLE_MATMUL_WGRAD),
    [MOE_OP_MATMUL_ACT] = GPU_SLOT(SM90_PRODUCT(matmul_act), PORTABLE_MATMUL_ACT),
    [MOE_OP_MATMUL_ACT_GRAD] = GPU_SLOT(SM90_PRODUCT(matmul_act_grad), PORTABLE_MATMUL_ACT_GRAD),
    [MOE_OP_ROUTER] = GPU_SLOT(PORTABLE_ROUTER),
    [MOE_OP_EXPERTS] = GPU_SLOT(&sm90_experts_decode, ),
    [MOE_OP_LAYER] = GPU_SLOT(&sm90_layer_decode, ),
};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend =
        GPU_BACKEND(slots, .close = cuda_close, .carries = sm90_carries, .flush = cuda_flush);
    return &backend;
}

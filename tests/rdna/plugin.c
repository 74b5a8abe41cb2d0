/* The stand-in with the two products alone, so that it builds quickly for each RDNA layout. */
#include "portable/kernels.h"
#include "portable/runtime.h"

static const moe_slot slots[MOE_OP_COUNT] = {
    [MOE_OP_MATMUL] = GPU_SLOT(PORTABLE_MATMUL),
    [MOE_OP_MATMUL_WGRAD] = GPU_SLOT(PORTABLE_MATMUL_WGRAD),
};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend = GPU_BACKEND(slots, .close = gpu_close);
    return &backend;
}

/* The HIP backend's vtable: the portable kernels of the CUDA backend, and no others. */
#include "../cuda/portable/kernels.h"
#include "../cuda/portable/runtime.h"

static const moe_slot slots[MOE_OP_COUNT] = {PORTABLE_SLOTS};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend = GPU_BACKEND(slots, .close = gpu_close);
    return &backend;
}

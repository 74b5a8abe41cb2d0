/* A backend that runs the portable GPU kernels on the CPU, for tests alone. */
#include "portable/kernels.h"
#include "portable/runtime.h"

static const moe_slot slots[MOE_OP_COUNT] = {PORTABLE_SLOTS};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend = GPU_BACKEND(slots, .close = gpu_close);
    return &backend;
}

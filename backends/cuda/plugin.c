/* The CUDA backend's vtable. */
#include "launches.h"
#include "portable/runtime.h"
#include "sm90/kernels.h"

static const moe_slot slots[MOE_OP_COUNT] = {HOPPER_SLOTS};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend =
        GPU_BACKEND(slots, .close = cuda_close, .carries = sm90_carries, .flush = cuda_flush);
    return &backend;
}

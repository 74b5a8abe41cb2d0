/* A backend that runs the cuda backend's kernels on the CPU, for tests alone. */
#include "portable/runtime.h"
#include "sm90/kernels.h"

/* With three clusters, small cases already make each take several turns. The other two divide their
 * work as the real cards do. */
const gpuDeviceProp standin_devices[] = {
    {"CPU stand-in for a small Hopper", STANDIN_MEMORY, 6, 9, 0, 227 << 10},
    {"CPU stand-in for an H100", STANDIN_MEMORY, 132, 9, 0, 227 << 10},
    {"CPU stand-in for an L4", STANDIN_MEMORY, 58, 8, 9, 99 << 10},
    {0},
};

static const moe_slot slots[MOE_OP_COUNT] = {HOPPER_SLOTS};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend =
        GPU_BACKEND(slots, .close = gpu_close, .carries = sm90_carries);
    return &backend;
}

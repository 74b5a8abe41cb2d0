/* A backend that runs the kernels that an H100 would on the CPU, for tests alone. */
#include "portable/runtime.h"
#include "sm90/kernels.h"

/* With three clusters, small cases already make each take several turns. */
const gpuDeviceProp standin_device = {.name = "CPU stand-in for Hopper",
                                      .totalGlobalMem = 1 << 30,
                                      .multiProcessorCount = 6,
                                      .major = 9,
                                      .sharedMemPerBlockOptin = 227 << 10};

static const moe_slot slots[MOE_OP_COUNT] = {HOPPER_SLOTS};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend =
        GPU_BACKEND(slots, .close = gpu_close, .carries = sm90_carries);
    return &backend;
}

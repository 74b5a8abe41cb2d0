/* Kernel launches, which a thread holds back until its call ends. */
#ifndef MOE_CUDA_LAUNCHES_H
#define MOE_CUDA_LAUNCHES_H

#include <cuda_runtime_api.h>
#include <moe/backend.h>

#include "portable/device.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MOST_LAUNCHES = 32, MOST_PARAMS = 16, MOST_PARAM_BYTES = 2048 };

/* A launch with its own copy of the kernel's parameters. */
typedef struct cuda_launch {
    const void *kernel;
    uint32_t grid[3], block[3];
    uint32_t cluster; /* blocks along x, or 1 to leave that to the kernel */
    uint32_t shared_bytes;
    uint16_t starts[MOST_PARAMS]; /* of each parameter within `params` */
    uint32_t param_bytes;
    char params[MOST_PARAM_BYTES];
} cuda_launch;

/* Makes room for the thread's next launch, for the caller to fill in. The device is current. */
cudaError_t cuda_hold(const gpu_device *device, cudaStream_t stream, cuda_launch **launch);

/* These are the backend's `flush` and `close`. */
moe_status cuda_flush(void *device, void *stream, moe_error *error);
void cuda_close(void *device);

/* Whether the stream runs its work in the current context. This one is in current.c. */
bool cuda_is_current(cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif

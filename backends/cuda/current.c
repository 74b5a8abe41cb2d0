/* Making a device current for one call. Going back by ordinal would not do: cudaSetDevice creates
 * a context, so a thread that had none would take memory on device 0. Its context is put back. */
#include <cudaTypedefs.h>
#include <pthread.h>

#include "launches.h"
#include "portable/runtime.h"

static PFN_cuCtxGetCurrent_v4000 get_context;
static PFN_cuCtxSetCurrent_v4000 set_context;
static PFN_cuStreamGetCtx_v9020 get_stream_context;

static void find_driver_functions(void) {
    enum { VERSION = 12000 };
    (void)cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", (void **)&get_context, VERSION,
                                           cudaEnableDefault, NULL);
    (void)cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", (void **)&set_context, VERSION,
                                           cudaEnableDefault, NULL);
    (void)cudaGetDriverEntryPointByVersion("cuStreamGetCtx", (void **)&get_stream_context, VERSION,
                                           cudaEnableDefault, NULL);
}

gpu_call gpu_enter(const gpu_device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_driver_functions);
    CUcontext context = NULL;
    if (!get_context || !set_context || !get_stream_context ||
        get_context(&context) != CUDA_SUCCESS)
        return (gpu_call){.status = cudaErrorInitializationError};

    /* A thread with no context is on device 0, and stays there if it is given that device's. */
    int current = 0;
    gpu_call call = {.status = context ? cudaGetDevice(&current) : cudaSuccess,
                     .previous.context = context};
    if (call.status == cudaSuccess && (!context || current != device->ordinal)) {
        call.switched = current != device->ordinal;
        call.status = cudaSetDevice(device->ordinal);
    }
    return call;
}

gpuError_t gpu_switch_back(gpu_call call) {
    return set_context(call.previous.context) == CUDA_SUCCESS ? cudaSuccess
                                                              : cudaErrorDeviceUninitialized;
}

bool cuda_is_current(cudaStream_t stream) {
    CUcontext current = NULL;
    CUcontext its = NULL;
    return get_context(&current) == CUDA_SUCCESS &&
           get_stream_context(stream, &its) == CUDA_SUCCESS && its == current;
}

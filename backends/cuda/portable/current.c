/* Making a device current for one call, where a thread's device is just an ordinal. */
#include "runtime.h"

gpu_call gpu_enter(const gpu_device *device) {
    int current = 0;
    gpu_call call = {gpuGetDevice(&current), false, {0}};
    if (call.status == gpuSuccess && current != device->ordinal) {
        call.switched = true;
        call.previous.ordinal = current;
        call.status = gpuSetDevice(device->ordinal);
    }
    return call;
}

gpuError_t gpu_switch_back(gpu_call call) { return gpuSetDevice(call.previous.ordinal); }

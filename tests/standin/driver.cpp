#include "driver.h"

#include <chrono>
#include <cstdlib>
#include <cstring>

const char *gpuGetErrorString(gpuError_t error) {
    static const char *const messages[] = {"no error", "out of memory",
                                           "the launch exceeds a limit of the device",
                                           "threads wait for others that never come"};
    return messages[error];
}

gpuError_t gpuGetDeviceCount(int *count) {
    *count = 0;
    while (standin_devices[*count].name)
        ++*count;
    return gpuSuccess;
}

gpuError_t gpuGetDevice(int *ordinal) {
    *ordinal = 0;
    return gpuSuccess;
}

gpuError_t gpuGetDeviceProperties(gpuDeviceProp *properties, int ordinal) {
    *properties = standin_devices[ordinal];
    return gpuSuccess;
}

/* The one attribute is the shared memory of a block. */
gpuError_t gpuDeviceGetAttribute(int *value, int, int ordinal) {
    *value = standin_devices[ordinal].sharedMemPerBlockOptin;
    return gpuSuccess;
}

gpuError_t gpuMalloc(void **address, size_t bytes) {
    return posix_memalign(address, 256, bytes) == 0 ? gpuSuccess : gpuErrorMemoryAllocation;
}

gpuError_t gpuFree(void *address) {
    std::free(address);
    return gpuSuccess;
}

gpuError_t gpuMemcpyAsync(void *to, const void *from, size_t bytes, int, gpuStream_t) {
    std::memcpy(to, from, bytes);
    return gpuSuccess;
}

gpuError_t gpuEventRecord(gpuEvent_t event, gpuStream_t) {
    using namespace std::chrono;
    *event = duration<double>(steady_clock::now().time_since_epoch()).count();
    return gpuSuccess;
}

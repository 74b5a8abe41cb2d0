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
    *count = 1;
    return gpuSuccess;
}

gpuError_t gpuGetDevice(int *ordinal) {
    *ordinal = 0;
    return gpuSuccess;
}

/* With three processors, small cases already make a block take several turns. */
gpuError_t gpuGetDeviceProperties(gpuDeviceProp *properties, int) {
    *properties = {"CPU stand-in for a GPU", size_t(1) << 30, 3, 0, 0};
    return gpuSuccess;
}

/* The one attribute is the shared memory of a block, which is 64 KB on most AMD hardware. */
gpuError_t gpuDeviceGetAttribute(int *value, int, int) {
    *value = 64 << 10;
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

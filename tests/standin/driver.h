/* The runtime calls, for devices whose memory is the host's and whose work is done by the
 * time a call returns. */
#ifndef MOE_STANDIN_DRIVER_H
#define MOE_STANDIN_DRIVER_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gpuError_t {
    gpuSuccess,
    gpuErrorMemoryAllocation,
    gpuErrorInvalidConfiguration,
    gpuErrorDeadlock
} gpuError_t;

enum {
    gpuDevAttrMaxSharedMemoryPerBlockOptin,
    gpuHostAllocMapped,
    gpuMemcpyDefault,
    gpuStreamCaptureModeRelaxed,
    gpuStreamNonBlocking
};

typedef int gpuStreamCaptureMode;
typedef void *gpuStream_t;
typedef double *gpuEvent_t; /* seconds */

typedef struct gpuDeviceProp {
    const char *name;
    size_t totalGlobalMem;
    int multiProcessorCount, major, minor, sharedMemPerBlockOptin;
} gpuDeviceProp;

/* Each plugin lists what it stands in for, up to an entry with no name. */
extern const gpuDeviceProp standin_devices[];
enum { STANDIN_MEMORY = 1 << 30 };

typedef struct gpuFuncAttributes {
    int ptxVersion;
} gpuFuncAttributes;

const char *gpuGetErrorString(gpuError_t error);
gpuError_t gpuGetDeviceCount(int *count);
gpuError_t gpuGetDevice(int *ordinal);
gpuError_t gpuGetDeviceProperties(gpuDeviceProp *properties, int ordinal);
gpuError_t gpuDeviceGetAttribute(int *value, int attribute, int ordinal);
gpuError_t gpuMalloc(void **address, size_t bytes);
gpuError_t gpuFree(void *address);
gpuError_t gpuMemcpyAsync(void *to, const void *from, size_t bytes, int kind, gpuStream_t stream);
gpuError_t gpuEventRecord(gpuEvent_t event, gpuStream_t stream);

#define gpuHostAlloc(address, bytes, flags) gpuMalloc(address, bytes)
#define gpuHostGetDevicePointer(address, host, flags) (*(address) = (host), gpuSuccess)
#define gpuFreeHost gpuFree
#define gpuEventCreate(event) gpuMalloc((void **)(event), sizeof(double))
#define gpuEventDestroy gpuFree
#define gpuEventElapsedTime(milliseconds, start, end)                                              \
    (*(milliseconds) = (float)(1e3 * (*(end) - *(start))), gpuSuccess)
#define gpuStreamCreateWithFlags(stream, flags) gpuMalloc(stream, 1)
#define gpuStreamDestroy gpuFree

#define NOTHING_TO_DO(argument) ((void)(argument), gpuSuccess)
#define gpuGetLastError() gpuSuccess
#define gpuSetDevice NOTHING_TO_DO
#define gpuEventSynchronize NOTHING_TO_DO
#define gpuStreamSynchronize NOTHING_TO_DO
#define gpuThreadExchangeStreamCaptureMode NOTHING_TO_DO
#define gpuStreamWaitEvent(stream, event, flags) ((void)(stream), NOTHING_TO_DO(event))
#define gpuFuncGetAttributes(attributes, kernel) NOTHING_TO_DO(kernel)

#ifdef __cplusplus
}
#endif
#endif

/* What cuda/portable/ needs from HIP, on AMD's platform or NVIDIA's. cuda/platform.h says what each
 * name means. C sees the runtime calls alone. */
#ifndef MOE_PLATFORM_H
#define MOE_PLATFORM_H

#ifdef __cplusplus
#include <hip/hip_runtime.h>
#else
#include <hip/hip_runtime_api.h>
#endif
#include <stdint.h>

/* ---- The runtime ---- */

#ifdef __HIP_PLATFORM_AMD__
#define gpuDevAttrMaxSharedMemoryPerBlockOptin hipDeviceAttributeMaxSharedMemoryPerBlock
#else
#define gpuDevAttrMaxSharedMemoryPerBlockOptin hipDeviceAttributeSharedMemPerBlockOptin
#endif
#define gpuDeviceGetAttribute hipDeviceGetAttribute
#define gpuDeviceProp hipDeviceProp_t
#define gpuErrorMemoryAllocation hipErrorOutOfMemory
#define gpuError_t hipError_t
#define gpuEventCreate hipEventCreate
#define gpuEventDestroy hipEventDestroy
#define gpuEventElapsedTime hipEventElapsedTime
#define gpuEventRecord hipEventRecord
#define gpuEventSynchronize hipEventSynchronize
#define gpuEvent_t hipEvent_t
#define gpuFree hipFree
#define gpuFreeHost hipHostFree
#define gpuFuncAttributes hipFuncAttributes
#define gpuFuncGetAttributes hipFuncGetAttributes
#define gpuGetDevice hipGetDevice
#define gpuGetDeviceCount hipGetDeviceCount
#define gpuGetDeviceProperties hipGetDeviceProperties
#define gpuGetErrorString hipGetErrorString
#define gpuGetLastError hipGetLastError
#define gpuHostAlloc hipHostMalloc
#define gpuHostAllocMapped (hipHostMallocMapped | hipHostMallocCoherent)
#define gpuHostGetDevicePointer hipHostGetDevicePointer
#define gpuMalloc hipMalloc
#define gpuMemcpyAsync hipMemcpyAsync
#define gpuMemcpyDefault hipMemcpyDefault
#define gpuSetDevice hipSetDevice
#define gpuStreamCaptureMode hipStreamCaptureMode
#define gpuStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define gpuStreamCreateWithFlags hipStreamCreateWithFlags
#define gpuStreamDestroy hipStreamDestroy
#define gpuStreamNonBlocking hipStreamNonBlocking
#define gpuStreamSynchronize hipStreamSynchronize
#define gpuStreamWaitEvent hipStreamWaitEvent
#define gpuStream_t hipStream_t
#define gpuSuccess hipSuccess
#define gpuThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode

#ifdef __cplusplus
#include "../cuda/portable/device.h"

#ifdef __HIP_PLATFORM_AMD__
#include "intrinsics.cuh"
#else
#include "../cuda/intrinsics.cuh"
#endif

/* ---- Launching ---- */

inline int gpu_cluster_limit(const gpu_device &) { return 1; }

template <class... Params>
gpuError_t gpu_launch([[maybe_unused]] const gpu_device &device, gpuStream_t stream,
                      void (*kernel)(Params...), dim3 grid, unsigned /* cluster */, dim3 block,
                      size_t shared_bytes, Params... params) {
    const auto *const function = reinterpret_cast<const void *>(kernel);
#ifdef __HIP_PLATFORM_NVIDIA__
    /* AMD grants a block all of the shared memory; NVIDIA wants to be asked. */
    if (shared_bytes > 0) {
        hipFuncAttributes needs;
        hipError_t status = hipFuncGetAttributes(&needs, function);
        if (status == hipSuccess && needs.maxDynamicSharedSizeBytes < int(shared_bytes))
            status = hipFuncSetAttribute(function, hipFuncAttributeMaxDynamicSharedMemorySize,
                                         device.shared_bytes - int(needs.sharedSizeBytes));
        if (status != hipSuccess)
            return status;
    }
#endif
    void *addresses[] = {&params...};
    return hipLaunchKernel(function, grid, block, addresses, shared_bytes, stream);
}

#endif
#endif

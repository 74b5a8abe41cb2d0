/* What portable/ needs from NVIDIA's toolkit. Another platform supplies the same names in its own
 * platform.h, which the include path selects. C sees the runtime calls alone. */
#ifndef MOE_PLATFORM_H
#define MOE_PLATFORM_H

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <string.h>

/* ---- The runtime ---- */

#define gpuDevAttrMaxSharedMemoryPerBlockOptin cudaDevAttrMaxSharedMemoryPerBlockOptin
#define gpuDeviceGetAttribute cudaDeviceGetAttribute
#define gpuDeviceProp struct cudaDeviceProp
#define gpuErrorMemoryAllocation cudaErrorMemoryAllocation
#define gpuError_t cudaError_t
#define gpuEventCreate cudaEventCreate
#define gpuEventDestroy cudaEventDestroy
#define gpuEventElapsedTime cudaEventElapsedTime
#define gpuEventRecord cudaEventRecord
#define gpuEventSynchronize cudaEventSynchronize
#define gpuEvent_t cudaEvent_t
#define gpuFree cudaFree
#define gpuFreeHost cudaFreeHost
#define gpuFuncAttributes cudaFuncAttributes
#define gpuFuncGetAttributes cudaFuncGetAttributes
#define gpuGetDeviceCount cudaGetDeviceCount
#define gpuGetDeviceProperties cudaGetDeviceProperties
#define gpuGetErrorString cudaGetErrorString
#define gpuGetLastError cudaGetLastError
#define gpuHostAlloc cudaHostAlloc
#define gpuHostAllocMapped cudaHostAllocMapped
#define gpuHostGetDevicePointer cudaHostGetDevicePointer
#define gpuMalloc cudaMalloc
#define gpuMemcpyAsync cudaMemcpyAsync
#define gpuMemcpyDefault cudaMemcpyDefault
#define gpuStreamCaptureMode enum cudaStreamCaptureMode
#define gpuStreamCaptureModeRelaxed cudaStreamCaptureModeRelaxed
#define gpuStreamCreateWithFlags cudaStreamCreateWithFlags
#define gpuStreamDestroy cudaStreamDestroy
#define gpuStreamNonBlocking cudaStreamNonBlocking
#define gpuStreamSynchronize cudaStreamSynchronize
#define gpuStreamWaitEvent cudaStreamWaitEvent
#define gpuStream_t cudaStream_t
#define gpuSuccess cudaSuccess
#define gpuThreadExchangeStreamCaptureMode cudaThreadExchangeStreamCaptureMode

#ifdef __CUDACC__
#include "intrinsics.cuh"
#include "launches.h"

/* ---- Launching ---- */

/* The limit belongs to the kernel, so threads that need different sizes agree on the largest. */
inline cudaError_t grant_shared_memory(const gpu_device &device, const void *kernel) {
    const auto place = reinterpret_cast<uintptr_t>(kernel) % GPU_GRANT_PLACES;
    auto *granted = const_cast<const void **>(&device.granted[place]);
    if (__atomic_load_n(granted, __ATOMIC_ACQUIRE) == kernel)
        return cudaSuccess;
    cudaFuncAttributes needs;
    cudaError_t status = cudaFuncGetAttributes(&needs, kernel);
    if (status == cudaSuccess)
        status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      device.shared_bytes - int(needs.sharedSizeBytes));
    if (status == cudaSuccess)
        __atomic_store_n(granted, kernel, __ATOMIC_RELEASE);
    return status;
}

inline int gpu_cluster_limit(const gpu_device &device) {
    return device.code_version >= 90 ? GPU_MAX_CLUSTER : 1;
}

/* Adds a kernel to those that the backend's `flush` enqueues on the current device. */
template <class... Params>
gpuError_t gpu_launch(const gpu_device &device, gpuStream_t stream, void (*kernel)(Params...),
                      dim3 grid, unsigned cluster, dim3 block, size_t shared_bytes,
                      Params... params) {
    constexpr size_t ALWAYS_GRANTED = 32 << 10; /* of 48 KB; the rest is for static arrays */
    if (shared_bytes > ALWAYS_GRANTED) {
        const cudaError_t status =
            grant_shared_memory(device, reinterpret_cast<const void *>(kernel));
        if (status != cudaSuccess)
            return status;
    }
    static_assert(sizeof...(Params) <= MOST_PARAMS &&
                  (sizeof(Params) + ... + 0) <= MOST_PARAM_BYTES);
    cuda_launch *launch = nullptr;
    const cudaError_t status = cuda_hold(&device, stream, &launch);
    if (status != cudaSuccess)
        return status;
    memset(launch, 0, offsetof(cuda_launch, params));
    launch->kernel = reinterpret_cast<const void *>(kernel);
    memcpy(launch->grid, &grid, sizeof launch->grid);
    memcpy(launch->block, &block, sizeof launch->block);
    launch->cluster = cluster;
    launch->shared_bytes = uint32_t(shared_bytes);
    uint16_t *start = launch->starts;
    [[maybe_unused]] const auto add = [&](const auto &param) {
        *start++ = uint16_t(launch->param_bytes);
        memcpy(launch->params + launch->param_bytes, &param, sizeof param);
        launch->param_bytes += sizeof param;
    };
    (add(params), ...);
    return cudaSuccess;
}

#endif
#endif

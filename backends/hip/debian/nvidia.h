/* Included before every file when Debian 12's HIP 5.2 headers for NVIDIA meet CUDA 13. Those
 * headers wrap calls that CUDA has since changed or dropped. libmoe uses none of them, so they only
 * have to compile. C needs -fms-extensions. */
#ifndef MOE_HIP_DEBIAN_NVIDIA_H
#define MOE_HIP_DEBIAN_NVIDIA_H
#pragma GCC system_header

#include <cuda.h>
#include <cuda_profiler_api.h>
#include <cuda_runtime.h>

struct textureReference;

#ifdef __cplusplus
#include <cuda_fp16.h>
template <class T, int D, enum cudaTextureReadMode M>
struct texture;
struct older_properties : cudaDeviceProp {
#else
struct older_properties {
    struct cudaDeviceProp;
#endif
    int clockRate, memoryClockRate, computeMode, cooperativeMultiDeviceLaunch,
        kernelExecTimeoutEnabled;
};

static inline cudaError_t get_older_properties(struct older_properties *properties, int device) {
    __builtin_memset(properties, 0, sizeof *properties);
    return cudaGetDeviceProperties((struct cudaDeviceProp *)properties, device);
}

#undef cuCtxCreate
#define cuCtxCreate(...) CUDA_ERROR_NOT_SUPPORTED
#define cudaBindTexture(...) cudaErrorNotSupported
#define cudaBindTexture2D(...) cudaErrorNotSupported
#define cudaBindTextureToArray(...) cudaErrorNotSupported
#define cudaDevAttrCooperativeMultiDeviceLaunch cudaDevAttrReserved96
#define cudaDeviceProp older_properties
#define cudaGetDeviceProperties get_older_properties
#define cudaChooseDevice(...) cudaErrorNotSupported
#define cudaGetTextureAlignmentOffset(...) cudaErrorNotSupported
#define cudaGraphAddDependencies(...) cudaErrorNotSupported
#define cudaGraphGetEdges(...) cudaErrorNotSupported
#define cudaGraphNodeGetDependencies(...) cudaErrorNotSupported
#define cudaGraphNodeGetDependentNodes(...) cudaErrorNotSupported
#define cudaGraphRemoveDependencies(...) cudaErrorNotSupported
#define cudaLaunchCooperativeKernelMultiDevice(...) cudaErrorNotSupported
#define cudaMemAdvise(...) cudaErrorNotSupported
#define cudaMemPrefetchAsync(...) cudaErrorNotSupported
#define cudaStreamGetCaptureInfo_v2(...) cudaErrorNotSupported
#define cudaStreamUpdateCaptureDependencies(...) cudaErrorNotSupported
#define cudaUnbindTexture(...) cudaErrorNotSupported

#include <hip/hip_runtime_api.h>

/* ---- What libmoe uses, and HIP 5.2 lacks on NVIDIA ---- */

static inline hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    return hipCUDAErrorTohipError(cudaThreadExchangeStreamCaptureMode(mode));
}

static inline hipError_t get_newer_attribute(int *value, hipDeviceAttribute_t which, int device) {
    if (which != hipDeviceAttributeSharedMemPerBlockOptin)
        return hipDeviceGetAttribute(value, which, device);
    return hipCUDAErrorTohipError(
        cudaDeviceGetAttribute(value, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
}
#define hipDeviceGetAttribute get_newer_attribute

#endif

/* Included before every kernel file when Debian 12's HIP 5.2 headers meet a clang and device
 * libraries that are recent enough for today's GPUs. ROCm 6 and 7 need none of this. */
#ifndef MOE_HIP_DEBIAN_AMD_H
#define MOE_HIP_DEBIAN_AMD_H

/* Clang 22 has stopped defining this. */
#if defined(__GFX11__) || defined(__GFX12__)
#define __AMDGCN_WAVEFRONT_SIZE 32
#else
#define __AMDGCN_WAVEFRONT_SIZE 64
#endif

#include <hip/hip_runtime.h>

/* The device libraries have stopped defining this, which __syncthreads and the fences call. */
extern "C" __device__ inline __attribute__((always_inline)) void
__atomic_work_item_fence(__cl_mem_fence_flags, __memory_order, __memory_scope scope) {
    if (scope == __memory_scope_work_group)
        __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
    else if (scope == __memory_scope_device)
        __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    else
        __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}

#endif

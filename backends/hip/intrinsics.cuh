/* The device functions of cuda/intrinsics.cuh, on AMD. */
#ifndef MOE_HIP_INTRINSICS_CUH
#define MOE_HIP_INTRINSICS_CUH

#include <hip/hip_runtime.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__

/* A kernel starts only after those before it have ended. */
DEVICE void await_earlier_kernels() {}

DEVICE unsigned char *dynamic_shared() {
    extern __shared__ __attribute__((aligned(16))) unsigned char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

DEVICE void store_streaming(uint4 *to, uint4 value) { *to = value; }
DEVICE uint4 load_streaming(const uint4 *from) { return *from; }
DEVICE void prefetch_bytes(const void *, int) {}

/* ---- Warps: a wavefront of 32 lanes, or either half of one of 64 ---- */

template <class T>
DEVICE T shuffle(T value, int lane) {
    return __shfl(value, lane & 31, 32);
}

template <class T>
DEVICE T shuffle_xor(T value, int mask) {
    return __shfl_xor(value, mask, 32);
}

DEVICE uint32_t warp_ballot(bool condition) {
    return uint32_t(__ballot(condition) >> (__lane_id() & 32));
}

DEVICE uint32_t warp_max(uint32_t value) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2)
        value = __builtin_elementwise_max(value, shuffle_xor(value, step));
    return value;
}

/* Lanes run in step, so only the compiler needs to be told. */
DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#include "../cuda/portable/lone_block.cuh"
#include "numbers.cuh"

#endif

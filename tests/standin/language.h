/* The part of the CUDA and HIP languages that the portable kernels use, in plain C++. */
#ifndef MOE_STANDIN_LANGUAGE_H
#define MOE_STANDIN_LANGUAGE_H

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

#include "fibers.h"

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ thread_local /* a block has a thread of the host to itself */
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __fdividef(float x, float y) { return x / y; }
#define rsqrtf(x) (1.0f / sqrtf(x)) /* which only recent C libraries have */
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(int(bits)); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
    return uint32_t((uint64_t(high) << 32 | low) >> shift % 32);
}
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }

inline void __syncthreads() { standin::sync_block(); }

inline bool __syncthreads_or(bool condition) {
    __shared__ bool any;
    any = false;
    __syncthreads();
    any |= condition;
    __syncthreads();
    const bool result = any;
    __syncthreads();
    return result;
}

/* Fibers are never interrupted. */
template <class T>
T atomicAdd(T *sum, std::common_type_t<T> value) {
    const T before = *sum;
    *sum += value;
    return before;
}

inline uint32_t atomicOr(uint32_t *word, uint32_t bits) {
    const uint32_t before = *word;
    *word |= bits;
    return before;
}

inline uint32_t atomicMax(uint32_t *word, uint32_t value) {
    const uint32_t before = *word;
    *word = value > before ? value : before;
    return before;
}

inline int atomicExch(int *word, int value) {
    const int before = *word;
    *word = value;
    return before;
}

#endif

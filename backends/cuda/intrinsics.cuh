/* The device functions of platform.h, for NVIDIA's GPUs. */
#ifndef MOE_INTRINSICS_CUH
#define MOE_INTRINSICS_CUH

#include <stdint.h>

#define DEVICE __device__ __forceinline__

/* Every thread of every kernel calls this before it touches global memory that an earlier one may
 * still use. It also lets the next kernel start, up to the same point. Kernels take no
 * `const __restrict__` pointer, as the compiler may move a load through one above this wait. */
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* The shared bytes that the launch asked for, aligned to 16. */
DEVICE unsigned char *dynamic_shared() {
    extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

/* A store of data that will not be read soon, and should push nothing else out of the cache. */
DEVICE void store_streaming(uint4 *to, uint4 value) { __stcs(to, value); }

/* Likewise a load of data that will not be read again. */
DEVICE uint4 load_streaming(const uint4 *from) { return __ldcs(from); }

/* A hint to bring whole aligned vectors into the cache. */
DEVICE void prefetch_bytes([[maybe_unused]] const void *from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/* ---- Warps: 32 consecutive threads, which all make each of these calls together ---- */

template <class T>
DEVICE T shuffle(T value, int lane) {
    return __shfl_sync(~0u, value, lane);
}

template <class T>
DEVICE T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

/* A bit for each lane whose condition holds. */
DEVICE uint32_t warp_ballot(bool condition) { return __ballot_sync(~0u, condition); }

DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

/* A barrier for the warp, which also orders its accesses to memory. */
DEVICE void sync_warp() { __syncwarp(); }

/* ---- Clusters, from Hopper on: every thread of every block makes the three barrier calls ---- */

#if __CUDA_ARCH__ >= 900
/* The two halves of a barrier, after which a block may use the others' shared memory. */
DEVICE void signal_cluster_start() { __cluster_barrier_arrive_relaxed(); }
DEVICE void await_cluster_start() { __cluster_barrier_wait(); }

/* A barrier that orders accesses to memory. */
DEVICE void sync_cluster() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
}

/* The same place in another block's shared memory. */
DEVICE int *shared_of_block(int *own, int block) {
    return static_cast<int *>(__cluster_map_shared_rank(own, block));
}
#else
#include "portable/lone_block.cuh"
#endif

/* ---- 16-bit floats: conversions round to nearest even ---- */

struct f16 {
    uint16_t bits;
};
struct bf16 {
    uint16_t bits;
};

DEVICE float to_float(bf16 value) { return __uint_as_float(uint32_t(value.bits) << 16); }

DEVICE float to_float(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

/* Two values of type T in one word. */
template <class T>
DEVICE uint32_t pack_pair(float low, float high);

template <>
DEVICE uint32_t pack_pair<f16>(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <>
DEVICE uint32_t pack_pair<bf16>(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* ---- Arithmetic ---- */

/* Unlike fminf and fmaxf, these give NaN if either operand is. */
DEVICE float min_or_nan(float a, float b) {
    float least;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
    return least;
}

DEVICE float max_or_nan(float a, float b) {
    float most;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
    return most;
}

/* Good to 11 bits. */
DEVICE float fast_tanh(float x) {
    float y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* These are good to 22 bits. Subnormal numbers may count as 0. */
DEVICE float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float fast_sqrt(float x) {
    float y;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

#endif

/* Sums and scans. A warp is a logical group of 32 lanes, so a wavefront of 64 is two of them.
 * Blocks are one-dimensional, and a whole number of warps. */
#ifndef MOE_PORTABLE_WARP_CUH
#define MOE_PORTABLE_WARP_CUH

#include "platform.h"

constexpr int WARP = 32;

DEVICE int lane_id() { return int(threadIdx.x % WARP); }
DEVICE int warp_id() { return int(threadIdx.x / WARP); }

/* A bit for each lane before this one. */
DEVICE uint32_t earlier_lanes() { return (1u << lane_id()) - 1; }

/* Every lane gets the sum over its aligned run of `lanes`, a power of two, in a fixed order. */
template <class T>
DEVICE T warp_sum(T value, int lanes = WARP) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2)
        if (step < lanes)
            value += shuffle_xor(value, step);
    return value;
}

/* Likewise the largest value. A NaN is passed over. */
DEVICE float warp_largest(float value, int lanes = WARP) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2)
        if (step < lanes)
            value = fmaxf(value, shuffle_xor(value, step));
    return value;
}

/* The sum over this lane and the earlier ones of its run. */
template <class T>
DEVICE T warp_scan(T value, int lanes = WARP) {
    for (int step = 1; step < lanes; step *= 2) {
        const T earlier = shuffle(value, (lane_id() - step) & (WARP - 1));
        value += (lane_id() & (lanes - 1)) >= step ? earlier : 0;
    }
    return value;
}

template <class T>
struct Scan {
    T before, total;
};

/* The sums over the earlier threads of a block of up to THREADS, and over all. It is a barrier. */
template <int THREADS, class T>
DEVICE Scan<T> block_scan(T value) {
    __shared__ __align__(16) T warp_totals[THREADS / WARP];
    const T within_warp = warp_scan(value);
    __syncthreads();
    if (lane_id() == WARP - 1)
        warp_totals[warp_id()] = within_warp;
    if (threadIdx.x >= blockDim.x / WARP && threadIdx.x < THREADS / WARP)
        warp_totals[threadIdx.x] = 0;
    __syncthreads();
    Scan<T> scan = {within_warp - value, 0};
#pragma unroll
    for (int warp = 0; warp < THREADS / WARP; warp++) {
        const T total = warp_totals[warp];
        scan.before += warp < warp_id() ? total : 0;
        scan.total += total;
    }
    return scan;
}

#endif

/* Sums and scans. A warp is a logical group of 32 lanes, so a wavefront of 64 is two of them.
 * Blocks are one-dimensional, and a whole number of warps. */
#ifndef MOE_PORTABLE_WARP_CUH
#define MOE_PORTABLE_WARP_CUH

#include <type_traits>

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

struct Add {
    template <class T>
    DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

/* The sum over this lane and the earlier ones of its run, or another join that zero leaves alone.
 */
template <class T, class Join = Add>
DEVICE T warp_scan(T value, int lanes = WARP, Join join = {}) {
    for (int step = 1; step < lanes; step *= 2) {
        const T earlier = shuffle(value, (lane_id() - step) & (WARP - 1));
        value = join(value, (lane_id() & (lanes - 1)) >= step ? earlier : T(0));
    }
    return value;
}

/* Each lane has a span, and `turns` warps have the same ones. They take turns at 32 numbers of
 * each, for which they call body(number). */
template <class Body>
DEVICE void share_spans(uint32_t begin, uint32_t end, uint32_t turn, uint32_t turns, Body body) {
    begin += (turn + lane_id()) % turns * WARP;
    for (uint32_t left = warp_ballot(begin < end); left; left &= left - 1) {
        const uint32_t last = shuffle(end, __ffs(left) - 1);
#pragma unroll 1
        for (uint32_t at = shuffle(begin, __ffs(left) - 1) + lane_id(); at < last;
             at += turns * WARP)
            body(at);
    }
}

template <class T>
struct Scan {
    T before, total;
};

/* The sum, or another join that zero leaves alone, over the earlier lanes and over all. */
template <class T, class Join = Add>
DEVICE Scan<T> lanes_scan(T value, Join join = {}) {
    const T through = warp_scan(value, WARP, join), total = shuffle(through, WARP - 1);
    if constexpr (std::is_same_v<Join, Add>) {
        return {through - value, total};
    } else {
        const T before = shuffle(through, (lane_id() - 1) & (WARP - 1));
        return {lane_id() > 0 ? before : T(0), total};
    }
}

/* Likewise over the block's threads. It is a barrier. */
template <class T, class Join = Add>
DEVICE Scan<T> block_scan(T value, Join join = {}) {
    __shared__ T warp_totals[WARP];
    const Scan<T> lanes = lanes_scan(value, join);
    __syncthreads();
    if (lane_id() == 0)
        warp_totals[warp_id()] = lanes.total;
    __syncthreads();
    const Scan<T> warps =
        lanes_scan(lane_id() < int(blockDim.x / WARP) ? warp_totals[lane_id()] : T(0), join);
    return {join(shuffle(warps.before, warp_id()), lanes.before), warps.total};
}

#endif

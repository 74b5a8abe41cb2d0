/* Sorting networks over registers. All put the largest first. */
#ifndef MOE_PORTABLE_ROUTING_SORT_CUH
#define MOE_PORTABLE_ROUTING_SORT_CUH

#include "../launch.cuh"
#include "../warp.cuh"

DEVICE float larger_of(float a, float b) { return fmaxf(a, b); }
DEVICE float smaller_of(float a, float b) { return fminf(a, b); }
DEVICE uint32_t larger_of(uint32_t a, uint32_t b) { return most(a, b); }
DEVICE uint32_t smaller_of(uint32_t a, uint32_t b) { return least(a, b); }

template <class T>
DEVICE void put_in_order(T &larger, T &smaller) {
    const T first = larger;
    larger = larger_of(first, smaller);
    smaller = smaller_of(first, smaller);
}

/* Batcher's odd-even merge sort. */
template <class T, int N>
DEVICE void sort_network(T (&values)[N]) {
    constexpr int LEVELS = log2_of(N);
#pragma unroll
    for (int level = 0; level < LEVELS; level++)
#pragma unroll
        for (int stage = 0; stage < LEVELS; stage++)
#pragma unroll
            for (int i = 0; i < N; i++) {
                const int gap = 1 << level >> stage;
                if (gap > 0 && (i ^ (i + gap)) < 2 << level && bool(i & gap) == (stage > 0))
                    put_in_order(values[i], values[(i + gap) % N]);
            }
}

/* For values that rise and then fall, or the reverse. */
template <class T, int N>
DEVICE void sort_bitonic(T (&values)[N]) {
#pragma unroll
    for (int gap = N / 2; gap > 0; gap /= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            if (!(i & gap))
                put_in_order(values[i], values[i | gap]);
}

/* For the whole warp: value i meets value i ^ MIRROR of the lane whose number differs by the bits
 * of `partner`. The lane that has the bit `later` keeps the smaller. */
template <int MIRROR, class T, int N>
DEVICE void exchange_across(T (&values)[N], int partner, int later) {
    T others[N];
#pragma unroll
    for (int i = 0; i < N; i++)
        others[i] = shuffle_xor(values[i ^ MIRROR], partner);
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] =
            lane_id() & later ? smaller_of(values[i], others[i]) : larger_of(values[i], others[i]);
}

#endif

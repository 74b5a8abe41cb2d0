/* Looking up consecutive numbers in a list that ascends, with few loads that wait for each other.
 *
 * A warp first finds the entries between its first number and its last, 16 probes at a time. Among
 * those each lane finds the start of one step of 32 numbers. That leaves every number only the few
 * entries between two of those. */
#ifndef MOE_PORTABLE_SEARCH_CUH
#define MOE_PORTABLE_SEARCH_CUH

#include "elements.cuh"
#include "warp.cuh"

/* How many entries are at most a number, which each half of the warp has its own of. */
template <class Entry>
DEVICE int search_together(uint32_t number, int length, Entry entry) {
    constexpr int HALF = WARP / 2;
    uint32_t low = 0, high = length;
#pragma unroll 1
    for (uint32_t left = length; left > 0;) {
        const uint32_t step = ceil_div(left, HALF), probe = low + (lane_id() % HALF + 1) * step - 1;
        const uint32_t fails = ~warp_ballot(probe < high && entry(int(probe)) <= number);
        const int passes = __ffs(fails >> (lane_id() & HALF) | 1u << HALF) - 1;
        low += passes * step;
        left = step - 1;
        high = least(high, low + left);
    }
    return int(low);
}

/* For a whole warp. Calls body(number, how many entries are at most that) for each number from
 * `begin` up to `end`. Those counts are within 0..length even if the list does not ascend. */
template <class Entry, class Body>
DEVICE void search_run(uint32_t begin, uint32_t end, int length, Entry entry, Body body) {
    const auto search = [&](uint32_t number, int low, int high) {
        return low + count_while(high - low, [&](int i) { return entry(low + i) <= number; });
    };
    if (begin >= end)
        return;
    const int found = search_together(lane_id() < WARP / 2 ? begin : end - 1, length, entry);
    const int lowest = shuffle(found, 0), highest = shuffle(found, WARP - 1);
#pragma unroll 1
    for (uint32_t first = begin; first < end;) {
        const uint32_t start = first + lane_id() * WARP;
        const int bound = start >= end     ? highest
                          : start == begin ? lowest
                                           : search(start, lowest, highest);
#pragma unroll 1
        for (int step = 0; step + 1 < WARP && first < end; step++, first += WARP) {
            const int low = shuffle(bound, step), high = shuffle(bound, step + 1);
            if (const uint32_t number = first + lane_id(); number < end)
                body(number, search(number, low, high));
        }
    }
}

/* The same for every thread of `blocks` blocks, of which this is number `block`. */
template <class Entry, class Body>
DEVICE void search_all(uint32_t begin, uint32_t end, uint32_t block, uint32_t blocks, int length,
                       Entry entry, Body body) {
    const uint32_t share = ceil_div(end - begin, blocks * blockDim.x) * WARP;
    begin += (block * (blockDim.x / WARP) + warp_id()) * share;
    search_run(begin, least(begin + share, end), length, entry, body);
}

#endif

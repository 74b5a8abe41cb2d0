/* Reading segments of a list as if they were one, however their lengths differ. */
#ifndef MOE_PORTABLE_SEGMENTS_CUH
#define MOE_PORTABLE_SEGMENTS_CUH

#include "launch.cuh"
#include "warp.cuh"

/* In the shared memory of a block of THREADS, which has a segment for each. Their entries are
 * numbered in order. */
template <int THREADS>
struct Segments {
    uint32_t ends[THREADS];   /* the entries up to each segment's end */
    uint32_t shifts[THREADS]; /* from their numbers to their places in the list */

    /* For the whole block. A list is made of runs, and a table says where each of their `count`
     * parts ends. This takes one part of each run from `first` on, and returns their entries. */
    DEVICE uint32_t take(const int32_t *table, int count, int part, uint32_t first, uint32_t runs,
                         uint32_t run_length) {
        const uint32_t run = first + threadIdx.x;
        const int32_t *row = table + int64_t(run) * count;
        const int begin = run < runs && part > 0 ? row[part - 1] : 0;
        const int length = run < runs ? row[part] - begin : 0;
        const Scan<int> scan = block_scan(length);
        ends[threadIdx.x] = scan.before + length;
        shifts[threadIdx.x] = run * run_length + begin - scan.before;
        __syncthreads();
        return scan.total;
    }

    /* Which of the first `used` segments hold entries number(0), number(1) and so on. */
    template <int N, class Number>
    DEVICE void find(Number number, uint32_t used, int (&segments)[N]) const {
#pragma unroll
        for (int &segment : segments)
            segment = 0;
#pragma unroll 1
        for (int step = (1 << (32 - __clz(most(used, 1) - 1))) / 2; step > 0; step /= 2)
#pragma unroll
            for (int i = 0; i < N; i++)
                segments[i] += ends[segments[i] + step - 1] <= number(i) ? step : 0;
    }
};

#endif

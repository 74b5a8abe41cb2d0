/* What sm90/schedule.cuh uses of CUB. */
#ifndef MOE_NVIDIA_BLOCK_SCAN_CUH
#define MOE_NVIDIA_BLOCK_SCAN_CUH

#include <numeric>

#include "platform.h"

namespace cub {

constexpr int BLOCK_SCAN_WARP_SCANS = 0;

template <class T, int THREADS, int>
struct BlockScan {
    using TempStorage = T[THREADS];
    T *values;

    explicit BlockScan(TempStorage &storage) : values(storage) {}

    /* As in CUB, the total leaves `first` out, and the storage is free only after a barrier. */
    template <class Operation>
    void ExclusiveScan(T value, T &before, T first, Operation operation, T &total) {
        values[threadIdx.x] = value;
        __syncthreads();
        before = std::accumulate(values, values + threadIdx.x, first, operation);
        total = std::accumulate(values + 1, values + THREADS, values[0], operation);
    }
};

} // namespace cub
#endif

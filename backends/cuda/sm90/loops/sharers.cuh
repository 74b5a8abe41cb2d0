/* The blocks of a cluster may share a tile's depth. Each then adds up a few rows of all their sums,
 * and finishes those. That takes neither scratch nor a second launch. */
#ifndef MOE_SM90_LOOPS_SHARERS_CUH
#define MOE_SM90_LOOPS_SHARERS_CUH

#include "portable/products/tile.cuh"

/* As LoneBlocks. */
class ClusterSharers {
    Divisor count;

    DEVICE int own() const { return int(blockIdx.x - count.quotient(blockIdx.x) * count.value); }

    /* This block's part of a range, whose parts are whole units. */
    DEVICE Range part(Range whole, int unit) const {
        const int units = int(ceil_div(unsigned(whole.count), unsigned(unit)));
        const int each = int(count.quotient(units + count.value - 1)), before = own() * each;
        if (before >= units)
            return {};
        return {whole.begin + before * unit,
                int(least(unsigned(each) * unit, unsigned(whole.count - before * unit)))};
    }

  public:
    explicit ClusterSharers(int count) : count(count) {}

    Grid grid(int64_t tiles) const {
        const int64_t height = most(ceil_div(tiles * count.value, int64_t(1) << 22), 1);
        return {dim3(unsigned(ceil_div(tiles, height) * count.value), unsigned(height)),
                count.value};
    }

    __host__ __device__ int64_t blocks(int64_t tiles) const { return tiles * count.value; }

    DEVICE unsigned tile() const {
        return blockIdx.y * count.quotient(gridDim.x) + count.quotient(blockIdx.x);
    }

    DEVICE Range depth(Range whole) const {
        return count.value == 1 ? whole : part(whole, DEPTH_UNIT);
    }

    template <int THREADS>
    DEVICE Range add(Range rows, Edge edge) const {
        if (count.value == 1)
            return rows;
        const Range own = part({0, rows.count}, 1);
        sync_cluster();
        for_each_quad<THREADS>(own.count, edge, [&](int row, int column) {
            int *const place = reinterpret_cast<int *>(sum_at(own.begin + row, column));
            Quad parts[GPU_MAX_CLUSTER] = {};
#pragma unroll
            for (int i = 0; i < GPU_MAX_CLUSTER; i++)
                if (i < int(count.value))
                    parts[i] = Quad::load(reinterpret_cast<float *>(shared_of_block(place, i)));
            float sums[4] = {};
#pragma unroll
            for (int i = 0; i < 4 * GPU_MAX_CLUSTER; i++)
                sums[i % 4] += parts[i / 4][i % 4];
            Quad::of(sums).store(reinterpret_cast<float *>(place));
        });
        /* No block goes on until all have used what they read. Nothing that they wrote matters. */
        __syncthreads();
        signal_cluster_start();
        await_cluster_start();
        for_each_quad<THREADS>(own.count, edge, [&](int row, int column) {
            Quad::load(sum_at(own.begin + row, column)).store(sum_at(row, column));
        });
        __syncthreads();
        return {rows.begin + own.begin, own.count};
    }
};

#endif

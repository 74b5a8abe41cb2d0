/* out[t] = add[t] + the weighted sum of the rows of token t. Each thread sums its own columns. */
#include "combine.cuh"
#include "kernels.h"

namespace {

/* A token's row is cut into `pieces` of COUNT vectors, so that they are all nearly full. */
template <class T, int N, int COUNT, int BATCH>
__global__ void __launch_bounds__(TILE_THREADS, (COUNT * N > 8 ? 3 : 4))
    combine(Combine<T> call, AnyInts row_count, uint32_t pieces, uint64_t count) {
    await_earlier_kernels();
    const int last_row = last_counted_row(row_count);
    for (uint64_t at = blockIdx.x * TILE_THREADS + threadIdx.x; at < count;
         at += gridDim.x * TILE_THREADS) {
        const auto token = uint32_t(at / pieces);
        const Piece piece = {uint32_t(at) - token * pieces, pieces, uint32_t(call.columns / N)};
        combine_piece<N, COUNT, BATCH>(call, int(token), piece, last_row);
    }
}

template <class T, int N>
struct Job {
    template <int COUNT, int BATCH>
    static moe_status run_with(const moe_launch *launch, const moe_combine_args &args) {
        const int64_t pieces = ceil_div(args.out.shape[1] / N, COUNT);
        const int64_t count = args.out.shape[0] * pieces;
        return enqueue(launch, combine<T, N, COUNT, BATCH>,
                       unsigned(least(ceil_div(count, TILE_THREADS), MAX_GRID_X)), TILE_THREADS, 0,
                       combine_of<T>(args, device_of(launch)), ints_of(args.row_count),
                       uint32_t(pieces), count);
    }

    /* Each keeps enough loads in flight to fill the memory pipeline, even with few slots. */
    static moe_status run(const moe_launch *launch, const moe_combine_args &args) {
        constexpr int WIDE_COLUMNS = 64;
        if constexpr (N > 1)
            return run_with<2, 4>(launch, args);
        else
            return args.out.shape[1] >= WIDE_COLUMNS ? run_with<16, 2>(launch, args)
                                                     : run_with<2, 4>(launch, args);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_args>(op);
    return run_in_vectors<Job>(
        args.out.dtype, in_vectors(args.out.shape[1], args.out, args.src, args.add), launch, args);
}

} // namespace

moe_kernel portable_combine = {"portable.by_token", sizeof(moe_combine_args), accepts_all, run};

/* out[t] = add[t] + the weighted sum of the rows of token t. Each thread sums its own columns. */
#include "combine.cuh"
#include "kernels.h"

namespace {

/* Two vectors of four slots fill the memory pipeline at K = 2 as well as at K = 8. */
constexpr int BATCH = 4;
template <int N>
constexpr int COUNT = N > 1 ? 2 : 8;

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS, 3)
    combine(Combine<T> call, AnyInts row_count, Tiling tiling) {
    await_earlier_kernels();
    const int last_row = last_counted_row(row_count);
    tiling.for_each_piece([&](int token, Piece piece) {
        combine_piece<N, COUNT<N>, BATCH>(call, token, piece, last_row);
    });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_combine_args &args) {
        const Tiling tiling(args.out.shape[0], args.out.shape[1] / N, COUNT<N>);
        return enqueue(launch, combine<T, N>, tiling.grid(), TILE_THREADS, 0,
                       combine_of<T>(args, device_of(launch)), ints_of(args.row_count), tiling);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_args>(op);
    return run_in_vectors<Job>(
        args.out.dtype, in_vectors(args.out.shape[1], args.out, args.src, args.add), launch, args);
}

} // namespace

moe_kernel portable_combine = {"portable.by_token", sizeof(moe_combine_args), accepts_all, run};

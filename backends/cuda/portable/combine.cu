/* out[t] = add[t] + the weighted sum of the rows of token t. Each thread sums its own columns. */
#include "combine.cuh"
#include "kernels.h"
#include "staging.cuh"

namespace {

/* In vectors, a thread has the loads of SLOTS in flight, VECTORS of each. */
constexpr int VECTORS = 2, SLOTS = 4;

/* A token's row is cut into `pieces` of VECTORS, so that they are all nearly full. */
template <class T>
__global__ void __launch_bounds__(TILE_THREADS, (sizeof(T) == 2 ? 3 : 4))
    combine_vectors(Combine<T> call, AnyInts row_count, uint32_t pieces, uint64_t count) {
    constexpr int N = VECTOR_LENGTH<T>;
    await_earlier_kernels();
    const int last_row = last_counted_row(row_count);
    for (uint64_t at = blockIdx.x * TILE_THREADS + threadIdx.x; at < count;
         at += gridDim.x * TILE_THREADS) {
        const auto token = uint32_t(at / pieces);
        const Piece piece = {uint32_t(at) - token * pieces, pieces, uint32_t(call.columns / N)};
        combine_piece<N, VECTORS, SLOTS>(call, int(token), piece, last_row);
    }
}

template <class T, int STRAND, int BATCH>
__global__ void __launch_bounds__(TILE_THREADS, 4)
    combine_strands(Combine<T> call, AnyInts row_count, Patches patches) {
    await_earlier_kernels();
    const int last_row = last_counted_row(row_count);
    patches.for_each([&](Patch patch) {
        const Staging<T> staging(patch, STRAND, call.out, call.columns, dynamic_shared());
        patch.for_each_batch<1>([&](const auto &spots) {
            const Piece piece = staging.piece_of(patch, spots[0]);
            const auto first = uint32_t(staging.first_column);
            const Piece in_row = {first + piece.first, piece.step, first + piece.end};
            const int token = patch.first_row + spots[0].row;
            staging.set(spots[0], piece,
                        sum_piece<1, STRAND, BATCH>(call, token, in_row, last_row));
        });
        staging.write();
    });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_combine_args &args) {
        const int64_t pieces = ceil_div(args.out.shape[1] / N, VECTORS);
        const int64_t count = args.out.shape[0] * pieces;
        return enqueue(launch, combine_vectors<T>,
                       unsigned(least(ceil_div(count, TILE_THREADS), MAX_GRID_X)), TILE_THREADS, 0,
                       combine_of<T>(args, device_of(launch)), ints_of(args.row_count),
                       uint32_t(pieces), count);
    }
};

template <class T>
struct Job<T, 1> {
    template <int STRAND, int BATCH>
    static moe_status run_with(const moe_launch *launch, const moe_combine_args &args) {
        PatchNeeds needs = {1, rows_within_reach(args.out)};
        needs.most_batches = BATCH > 2 ? 2 : 4;
        const Patches patches(args.out.shape[0], ceil_div(args.out.shape[1], STRAND), needs,
                              device_of(launch));
        return enqueue(launch, combine_strands<T, STRAND, BATCH>, patches.grid(), patches.threads,
                       Staging<T>::bytes(patches, STRAND), combine_of<T>(args, device_of(launch)),
                       ints_of(args.row_count), patches);
    }

    /* The instructions bound these, and a load that is not needed takes as many as one that is. */
    static moe_status run(const moe_launch *launch, const moe_combine_args &args) {
        constexpr int64_t MANY_SLOTS = 9, NARROW = 16;
        const int64_t slots = mean_slots(args), columns = args.out.shape[1];
        if (slots >= MANY_SLOTS || (slots > 2 && columns <= NARROW))
            return run_with<4, 4>(launch, args);
        return columns > 4 ? run_with<8, 2>(launch, args) : run_with<4, 1>(launch, args);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_args>(op);
    return run_in_vectors<Job>(args.out.dtype, has_vectors(args), launch, args);
}

} // namespace

moe_kernel portable_combine_by_token = {"portable.by_token", sizeof(moe_combine_args), accepts_all,
                                        run};

/* dweights[s] = dot(the slot's row of src, its token's row of dout).
 *
 * By token, a block holds each vector of dout against the rows of several slots. Rows too narrow or
 * too few to fill the blocks that way go by slot, in patches, and so do ragged tokens. */
#include "kernels.h"
#include "row_sums.cuh"
#include "search.cuh"

namespace {

constexpr int MAX_THREADS = 128, MAX_PATCH_SLOTS = 1024;

/* The loads in flight are COUNT vectors of each of BATCH slots. */
constexpr int BATCH = 4;
template <int N>
constexpr int COUNT = N > 1 ? 2 : 8;

template <class T>
struct Dots {
    Rows<T> src, dout;
    SlotMap map;
    Divisor top_k;
    float *dweights;
    int tokens, rows, vectors;
    uint32_t *fault;
};

/* Adds this thread's piece of each row's dot product. */
template <class T, int N>
DEVICE void add_piece(const Dots<T> &call, int token, const int (&rows)[BATCH], Piece piece,
                      float (&sums)[BATCH]) {
    Held<T, N, COUNT<N>> dout, src[BATCH];
    dout.load(call.dout[token], piece);
#pragma unroll
    for (int k = 0; k < BATCH; k++)
        src[k].load(call.src[most(rows[k], 0)], piece, rows[k] >= 0);
#pragma unroll
    for (int i = 0; i < COUNT<N> * N; i++)
#pragma unroll
        for (int k = 0; k < BATCH; k++)
            sums[k] = fmaf(src[k][i], dout[i], sums[k]);
}

template <class T, int N>
DEVICE void dot_slots(const Dots<T> &call, int token, uint32_t first, uint32_t end) {
    __shared__ float warp_sums[BATCH][MAX_THREADS / WARP];
    int rows[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; k++)
        rows[k] = first + k < end ? call.map.rows[first + k] : -1;
#pragma unroll
    for (int k = 0; k < BATCH; k++)
        rows[k] = checked_index(rows[k], call.rows, call.fault);

    float sums[BATCH] = {};
    const uint32_t vectors = call.vectors;
    for (uint32_t at = threadIdx.x; at < vectors; at += COUNT<N> * blockDim.x)
        add_piece<T, N>(call, token, rows, Piece{at, blockDim.x, vectors}, sums);

    __syncthreads();
#pragma unroll
    for (int k = 0; k < BATCH; k++) {
        const float sum = warp_sum(sums[k]);
        if (lane_id() == 0)
            warp_sums[k][warp_id()] = rows[k] < 0 ? 0.0f : sum;
    }
    __syncthreads();
    if (threadIdx.x < BATCH && first + threadIdx.x < end) {
        float sum = 0.0f;
#pragma unroll 1
        for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++)
            sum += warp_sums[threadIdx.x][warp];
        call.dweights[first + threadIdx.x] = sum;
    }
}

template <class T, int N>
__global__ void __launch_bounds__(FILLING_THREADS, 1) dot_by_token(Dots<T> call) {
    await_earlier_kernels();
    for (uint32_t token = blockIdx.x; token < uint32_t(call.tokens); token += gridDim.x) {
        const Span owned = call.map.slots_of(int(token), call.fault);
        for (uint32_t first = owned.begin, end = owned.end; first < end; first += BATCH)
            dot_slots<T, N>(call, int(token), first, end);
    }
}

/* Null for a slot with no row. */
template <class T>
struct __align__(16) Factors {
    const T *src, *dout;
};

/* By slot, a spot is a vector, or else a strand: elements as far apart as the row has spots. */
constexpr int STRAND = 4;
template <int N>
constexpr int HELD = N > 1 ? 1 : STRAND;
constexpr int spots_for(int length) { return length > 1 ? 2 : 4; }
template <int N>
constexpr int SPOTS = spots_for(N);

template <class T, int N>
DEVICE void multiply(const Factors<T> *factors, const Spot (&spots)[SPOTS<N>], Piece part,
                     float *terms) {
    Vector<T, N> src[SPOTS<N>][HELD<N>] = {}, dout[SPOTS<N>][HELD<N>] = {};
#pragma unroll
    for (int i = 0; i < SPOTS<N>; i++) {
        const Factors<T> rows = factors[spots[i].row];
        const Piece piece = {part.first + spots[i].column, part.step, rows.src ? part.end : 0};
#pragma unroll
        for (int j = 0; j < HELD<N>; j++)
            if (piece.has(j)) {
                src[i][j] = Vector<T, N>::load(rows.src + piece[j] * N);
                dout[i][j] = Vector<T, N>::load(rows.dout + piece[j] * N);
            }
    }
#pragma unroll
    for (int i = 0; i < SPOTS<N>; i++) {
        float term = 0.0f;
#pragma unroll
        for (int j = 0; j < HELD<N> * N; j++)
            term = fmaf(src[i][j / N][j % N], dout[i][j / N][j % N], term);
        if (spots[i].exists)
            terms[spots[i].index] = term;
    }
}

/* A slot that no token owns has no row. Ragged tokens pass through `found`. */
template <class T>
DEVICE void look_up(const Dots<T> &call, const Patch &patch, Factors<T> *factors, int *found) {
    constexpr int EACH = MAX_PATCH_SLOTS / TILE_THREADS;
    const uint32_t begin = patch.first_row, slots = patch.rows;
    int entries[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        entries[i] = call.map.rows[begin + least(threadIdx.x + i * TILE_THREADS, slots - 1)];
    if (call.map.offsets) {
        search_all(
            begin, begin + slots, 0, 1, call.tokens + 1,
            [&](int token) { return uint32_t(call.map.offsets[token]); },
            [&](uint32_t slot, int started) { found[slot - begin] = started - 1; });
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const uint32_t at = threadIdx.x + i * TILE_THREADS;
        if (at >= slots)
            break;
        const uint32_t token = call.map.offsets ? found[at] : call.top_k.quotient(begin + at);
        const int entry = token < uint32_t(call.tokens) ? entries[i] : -1;
        const int row = checked_index(entry, call.rows, call.fault);
        factors[at] = {row < 0 ? nullptr : call.src[row], call.dout[token]};
    }
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS, (N > 1 ? 6 : 4))
    dot_by_slot(Dots<T> call, Patches patches, RowSums dweights) {
    auto *factors = reinterpret_cast<Factors<T> *>(dynamic_shared());
    auto *terms = reinterpret_cast<float *>(factors + patches.patch_rows);
    await_earlier_kernels();
    patches.for_each([&](Patch patch) {
        look_up(call, patch, factors, reinterpret_cast<int *>(terms));
        __syncthreads();
        const Piece part = {uint32_t(patch.first_column), uint32_t(patches.width),
                            uint32_t(call.vectors)};
        patch.for_each_batch<SPOTS<N>>(
            [&](const auto &spots) { multiply<T, N>(factors, spots, part, terms); });
        dweights.write(patch, patch, terms);
    });
    check_spans(call.map.offsets, call.tokens, call.map.count, call.fault);
}

Patches patches_of(const moe_combine_wgrad_args &args, int length, const gpu_device &device) {
    const int64_t columns = args.dout.shape[1],
                  spots = length > 1 ? columns / length : ceil_div(columns, STRAND);
    return {
        moe_elements(&args.dweights), spots, {spots_for(length), MAX_PATCH_SLOTS, true}, device};
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_combine_wgrad_args &args,
                          bool by_slot) {
        const Dots<T> call = {rows_of<T>(args.src),
                              rows_of<T>(args.dout),
                              slot_map_of(args.row_of_slot, args.slot_offsets),
                              Divisor(args.row_of_slot.shape[1]),
                              data_of<float>(args.dweights),
                              int(args.dout.shape[0]),
                              int(args.src.shape[0]),
                              int(args.dout.shape[1] / N),
                              device_of(launch).fault};
        if (by_slot) {
            const Patches patches = patches_of(args, N, device_of(launch));
            const size_t shared =
                sizeof(Factors<T>) * patches.patch_rows + RowSums::shared_bytes(patches);
            return RowSums::run(launch, patches, call.dweights, [&](RowSums dweights) {
                return enqueue(launch, dot_by_slot<T, N>, most(patches.grid(), 1), TILE_THREADS,
                               shared, call, patches, dweights);
            });
        }
        const auto blocks = unsigned(least(most(args.dout.shape[0], 1), MAX_GRID_X));
        const int threads = 1 << shift_for(call.vectors / COUNT<N>, WARP, MAX_THREADS);
        return enqueue(launch, dot_by_token<T, N>, blocks, threads, 0, call);
    }
};

template <bool BY_SLOT>
moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    return run_in_vectors<Job>(args.dout.dtype, in_vectors(args.dout.shape[1], args.dout, args.src),
                               launch, args, BY_SLOT);
}

int64_t accepts_by_token(void *device, const moe_op *op) {
    constexpr int FILLING_BYTES = 1024, FILLING_BLOCKS = 4; /* of a row, and on a processor */
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    const bool fills = args.dout.shape[1] * moe_dtype_bytes(args.dout.dtype) >= FILLING_BYTES &&
                       args.dout.shape[0] >= FILLING_BLOCKS * device_of(device).processors &&
                       args.row_of_slot.shape[1] > 1;
    return fills && !moe_present(&args.slot_offsets) ? 0 : MOE_DECLINE;
}

/* Enough whether or not the rows turn out to be in vectors. */
int64_t accepts_by_slot(void *device, const moe_op *op) {
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    const auto bytes = [&](int length) {
        return RowSums::scratch_bytes(patches_of(args, length, device_of(device)));
    };
    return most(bytes(1), bytes(VECTOR_BYTES / moe_dtype_bytes(args.dout.dtype)));
}

} // namespace

moe_kernel portable_combine_wgrad_by_slot = {"portable.by_slot", sizeof(moe_combine_wgrad_args),
                                             accepts_by_slot, run<true>};
moe_kernel portable_combine_wgrad_by_token = {"portable.by_token", sizeof(moe_combine_wgrad_args),
                                              accepts_by_token, run<false>};

/* dweights[s] = dot(the slot's row of src, its token's row of dout).
 *
 * A block looks up the two rows of some slots, and then multiplies them as one patch. */
#include "combine_wgrad.cuh"
#include "kernels.h"
#include "row_sums.cuh"
#include "search.cuh"

namespace {

constexpr int MAX_PATCH_SLOTS = 1024;

/* Null for a slot with no row. */
template <class T>
struct __align__(16) Factors {
    const T *src, *dout;
};

/* A spot is a vector, or else a strand: elements as far apart as the row has spots. */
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
    const int64_t spots = ceil_div(args.dout.shape[1], length > 1 ? length : STRAND);
    const PatchNeeds needs = {spots_for(length), MAX_PATCH_SLOTS, true};
    return {moe_elements(&args.dweights), spots, needs, device};
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_combine_wgrad_args &args) {
        const Dots<T> call = dots_of<T>(args, N, device_of(launch));
        const Patches patches = patches_of(args, N, device_of(launch));
        const size_t shared =
            sizeof(Factors<T>) * patches.patch_rows + RowSums::shared_bytes(patches);
        return RowSums::run(launch, patches, call.dweights, [&](RowSums dweights) {
            /* With no slots, a block still checks the offsets. */
            return enqueue(launch, dot_by_slot<T, N>, most(patches.grid(), 1), TILE_THREADS, shared,
                           call, patches, dweights);
        });
    }
};

/* Enough whether or not the rows turn out to be in vectors. */
int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    const auto bytes = [&](int length) {
        return RowSums::scratch_bytes(patches_of(args, length, device_of(device)));
    };
    return most(bytes(1), bytes(VECTOR_BYTES / moe_dtype_bytes(args.dout.dtype)));
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    return run_in_vectors<Job>(args.dout.dtype, has_vectors(args), launch, args);
}

} // namespace

moe_kernel portable_combine_wgrad_by_slot = {"portable.by_slot", sizeof(moe_combine_wgrad_args),
                                             accepts, run};

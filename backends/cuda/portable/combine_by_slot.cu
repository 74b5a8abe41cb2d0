/* combine, for tokens of many slots that would keep a thread waiting for one after the other.
 *
 * A block takes a patch of out. It copies the rows of its tokens' slots to shared memory, all at
 * once, and then a thread sums each column there. More slots than fit take several rounds. */
#include "combine.cuh"
#include "kernels.h"
#include "patches.cuh"

namespace {

constexpr int MAX_SLOTS = 1024, MAX_DEPTH = 128;

/* A thread fetches SPOTS vectors at a time, or strands of elements. It keeps up to SUMS. */
constexpr int SPOTS = 4, STRAND = 4, SUMS = 4;
template <int N>
constexpr int HELD = N > 1 ? 1 : STRAND;

/* Gaps keep tokens that have 32 slots each from sharing a bank. */
__host__ __device__ constexpr uint32_t spaced(uint32_t slot) { return slot + slot / WARP; }

/* A round's shared memory. */
template <class T>
struct Terms {
    const T **rows; /* null for a slot with none */
    float *weights;
    T *elements;
    uint32_t columns;

    __host__ __device__ static size_t bytes(int slots, int columns) {
        return ceil_div(slots * sizeof(T *) + spaced(slots) * sizeof(float), VECTOR_BYTES) *
                   VECTOR_BYTES +
               spaced(slots) * columns * sizeof(T);
    }

    DEVICE Terms(int slots, int width)
        : rows(reinterpret_cast<const T **>(dynamic_shared())),
          weights(reinterpret_cast<float *>(rows + slots)),
          elements(reinterpret_cast<T *>(dynamic_shared() + bytes(slots, 0))), columns(width) {}

    DEVICE T *at(uint32_t slot, uint32_t column) const {
        return elements + (spaced(slot) * columns + column);
    }
};

template <class T>
DEVICE void look_up(const Combine<T> &call, Span round, int64_t first_column, int last_row,
                    const Terms<T> &terms) {
    constexpr int EACH = MAX_SLOTS / TILE_THREADS;
    const Span bounds = call.rows.bounds(call.fault);
    const uint32_t slots = round.end - round.begin;
    int rows[EACH];
    float weights[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const uint32_t at = threadIdx.x + i * TILE_THREADS;
        rows[i] = at < slots ? call.map.rows[round.begin + at] : -1;
        weights[i] = at < slots && call.weights ? call.weights[round.begin + at] : 1.0f;
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const uint32_t at = threadIdx.x + i * TILE_THREADS;
        if (at >= slots)
            break;
        const int row = checked_within(rows[i] > last_row ? -1 : rows[i], bounds, call.fault);
        terms.rows[at] = row < 0 ? nullptr : call.src[row] + first_column;
        terms.weights[spaced(at)] = row < 0 ? 0.0f : weights[i];
    }
}

template <class T, int N>
DEVICE void fetch(const Patch &slots, const Terms<T> &terms) {
    slots.for_each_batch<SPOTS>([&](const auto &spots) {
        const auto piece = [&](int i) {
            return Piece{spots[i].column, uint32_t(slots.width), terms.columns / N};
        };
        Held<T, N, HELD<N>> held[SPOTS];
#pragma unroll
        for (int i = 0; i < SPOTS; i++)
            held[i].load(terms.rows[spots[i].row], piece(i), terms.rows[spots[i].row]);
#pragma unroll
        for (int i = 0; i < SPOTS && spots[i].exists; i++)
            held[i].store(terms.at(spots[i].row, 0), piece(i));
    });
}

template <class T>
DEVICE float add_terms(const Terms<T> &terms, Span own, Span round, uint32_t column, float sum) {
    const int end = least(own.end, round.end) - round.begin;
#pragma unroll 4
    for (int slot = most(own.begin - round.begin, 0); slot < end; slot++)
        sum = fmaf(terms.weights[spaced(slot)], to_float(*terms.at(slot, column)), sum);
    return sum;
}

template <class T, int N>
DEVICE void combine_patch(const Combine<T> &call, const Patch &patch, int round_slots,
                          int last_row) {
    const int64_t first_column = int64_t(patch.first_column) * HELD<N> * N;
    const Terms<T> terms(round_slots,
                         int(least(call.columns - first_column, patch.width * HELD<N> * N)));
    const Patch out = Patch::of(patch.rows, terms.columns);
    const Span all = call.map.slots_of(patch.first_row, call.fault, patch.rows);
    const auto for_each_sum = [&](auto body) {
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            const Spot spot = out.spot_at(threadIdx.x + i * TILE_THREADS);
            if (!spot.exists)
                break;
            body(i, patch.first_row + spot.row, spot.column);
        }
    };
    float sums[SUMS] = {};
    if (call.add.data)
        for_each_sum([&](int i, int token, uint32_t column) {
            sums[i] = to_float(call.add[token][first_column + column]);
        });
#pragma unroll 1
    for (Span round = {all.begin, all.begin}; round.end < all.end;) {
        round = {round.end, round.end + least(all.end - round.end, round_slots)};
        if (round.begin > all.begin)
            __syncthreads();
        look_up(call, round, first_column, last_row, terms);
        __syncthreads();
        fetch<T, N>(Patch::of(round.end - round.begin, patch.width), terms);
        __syncthreads();
        for_each_sum([&](int i, int token, uint32_t column) {
            sums[i] =
                add_terms(terms, call.map.slots_of(token, call.fault), round, column, sums[i]);
        });
    }
    for_each_sum([&](int i, int token, uint32_t column) {
        call.out[token][first_column + column] = from_float<T>(sums[i]);
    });
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS, (N > 1 ? 5 : 4))
    combine_by_slot(Combine<T> call, AnyInts row_count, Patches patches, int round_slots) {
    await_earlier_kernels();
    call.rows.check_bounds(call.fault);
    const int last_row = last_counted_row(row_count);
    patches.for_each([&](Patch patch) { combine_patch<T, N>(call, patch, round_slots, last_row); });
    check_spans(call.map.offsets, patches.rows, call.map.count, call.fault);
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_combine_args &args) {
        constexpr int LENGTH = HELD<N> * N;
        /* Ragged tokens get room for more than their mean. */
        const int64_t slots = mean_slots(args) * (moe_present(&args.slot_offsets) ? 5 : 4) / 4;
        const int depth = int(least(most(slots, 1), MAX_DEPTH));
        PatchNeeds needs = {SPOTS, MAX_SLOTS / depth};
        needs.most_batches = N > 1 ? 1 : 2;
        /* As deep as keeps the sums of a patch within those of the threads. */
        needs.depth = most(depth, ceil_div(needs.most_batches * SPOTS * LENGTH, SUMS));
        const Patches patches(args.out.shape[0], ceil_div(args.out.shape[1], LENGTH), needs,
                              device_of(launch));
        const int round_slots = patches.patch_rows * depth;
        return enqueue(launch, combine_by_slot<T, N>, patches.grid(), TILE_THREADS,
                       Terms<T>::bytes(round_slots,
                                       int(least(args.out.shape[1], patches.patch_width * LENGTH))),
                       combine_of<T>(args, device_of(launch)), ints_of(args.row_count), patches,
                       round_slots);
    }
};

/* By token is sooner for a few slots, and where the rows are wide and there are enough of them for
 * other threads to fill the waits. */
int64_t accepts(void *, const moe_op *op) {
    constexpr int64_t FEW_SLOTS = 8, NARROW_BYTES = 32, FEW_VECTOR_BYTES = 640 << 10,
                      FEW_BYTES = 200 << 10;
    const auto &args = args_of<moe_combine_args>(op);
    const int64_t columns = args.out.shape[1], bytes = columns * moe_dtype_bytes(args.out.dtype);
    /* A warp waits for the token with the most slots. */
    const int64_t ragged = moe_present(&args.slot_offsets) ? 2 : 1,
                  slots = ragged * mean_slots(args);
    const bool narrow = has_vectors(args) ? bytes <= NARROW_BYTES : 2 * columns <= slots;
    const bool few =
        args.out.shape[0] * bytes < ragged * (has_vectors(args) ? FEW_VECTOR_BYTES : FEW_BYTES);
    return slots > FEW_SLOTS && (narrow || few) ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_args>(op);
    return run_in_vectors<Job>(args.out.dtype, has_vectors(args), launch, args);
}

} // namespace

moe_kernel portable_combine_by_slot = {"portable.by_slot", sizeof(moe_combine_args), accepts, run};

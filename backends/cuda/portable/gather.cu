/* out[r] = src[index[r]] * weight, in two ways.
 *
 * By row, threads copy each row from its source. By token, a warp reads a piece of a token once and
 * writes it to all of its rows. That takes the inverse map, but does not trust it: a row that the
 * map misses, such as padding, is copied the first way. */
#include "kernels.h"
#include "slots.cuh"
#include "tiling.cuh"

namespace {

struct Source {
    int token; /* or -1 */
    float weight;
};

struct Gather {
    Rows<char> src, out; /* strides in bytes */
    const int32_t *index, *slot_of_row;
    const float *weights;
    SlotMap inverse;
    int tokens, slots, rows;
    uint32_t *fault;

    DEVICE Source source_of(int row) const {
        const int entry = index ? index[row] : row;
        const int slot = slot_of_row ? checked_index(slot_of_row[row], slots, fault) : row;
        const int token = checked_index(entry, tokens, fault);
        if (token < 0 || slot < 0)
            return {-1, 0.0f};
        return {token, weights ? weights[slot] : 1.0f};
    }

    DEVICE bool inverse_reaches(int token, int row) const {
        const Span owned = inverse.slots_of(token, fault);
        bool reached = false;
#pragma unroll 4
        for (int slot = owned.begin; slot < owned.end; slot++)
            reached |= inverse.rows[slot] == row;
        return reached;
    }
};

/* A thread's piece of one token, in registers. */
template <class T, int N>
struct Held {
    /* Enough loads in flight to cover the latency of memory. */
    static constexpr int COUNT = N > 1 ? 4 : 8;
    Vector<T, N> vectors[COUNT];

    DEVICE Held(const Gather &call, int token, Piece piece) : vectors() {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (token >= 0 && piece.has(i))
                vectors[i] =
                    Vector<T, N>::load(reinterpret_cast<T *>(call.src[token]) + piece[i] * N);
    }

    DEVICE static Vector<T, N> scaled(Vector<T, N> vector, float weight) {
        float product[N];
#pragma unroll
        for (int j = 0; j < N; j++)
            product[j] = vector[j] * weight;
        return Vector<T, N>::of(product);
    }

    DEVICE void store(const Gather &call, int row, float weight, Piece piece) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (!piece.has(i))
                return;
            Vector<T, N> vector = vectors[i];
            if constexpr (sizeof(T) > 1)
                if (call.weights)
                    vector = scaled(vector, weight);
            vector.store(reinterpret_cast<T *>(call.out[row]) + piece[i] * N);
        }
    }
};

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS) gather_by_row(Gather call, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_piece([&](int row, Piece piece) {
        const Source source = call.source_of(row);
        Held<T, N>(call, source.token, piece).store(call, row, source.weight, piece);
    });
}

template <class T, int N>
DEVICE void spread_token(const Gather &call, int token, Piece piece) {
    const Held<T, N> held(call, token, piece);
    const Span owned = call.inverse.slots_of(token, call.fault);
    for (int64_t first = owned.begin; first < owned.end; first += WARP) {
        const int row = first + lane_id() < owned.end ? call.inverse.rows[first + lane_id()] : -1;
        const Source source = row >= 0 && row < call.rows ? call.source_of(row) : Source{-1, 0.0f};
        for (uint32_t left = warp_ballot(source.token == token); left; left &= left - 1) {
            const int lane = __ffs(left) - 1;
            held.store(call, shuffle(row, lane), shuffle(source.weight, lane), piece);
        }
    }
}

/* Each lane looks at one of `count` rows, and the warp copies those that no token is spread to. */
template <class T, int N>
DEVICE void copy_missed_rows(const Gather &call, int64_t first, int count, Piece piece) {
    const bool looks = lane_id() < count && first + lane_id() < call.rows;
    const int row = int(first + lane_id());
    const Source source = looks ? call.source_of(row) : Source{-1, 0.0f};
    const bool missed = looks && (source.token < 0 || !call.inverse_reaches(source.token, row));
    for (uint32_t left = warp_ballot(missed); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        Held<T, N>(call, shuffle(source.token, lane), piece)
            .store(call, int(first + lane), shuffle(source.weight, lane), piece);
    }
}

/* A task is one token and an equal share of the rows. */
template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS)
    gather_by_token(Gather call, Tiling tiling, int rows_per_task) {
    await_earlier_kernels();
    tiling.for_each_piece([&](int task, Piece piece) {
        if (task < call.tokens)
            spread_token<T, N>(call, task, piece);
        copy_missed_rows<T, N>(call, int64_t(task) * rows_per_task, rows_per_task, piece);
    });
}

int64_t row_bytes(const moe_gather_args &args) {
    return args.out.shape[1] * moe_dtype_bytes(args.out.dtype);
}

Rows<char> byte_rows_of(const moe_tensor &tensor) {
    return {data_of<char>(tensor), tensor.stride[0] * moe_dtype_bytes(tensor.dtype)};
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_gather_args &args, bool by_token) {
        const int64_t slots = moe_present(&args.weights)       ? moe_elements(&args.weights)
                              : moe_present(&args.row_of_slot) ? moe_elements(&args.row_of_slot)
                                                               : INT32_MAX;
        const Gather call = {
            byte_rows_of(args.src),       byte_rows_of(args.out),
            data_of<int32_t>(args.index), data_of<int32_t>(args.slot_of_row),
            data_of<float>(args.weights), slot_map_of(args.row_of_slot, args.slot_offsets),
            int(args.src.shape[0]),       int(slots),
            int(args.out.shape[0]),       device_of(launch).fault};
        const int64_t vectors = row_bytes(args) / int64_t(sizeof(T) * N);
        if (!by_token) {
            const Tiling tiling(call.rows, vectors, Held<T, N>::COUNT);
            return enqueue(launch, gather_by_row<T, N>, tiling.grid(), TILE_THREADS, 0, call,
                           tiling);
        }
        const int64_t tasks = most(args.src.shape[0], ceil_div(args.out.shape[0], WARP));
        const Tiling tiling(tasks, vectors, Held<T, N>::COUNT, WARP);
        return enqueue(launch, gather_by_token<T, N>, tiling.grid(), TILE_THREADS, 0, call, tiling,
                       int(ceil_div(args.out.shape[0], tasks)));
    }
};

/* Without weights the dtype does not matter: rows move as the widest type that they align to. */
template <bool BY_TOKEN>
moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_gather_args>(op);
    const auto aligned = [&](int bytes) {
        return row_bytes(args) % bytes == 0 && rows_aligned(args.src, bytes) &&
               rows_aligned(args.out, bytes);
    };
    if (!aligned(2))
        return Job<uint8_t, 1>::run(launch, args, BY_TOKEN);
    const int32_t dtype = moe_present(&args.weights) ? args.src.dtype
                          : aligned(4)               ? MOE_F32
                                                     : MOE_BF16;
    return run_in_vectors<Job>(dtype, aligned(VECTOR_BYTES), launch, args, BY_TOKEN);
}

/* A warp for each token is wasted on narrow rows, and a token with one row is read once anyway. */
int64_t accepts_by_token(void *, const moe_op *op) {
    constexpr int MIN_ROW_BYTES = 128;
    const auto &args = args_of<moe_gather_args>(op);
    const bool pays =
        row_bytes(args) >= MIN_ROW_BYTES && moe_elements(&args.row_of_slot) > args.src.shape[0];
    return pays ? 0 : MOE_DECLINE;
}

/* Up to this size the tokens stay in the cache, and reading them again costs nothing. */
int64_t accepts_by_row(void *device, const moe_op *op) {
    constexpr int64_t CACHED_BYTES = 4 << 20;
    const auto &args = args_of<moe_gather_args>(op);
    const bool cached = args.src.shape[0] * row_bytes(args) <= CACHED_BYTES;
    return cached || accepts_by_token(device, op) == MOE_DECLINE ? 0 : MOE_DECLINE;
}

} // namespace

moe_kernel portable_gather_by_token = {"portable.by_token", sizeof(moe_gather_args),
                                       accepts_by_token, run<true>};
moe_kernel portable_gather_by_row = {"portable.by_row", sizeof(moe_gather_args), accepts_by_row,
                                     run<false>};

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
    int token = -1;
    float weight = 0.0f;
};

struct Gather {
    Rows<char> src, out; /* strides in bytes */
    const int32_t *index, *slot_of_row;
    const float *weights;
    SlotMap inverse;
    OwnedRows owned_rows;
    int tokens, slots, rows;
    AnyInts row_count;
    uint32_t *fault;

    DEVICE void count_rows() { rows = least(rows - 1, last_counted_row(row_count)) + 1; }

    DEVICE Source source_of(int row) const {
        const int entry = index ? index[row] : row;
        const int slot = slot_of_row ? checked_index(slot_of_row[row], slots, fault) : row;
        const int token = checked_index(entry, tokens, fault);
        if (token < 0 || slot < 0 || !owned_rows.bounds(fault).holds(row))
            return {};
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

/* Enough loads in flight to cover the latency of memory. */
template <int N>
constexpr int COUNT = N > 1 ? 2 : 8;

/* A thread's piece of a token, or zeros for token -1. */
template <class T, int N>
struct TokenPiece : Held<T, N, COUNT<N>> {
    Piece piece;

    DEVICE TokenPiece(const Gather &call, int token, Piece own) : piece(own) {
        this->load(reinterpret_cast<T *>(call.src[most(token, 0)]), piece, token >= 0);
    }

    /* STREAM keeps the maps in the cache while far more than it holds is written. */
    template <bool STREAM>
    DEVICE void write(const Gather &call, int row, float weight) const {
        T *first = reinterpret_cast<T *>(call.out[row]) + piece[0] * N;
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++) {
            Vector<T, N> vector = this->vectors[i];
            if constexpr (sizeof(T) > 1)
                if (call.weights)
                    vector = this->vector_of(i, [&](int j) { return (*this)[j] * weight; });
            T *at = first + i * piece.step * N;
            if (piece.has(i))
                STREAM ? vector.stream(at) : vector.store(at);
        }
    }
};

/* A warp's stores of single elements cost twice as much if they straddle sectors of memory. So its
 * piece moves on to where they do not, and the row's first piece also takes what that skips. */
template <class T, int N, bool STREAM>
DEVICE void copy_row(const Gather &call, int row, Source source, Piece piece) {
    const auto address = reinterpret_cast<uintptr_t>(call.out[row]);
    const auto ahead = N > 1 || piece.step < WARP ? 0 : uint32_t(-address / sizeof(T) % WARP);
    const auto copy = [&](Piece part) {
        TokenPiece<T, N>(call, source.token, part).template write<STREAM>(call, row, source.weight);
    };
    copy({piece.first + ahead, piece.step, piece.end});
    if constexpr (N == 1)
        if (piece.first < ahead)
            copy({piece.first, WARP, least(piece.first + 1, piece.end)});
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS) gather_by_row(Gather call, Tiling tiling) {
    await_earlier_kernels();
    call.count_rows();
    const auto copy = [&](int row, Piece piece) {
        if (row < call.rows)
            copy_row<T, N, false>(call, row, call.source_of(row), piece);
    };
    if (tiling.lanes() >= WARP)
        tiling.for_each_warp_piece(copy);
    else
        tiling.for_each_piece(copy);
}

/* Each lane offers a row and its source. All lanes call copy(row, source) for those `wanted`. */
template <class Copy>
DEVICE void for_each_offer(bool wanted, int row, Source source, Copy copy) {
    for (uint32_t left = warp_ballot(wanted); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        copy(shuffle(row, lane), Source{shuffle(source.token, lane), shuffle(source.weight, lane)});
    }
}

/* Rows that are not aligned need different pieces of the token, which they get from the cache. */
template <class T, int N>
DEVICE void spread_token(const Gather &call, int token, Piece piece) {
    const TokenPiece<T, N> held(call, N > 1 ? token : -1, piece);
    const Span owned = call.inverse.slots_of(token, call.fault);
    for (uint32_t first = owned.begin, end = owned.end; first < end; first += WARP) {
        const int own = first + lane_id() < end ? call.inverse.rows[first + lane_id()] : -1;
        const Source source = own >= 0 && own < call.rows ? call.source_of(own) : Source();
        for_each_offer(source.token == token, own, source, [&](int row, Source from) {
            if constexpr (N > 1)
                held.template write<true>(call, row, from.weight);
            else
                copy_row<T, N, true>(call, row, from, piece);
        });
    }
}

/* Each lane looks at one of `count` rows, and the warp copies those that no token is spread to. */
template <class T, int N>
DEVICE void copy_missed_rows(const Gather &call, int64_t first, int count, Piece piece) {
    const bool looks = lane_id() < count && first + lane_id() < call.rows;
    const auto own = int(first + lane_id());
    const Source source = looks ? call.source_of(own) : Source();
    const bool missed = looks && (source.token < 0 || !call.inverse_reaches(source.token, own));
    for_each_offer(missed, own, source,
                   [&](int row, Source from) { copy_row<T, N, true>(call, row, from, piece); });
}

/* A task is one token and an equal share of the rows. */
template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS)
    gather_by_token(Gather call, Tiling tiling, int rows_per_task) {
    await_earlier_kernels();
    call.count_rows();
    tiling.for_each_warp_piece([&](int task, Piece piece) {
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
        const Gather call = {byte_rows_of(args.src),
                             byte_rows_of(args.out),
                             data_of<int32_t>(args.index),
                             data_of<int32_t>(args.slot_of_row),
                             data_of<float>(args.weights),
                             slot_map_of(args.row_of_slot, args.slot_offsets),
                             owned_rows_of(args.offsets, args.out.shape[0]),
                             int(args.src.shape[0]),
                             int(slots),
                             int(args.out.shape[0]),
                             ints_of(args.row_count),
                             device_of(launch).fault};
        const int64_t vectors = row_bytes(args) / int64_t(sizeof(T) * N);
        if (!by_token) {
            const Tiling tiling(call.rows, vectors, COUNT<N>);
            return enqueue(launch, gather_by_row<T, N>, tiling.grid(), TILE_THREADS, 0, call,
                           tiling);
        }
        const int64_t tasks = most(args.src.shape[0], ceil_div(args.out.shape[0], WARP));
        const Tiling tiling(tasks, vectors, COUNT<N>, WARP);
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

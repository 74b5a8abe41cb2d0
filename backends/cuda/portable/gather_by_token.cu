/* gather, for many wide rows of whole vectors. A warp reads a piece of a token once and writes it
 * to all of its rows. It also looks at an equal share of the rows, for those that no token reaches.
 *
 * Memory is slow to turn from writing to reading, and a trickle of reads among the writes costs 6%.
 * So the tokens are fetched into the cache in bursts, a little before they are needed. */
#include "gather.cuh"
#include "kernels.h"
#include "tiling.cuh"

namespace {

constexpr int COUNT = 2, PIECE_VECTORS = COUNT * WARP, PIECE_BYTES = PIECE_VECTORS * VECTOR_BYTES;

/* In pieces. A burst must stay in the cache until it is used. The REQUESTERS warps that come just
 * before it share its requests, since each takes its own one at a time. */
constexpr uint32_t BURST = 8 << 10, REQUESTERS = 2 << 10;

struct Spread {
    Gather call;
    uint32_t vectors, pieces; /* of a row */
    uint32_t count;           /* of pieces in all: those of a token and of its share of rows */
    int share;

    DEVICE void request_burst(uint32_t at) const {
        constexpr uint32_t EACH = BURST / REQUESTERS;
        const uint32_t ahead = at < REQUESTERS ? at : at + REQUESTERS, place = ahead % BURST;
        if (place >= REQUESTERS || lane_id() >= int(EACH))
            return;
        const uint32_t own = ahead - place + place * EACH + lane_id();
        const uint32_t token = own / pieces, first = own % pieces * PIECE_VECTORS;
        if (token < uint32_t(call.tokens))
            prefetch_bytes(call.src[token] + int64_t(first) * VECTOR_BYTES,
                           int(least(vectors - first, PIECE_VECTORS)) * VECTOR_BYTES);
    }
};

/* A lane's part of a token, or zeros for token -1. */
template <class T>
struct TokenPiece {
    static constexpr int N = VECTOR_LENGTH<T>;
    Vector<T, N> vectors[COUNT];
    Piece piece;

    DEVICE TokenPiece(const Gather &call, int token, Piece own) : vectors(), piece(own) {
        const T *from = reinterpret_cast<const T *>(call.src[most(token, 0)]) + piece[0] * N;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (token >= 0 && piece.has(i))
                vectors[i] = Vector<T, N>::load_once(from + i * WARP * N);
    }

    DEVICE void write(const Gather &call, int row, float weight) const {
        T *to = reinterpret_cast<T *>(call.out[row]) + piece[0] * N;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (piece.has(i))
                (call.weights ? weighted(vectors[i], weight) : vectors[i])
                    .stream(to + i * WARP * N);
    }
};

/* Each lane offers a row and its source. All lanes call copy(row, source) for those `wanted`. */
template <class Copy>
DEVICE void for_each_offer(bool wanted, int row, Source source, Copy copy) {
    for (uint32_t left = warp_ballot(wanted); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        copy(shuffle(row, lane), Source{shuffle(source.token, lane), shuffle(source.weight, lane)});
    }
}

template <class T>
DEVICE void spread_token(const Gather &call, int token, Piece piece) {
    const TokenPiece<T> held(call, token, piece);
    const Span owned = call.inverse.hinted_slots(token);
    for (uint32_t first = owned.begin, end = owned.end; first < end; first += WARP) {
        const int own = first + lane_id() < end ? call.inverse.rows[first + lane_id()] : -1;
        const Source source = call.has_row(own) ? call.source_of(own) : Source();
        for_each_offer(source.token == token, own, source,
                       [&](int row, Source from) { held.write(call, row, from.weight); });
    }
}

template <class T>
DEVICE void copy_missed_rows(const Gather &call, int64_t first, int count, Piece piece) {
    const bool looks = lane_id() < count && call.has_row(first + lane_id());
    const auto own = int(first + lane_id());
    const Source source = looks ? call.source_of(own) : Source();
    for_each_offer(looks && call.inverse_misses(own, source), own, source,
                   [&](int row, Source from) {
                       TokenPiece<T>(call, from.token, piece).write(call, row, from.weight);
                   });
}

template <class T>
__global__ void __launch_bounds__(TILE_THREADS) gather_by_token(Spread spread) {
    await_earlier_kernels();
    Gather &call = spread.call;
    call.count_rows();
    const uint32_t at = blockIdx.x * (TILE_THREADS / WARP) + warp_id();
    if (at >= spread.count)
        return;
    spread.request_burst(at);
    const auto token = int(at / spread.pieces);
    const Piece piece = {at % spread.pieces * PIECE_VECTORS + lane_id(), WARP, spread.vectors};
    if (token < call.tokens)
        spread_token<T>(call, token, piece);
    copy_missed_rows<T>(call, int64_t(token) * spread.share, spread.share, piece);
    call.owned_rows.check_bounds(call.fault);
}

int64_t pieces_of(const moe_gather_args &args) { return ceil_div(row_bytes(args), PIECE_BYTES); }

/* More than there are, if a warp would else have more rows to look at than lanes. */
int64_t tokens_of(const moe_gather_args &args) {
    return most(args.src.shape[0], ceil_div(args.out.shape[0], WARP));
}

int64_t accepts(void *, const moe_op *op) {
    const auto &args = args_of<moe_gather_args>(op);
    const bool fits = row_bytes(args) >= PIECE_BYTES && moves_in(VECTOR_BYTES, args) &&
                      tokens_of(args) * pieces_of(args) <= MAX_GRID_X * (TILE_THREADS / WARP);
    return fits && reads_once(args) ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_gather_args>(op);
    const int64_t count = tokens_of(args) * pieces_of(args);
    const Spread spread = {gather_of(args, device_of(launch)),
                           uint32_t(row_bytes(args) / VECTOR_BYTES), uint32_t(pieces_of(args)),
                           uint32_t(count), int(ceil_div(args.out.shape[0], tokens_of(args)))};
    return with_float_type(moe_present(&args.weights) ? args.src.dtype : MOE_F32, [&](auto tag) {
        return enqueue(launch, gather_by_token<typename decltype(tag)::type>,
                       unsigned(ceil_div(count, TILE_THREADS / WARP)), TILE_THREADS, 0, spread);
    });
}

} // namespace

moe_kernel portable_gather_by_token = {"portable.by_token", sizeof(moe_gather_args), accepts, run};

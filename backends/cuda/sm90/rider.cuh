/* A combine that rides in a product's kernel. It is all memory traffic, and a weight gradient's
 * epilogue is mostly idle, so those warps take it piece by piece while they wait. The math warps
 * join in once their tiles are done. */
#ifndef MOE_SM90_RIDER_CUH
#define MOE_SM90_RIDER_CUH

#include "portable/warp.cuh"
#include "product.cuh"

/* A lane sums two vectors of a token, with the loads of eight slots in flight. */
constexpr int RIDER_VECTORS = 2, RIDER_SLOTS = 8;

/* The warp does 32 pieces of its block's share. Returns false if none were left. */
template <class T>
DEVICE bool ride(const Chain &chain, Shared &shared) {
    const auto &rider = reinterpret_cast<const Combine<T> &>(chain.rider);
    const uint32_t vectors = rider.columns / CHUNK, token_pieces = ceil_div(vectors, RIDER_VECTORS);
    const uint32_t pieces = chain.rider_tokens * token_pieces;
    const uint32_t claimed = shuffle(lane_id() == 0 ? atomicAdd(&shared.rider_claimed, 1) : 0, 0);
    const uint64_t first = (uint64_t(claimed) * gridDim.x + blockIdx.x) * WARP;
    if (first >= pieces)
        return false;
    if (const uint32_t piece = uint32_t(first) + lane_id(); piece < pieces)
        combine_piece<CHUNK, RIDER_VECTORS, RIDER_SLOTS>(
            rider, int(piece / token_pieces), Piece{piece % token_pieces, token_pieces, vectors});
    sync_warp();
    return true;
}

template <class T>
DEVICE void finish_ride(const Chain &chain, Shared &shared) {
    while (chain.rider_tokens && ride<T>(chain, shared)) {
    }
}

#endif

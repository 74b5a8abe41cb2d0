/* How merge.cu shares out a call. */
#ifndef MOE_PORTABLE_ROUTING_MERGE_CUH
#define MOE_PORTABLE_ROUTING_MERGE_CUH

#include "../tiling.cuh"
#include "leaders.cuh"
#include "router.cuh"
#include "team.cuh"
#include "tile.cuh"

struct MergeLayout {
    /* More cells a thread spread its fixed costs wider, but leave room for fewer threads. */
    static constexpr int MOST_CELLS = 48;
    /* Of a block; and of a processor, up to which more lanes for a token are sooner. */
    static constexpr int THREADS = 128, BUSY_THREADS = 256;

    int lane_shift;    /* log2 of the lanes of a token */
    int kept, keepers; /* the words that a lane keeps, and the lanes that keep them together */
    int chunks;
    uint32_t id_mask;
    bool exact;     /* whether a word has all of its key */
    bool in_runs;   /* whether a row of the tile is whole aligned runs */
    int warp_words; /* of the memory that each warp has after the tile */
    TileShape tile;

    static MergeLayout of(const moe_route_args &args, const Router &router,
                          const gpu_device &device) {
        const int experts = router.experts, top_k = router.routing.top_k;
        const int places = 1 << shift_for(top_k, FEWEST_KEPT, MOE_MAX_EXPERTS);
        const int kept = least(places, MOST_KEPT), keepers = least(places / kept, WARP);
        const int needed = least(ceil_div(experts, most(MOST_CELLS, 4 * kept)), WARP);
        const int shift =
            team_shift(args.logits.shape[0], most(needed, keepers), least(experts / kept, WARP),
                       int64_t(device.processors) * BUSY_THREADS);
        const int id_bits = shift_for(experts, 1, MOE_MAX_EXPERTS), dtype = args.logits.dtype;
        const int zero_bits = dtype == MOE_F32 ? 0 : dtype == MOE_F16 ? 13 : 16; /* as a float */
        const auto tile = TileShape::of(args.logits, THREADS >> shift, experts, 1 << shift);
        /* The slots as pairs with gaps; or before that, each team's groups and then its leaders. */
        const int teams = WARP >> shift, slots = teams * top_k;
        const int listed = most(places, router.drops_groups() ? router.routing.groups : 0) | 1;
        return {shift,
                kept,
                keepers,
                ceil_div(experts, kept << shift),
                (1u << id_bits) - 1,
                router.ranks_logits() && id_bits <= zero_bits,
                !tile.flat && experts % LOGIT_RUN == 0,
                2 * most(slots + slots / 16, ceil_div(teams * listed, 2)),
                tile};
    }

    int threads() const { return tile.rows << lane_shift; }
    size_t bytes() const { return (tile.cells() + threads() / WARP * warp_words) * sizeof(float); }

    bool fits(const RouteCall &call, const gpu_device &device) const {
        return call.router.routing.top_k <= kept * keepers &&
               bytes() <= size_t(device.shared_bytes) &&
               TileShape::reaches(call.logits.stride, tile.rows) &&
               call.tokens <= INT32_MAX >> lane_shift;
    }
};

#endif

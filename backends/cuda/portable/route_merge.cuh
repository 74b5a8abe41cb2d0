/* How route_merge.cu shares out a call. */
#ifndef MOE_PORTABLE_ROUTE_MERGE_CUH
#define MOE_PORTABLE_ROUTE_MERGE_CUH

#include "route.cuh"
#include "route_leaders.cuh"
#include "route_team.cuh"
#include "route_tile.cuh"
#include "tiling.cuh"

struct MergeLayout {
    /* The cells of a thread: more spread its fixed costs wider, but leave room for fewer threads.
     */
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

    MergeLayout(const moe_route_args &args, const Router &router, const gpu_device &device) {
        const int experts = router.experts,
                  places = 1 << shift_for(router.routing.top_k, FEWEST_KEPT, MOE_MAX_EXPERTS);
        kept = least(places, MOST_KEPT);
        keepers = least(places / kept, WARP);
        const int needed =
            most(keepers, least(ceil_div(experts, most(MOST_CELLS, 4 * kept)), WARP));
        lane_shift = team_shift(args.logits.shape[0], needed, least(experts / kept, WARP),
                                int64_t(device.processors) * BUSY_THREADS);
        chunks = ceil_div(experts, kept << lane_shift);
        const int id_bits = shift_for(experts, 1, MOE_MAX_EXPERTS), dtype = args.logits.dtype;
        id_mask = (1u << id_bits) - 1;
        exact = router.ranks_logits() && id_bits <= (dtype == MOE_F32   ? 0
                                                     : dtype == MOE_F16 ? 13
                                                                        : 16);
        tile = TileShape::of(args.logits, THREADS >> lane_shift, experts, 1 << lane_shift);
        in_runs = !tile.flat && experts % LOGIT_RUN == 0;
        const int teams = WARP >> lane_shift, slots = teams * router.routing.top_k;
        const int groups = router.drops_groups() ? router.routing.groups : 0;
        warp_words = (most(2 * (slots + slots / 16), teams * (most(places, groups) | 1)) + 1) & -2;
    }

    int threads() const { return tile.rows << lane_shift; }
    size_t bytes() const { return (tile.cells() + threads() / WARP * warp_words) * sizeof(float); }

    bool fits(const RouteCall &call, const gpu_device &device) const {
        return call.router.routing.top_k <= kept * keepers &&
               bytes() <= size_t(device.shared_bytes) && tile.cells() < MOE_MAX_EXPERTS &&
               TileShape::reaches(call.logits.stride, tile.rows) &&
               call.tokens <= INT32_MAX >> lane_shift;
    }
};

#endif

/* How the sieve shares out a token's experts. */
#ifndef MOE_PORTABLE_ROUTING_SIEVE_LAYOUT_CUH
#define MOE_PORTABLE_ROUTING_SIEVE_LAYOUT_CUH

#include "../tiling.cuh"
#include "router.cuh"
#include "team.cuh"

/* The keys that a lane holds at a time. It has the registers for the most only if they are logits.
 */
constexpr int SIEVE_FEW_HELD = 8, SIEVE_HELD = 32, SIEVE_MOST_HELD = 48;
/* For each lane: the maxima that it offers for the threshold, and the most slots. */
constexpr int SIEVE_OFFERS = 4, SIEVE_SLOTS = 3;
/* Of a wide team, in one block. */
constexpr int SIEVE_MOST_LANES = 512;

/* A lane's experts all belong to one group, whose lanes take its runs in turn. Every block of a
 * team has lanes for every group. */
struct SieveLayout {
    Team team;
    int group_shift; /* log2 of a group's lanes in one block */
    int held;        /* keys a lane, which it may take in turns */
    bool aligned;    /* whether a run comes in one access */
    bool full;       /* whether every lane has SIEVE_HELD keys, in such runs */
    bool by_buckets; /* whether candidates are many enough to be ranked so */
    /* For a wide team: log2 of the maxima that a block ranks, and its room for candidates. */
    int offer_shift, room;

    /* Within a warp. The fewest lanes do the least work. More finish sooner, if there are `threads`
     * for them. */
    template <class Args>
    static SieveLayout narrow(const Args &args, const Router &router, int64_t threads) {
        const int groups = shift_for(router.routing.groups, 1, WARP);
        const auto shift_to_hold = [&](int keys, int slots) {
            const int lanes = most(ceil_div(router.group_size, keys), lanes_for(router, slots));
            return shift_for(lanes, 1, WARP >> groups);
        };
        int shift = shift_to_hold(SIEVE_FEW_HELD, SIEVE_SLOTS - 1);
        const int64_t wanted = args.logits.shape[0] << (groups + shift);
        if (wanted > 4 * threads)
            shift = shift_to_hold(most_held(router), SIEVE_SLOTS);
        else if (wanted > threads)
            shift = shift_to_hold(SIEVE_HELD, SIEVE_SLOTS - 1);
        const bool aligned = router.group_size % LOGIT_RUN == 0 && runs_aligned(args.logits) &&
                             runs_aligned(args.bias);
        return of({groups + shift, 0}, shift, aligned, router);
    }

    /* With a wide team where a warp is too few, or where its turns would leave processors idle. */
    static SieveLayout best(const moe_route_args &args, const Router &router,
                            const gpu_device &device) {
        /* A processor's threads, up to which it pays: to hold few keys; to widen at all; to widen
         * within a block; and to wait for a cluster. */
        constexpr int IDLE = 256, NOT_FULL = 768, IN_BLOCK = 4096, IN_CLUSTER = 512;
        constexpr int USUAL_SHIFT = 8; /* of a block's threads */
        const moe_routing &routing = router.routing;
        const int64_t tokens = args.logits.shape[0], processors = device.processors;
        /* Buckets do less work than counting from this K on, and finish sooner from that. */
        constexpr int CHEAPER_SLOTS = 40, SOONER_SLOTS = 56;
        const bool busy = tokens * WARP > processors * NOT_FULL;
        SieveLayout warp = narrow(args, router, processors * IDLE);
        warp.by_buckets = routing.top_k >= (busy ? CHEAPER_SLOTS : SOONER_SLOTS);
        if (warp.fits(router) && (!warp.takes_turns(router) || busy))
            return warp;

        const int groups = shift_for(routing.groups, 1, SIEVE_MOST_LANES);
        const int at_once = ceil_div(router.group_size, SIEVE_HELD); /* lanes of a group */
        const int needed = router.keys_are_independent() ? 1 : at_once;
        const int fewest = most(lanes_for(router, SIEVE_SLOTS), 2 * WARP >> groups);
        const int blocks = gpu_cluster_limit(device);
        const int in_block =
            team_shift(tokens << groups, most(fewest, ceil_div(needed, blocks)), 1, 0);
        const int shift = most(
            in_block, least(team_shift(tokens << groups, needed, at_once, processors * IN_BLOCK),
                            USUAL_SHIFT - groups));
        const int block_shift =
            team_shift(tokens << (groups + shift), ceil_div(needed, 1 << shift),
                       least(ceil_div(at_once, 1 << shift), blocks), processors * IN_CLUSTER);
        SieveLayout wide = of({groups + shift, block_shift}, shift, warp.aligned, router);
        /* At least 1.5 K from the groups that are kept give at most about 1.65 K candidates. */
        const int64_t offers = (int64_t(3) * routing.top_k << groups) / (2 * routing.keep_groups);
        wide.offer_shift =
            shift_for(offers, WARP, SIEVE_OFFERS * least(wide.team.lanes(), SIEVE_MOST_LANES));
        wide.room = most(1 << wide.offer_shift, 4 * routing.top_k + WARP);
        /* Lanes that outnumber the candidates share their counting. */
        wide.by_buckets = routing.top_k >= CHEAPER_SLOTS &&
                          routing.top_k > least(wide.team.lanes(), 1 << USUAL_SHIFT) / 4;
        return wide;
    }

    bool takes_turns(const Router &router) const {
        return held > (team.wide() ? SIEVE_HELD : most_held(router));
    }

    bool fits(const Router &router) const {
        const bool may_take_turns =
            team.wide() ? router.keys_are_independent() : router.ranks_logits();
        return router.routing.groups <= team.lanes() >> group_shift &&
               team.lanes() <= SIEVE_MOST_LANES &&
               lanes_for(router, SIEVE_SLOTS) <= 1 << group_shift &&
               (may_take_turns || !takes_turns(router));
    }

  private:
    static int most_held(const Router &router) {
        return router.ranks_logits() ? SIEVE_MOST_HELD : SIEVE_HELD;
    }

    /* Of each group, so that a lane of those that are kept has this many slots. */
    static int lanes_for(const Router &router, int slots) {
        return ceil_div(router.routing.top_k, slots * router.routing.keep_groups);
    }

    static SieveLayout of(Team team, int group_shift, bool aligned, const Router &router) {
        const int step = LOGIT_RUN << (group_shift + team.block_shift);
        const bool full = aligned && router.experts == int64_t(SIEVE_HELD)
                                                           << (team.lane_shift + team.block_shift);
        return {team,
                group_shift,
                ceil_div(router.group_size, step) * LOGIT_RUN,
                aligned,
                full,
                false,
                0,
                0};
    }
};

#endif

/* Routing for the usual routers, several tokens to a warp.
 *
 * A lane holds some of its token's keys, with the expert's id in place of their lowest bits, so
 * that a network of min and max sorts both. The token's lanes then merge their lists, one place a
 * round. The bits that were given up matter only where two of the best agree in all the others,
 * which a few tokens in a thousand do: those are put in order by their whole keys. A token for
 * which that is not enough, or whose best are not finite, is left to route_token. */
#ifndef MOE_PORTABLE_ROUTE_SORTED_CUH
#define MOE_PORTABLE_ROUTE_SORTED_CUH

#include "route.cuh"

constexpr int SORTED_MAX_TOP_K = 32;

/* Batcher's odd-even merge sort, largest first, of COUNT keys: every STEP-th from FIRST on. */
template <int FIRST, int COUNT, int STEP>
DEVICE void merge_halves(uint32_t *keys) {
    if constexpr (COUNT > 2) {
        merge_halves<FIRST, COUNT / 2, 2 * STEP>(keys);
        merge_halves<FIRST + STEP, COUNT / 2, 2 * STEP>(keys);
    }
#pragma unroll
    for (int i = COUNT > 2 ? 1 : 0; i + 1 < COUNT; i += 2) {
        const uint32_t a = keys[FIRST + i * STEP], b = keys[FIRST + (i + 1) * STEP];
        keys[FIRST + i * STEP] = most(a, b);
        keys[FIRST + (i + 1) * STEP] = least(a, b);
    }
}

template <int FIRST, int COUNT>
DEVICE void sort_keys(uint32_t *keys) {
    if constexpr (COUNT > 1) {
        sort_keys<FIRST, COUNT / 2>(keys);
        sort_keys<FIRST + COUNT / 2, COUNT / 2>(keys);
        merge_halves<FIRST, COUNT, 1>(keys);
    }
}

/* Out of line, so that its registers are not taken from the usual path. */
static __device__ __attribute__((noinline)) void route_doubtful(RouteCall call, int token) {
    call.route<false>(token);
}

/* One lane's part in routing a token that LANES lanes share, with HELD keys each. As in
 * route_token, a lane's experts all belong to one group. */
template <int LANES, int HELD>
struct SortedRouter {
    static constexpr int KEYS = HELD;
    static constexpr int TOKENS = WARP / LANES; /* in a warp */
    static constexpr uint32_t ID_BITS = LANES * HELD - 1;

    /* A warp's shared memory. Lists end in NO_KEY, which can win the two rounds past the K-th. */
    struct Memory {
        union {
            uint32_t lists[HELD + 4][WARP];
            uint32_t scratch[TOKENS][2][SORTED_MAX_TOP_K + 1]; /* once the lists are merged */
        };
        uint32_t best[TOKENS][SORTED_MAX_TOP_K + 2];
    };

    static bool fits(const Router &router) {
        const int shift = router.group_shift - log2_of(TOKENS);
        return router.routing.groups <= LANES && router.group_size <= HELD << shift;
    }

    const RouteCall &call;
    Memory &memory;
    int token, lane, group_shift;

    DEVICE SortedRouter(const RouteCall &route, Memory &warp_memory, int own_token)
        : call(route), memory(warp_memory), token(own_token), lane(lane_id() % LANES),
          group_shift(route.router.group_shift - log2_of(TOKENS)) {}

    DEVICE int top_k() const { return call.router.routing.top_k; }
    DEVICE uint32_t *best() const { return memory.best[lane_id() / LANES]; }
    DEVICE uint32_t *scratch(int which) const { return memory.scratch[lane_id() / LANES][which]; }
    DEVICE static int id_of(uint32_t key) { return int(~key & ID_BITS); }

    /* The first expert of one of the lane's runs, or -1 if it has no such run. */
    DEVICE int run_start(int run) const {
        const int group = lane >> group_shift, size = call.router.group_size;
        const int within = ((run << group_shift) + (lane & ((1 << group_shift) - 1))) * LOGIT_RUN;
        return within < size && group < call.router.routing.groups ? group * size + within : -1;
    }

    /* Whether the condition holds in any of the token's lanes. */
    DEVICE bool any(bool condition) const {
        return warp_ballot(condition) >> (lane_id() - lane) << (WARP - LANES);
    }

    DEVICE void drop_groups(float (&values)[HELD]) const {
        GroupKey group;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            group.add(run_start(i / LOGIT_RUN) < 0 ? NO_KEY : key_of(values[i]));
        const bool kept = group.is_kept(lane_id() - lane, group_shift, call.router.routing);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            values[i] = kept ? values[i] : -INFINITY;
    }

    /* Leaves the best K + 2 keys in best(), and returns whether packing lost any bit. */
    DEVICE bool rank(const float (&values)[HELD]) const {
        uint32_t keys[HELD], bits = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            bits |= __float_as_uint(values[i]);
            const int expert = most(run_start(i / LOGIT_RUN), 0) + i % LOGIT_RUN;
            keys[i] = (ordered_bits(values[i]) | ID_BITS) ^ expert;
        }
        sort_keys<0, HELD>(keys);
#pragma unroll
        for (int i = 2; i < HELD + 2; i++)
            memory.lists[i][lane_id()] = i < HELD ? keys[i] : NO_KEY;

        const uint32_t *rest = &memory.lists[2][lane_id()];
        uint32_t head = keys[0], next = keys[1], *place = best();
#pragma unroll 1
        for (int round = top_k() + 2; round > 0; round--, place++) {
            uint32_t winner = LANES == WARP ? warp_max(head) : head;
#pragma unroll
            for (int step = LANES % WARP / 2; step > 0; step /= 2)
                winner = most(winner, shuffle_xor(winner, step));
            if (lane == 0)
                *place = winner;
            if (head == winner) {
                head = next;
                next = *rest;
                rest += WARP;
            }
        }
        sync_warp();
        return any(bits & ID_BITS);
    }

    DEVICE static bool close(uint32_t a, uint32_t b) { return (a ^ b) <= ID_BITS; }
    DEVICE static bool finite(uint32_t key) {
        return key > ordered_bits(-INFINITY) && key < ordered_bits(INFINITY);
    }

    /* Puts the best K + 1 in the order of their whole keys, if `wanted`. */
    DEVICE void reorder(Scores scores, bool wanted) const {
        const int count = !wanted ? 0 : top_k() + finite(best()[top_k()]);
        uint32_t *whole = scratch(0), *packed = scratch(1);
#pragma unroll 1
        for (int k = lane; k < count; k += LANES) {
            const int id = id_of(packed[k] = best()[k]);
            float value[] = {call.logits.get(token, id)};
            if (!call.router.ranks_logits())
                scores.to_keys(value, {call.router.bias ? call.router.bias[id] : 0.0f});
            whole[k] = key_of(value[0]);
        }
        sync_warp();
#pragma unroll 1
        for (int k = lane; k < count; k += LANES) {
            int place = 0;
#pragma unroll 2
            for (int j = 0; j < count; j++)
                place +=
                    Candidate{whole[j], id_of(packed[j])}.ranks_above({whole[k], id_of(packed[k])});
            best()[place] = packed[k];
        }
        sync_warp();
    }

    /* Makes the first K of best() exact, or returns false. */
    DEVICE bool settle(Scores scores, bool lossy) const {
        const uint32_t *keys = best();
        const bool settles = finite(keys[0]) && finite(keys[top_k() - 1]) &&
                             !(lossy && close(keys[top_k() - 1], keys[top_k() + 1]));
        bool tangled = false;
#pragma unroll 1
        for (int k = lane; k < top_k(); k += LANES)
            tangled |= close(keys[k], keys[k + 1]);
        if (warp_ballot(tangled && lossy))
            reorder(scores, settles);
        return settles;
    }

    /* Writes the ids and weights of the first `count` slots. */
    DEVICE void weigh(Scores scores, int count) const {
        if (count > 0 && !call.router.needs_all_scores())
            scores.peak = call.logits.get(token, id_of(best()[0]));
        float sum = 0.0f;
#pragma unroll 1
        for (int k = lane; k < count; k += LANES) {
            const int id = id_of(best()[k]);
            const float score = scores(call.logits.get(token, id));
            call.ids.set(token * count + k, id);
            scratch(0)[k] = __float_as_uint(score);
            sum += score;
        }
        sum = warp_sum(sum, LANES);
#pragma unroll 1
        for (int k = lane; k < count; k += LANES)
            call.weights[token * count + k] =
                call.router.weight(__uint_as_float(scratch(0)[k]), sum);
    }

    /* For the whole warp. Lanes that have no token repeat another's, and write nothing. */
    DEVICE void route(bool exists) const {
        const Router &router = call.router;
        const auto runs = [&](int run) { return run_start(run); };
        float values[HELD];
        call.logits.get_runs<LOGIT_RUN>(token, runs, -INFINITY, values);
        Scores scores = {router.routing.score, 0.0f, 1.0f};
        if (router.needs_all_scores())
            scores = scores_of(router.routing.score, LANES, [&](auto visit) { visit(values); });
        if (!router.ranks_logits()) {
            float bias[HELD];
#pragma unroll
            for (int i = 0; i < HELD; i++)
                bias[i] = run_start(i / LOGIT_RUN) < 0 ? -INFINITY : 0.0f;
            if (router.bias)
                get_runs<LOGIT_RUN>(router.bias, runs, -INFINITY, bias);
            scores.to_keys(values, bias);
        }
        if (router.routing.keep_groups < router.routing.groups)
            drop_groups(values);
        const bool settled = settle(scores, rank(values));
        weigh(scores, exists && settled ? top_k() : 0);
        for (uint32_t left = warp_ballot(exists && !settled && lane == 0); left; left &= left - 1)
            route_doubtful(call, shuffle(token, __ffs(left) - 1));
    }
};

/* Whether SortedRouter takes these arguments of route or router, given that their experts fit. */
template <class Args>
bool sortable(const Args &args, const Router &router) {
    return !args.routing.replay && args.routing.top_k <= SORTED_MAX_TOP_K &&
           router.group_size % LOGIT_RUN == 0 && runs_aligned(args.logits) &&
           runs_aligned(args.bias);
}

/* Returns body(Tag<the smallest SortedRouter of 16 keys a lane that fits>()), or else
 * `otherwise`(). */
template <class Body, class Otherwise>
auto with_sorted_router(const Router &router, Body body, Otherwise otherwise) {
    if (SortedRouter<8, 16>::fits(router))
        return body(Tag<SortedRouter<8, 16>>());
    if (SortedRouter<16, 16>::fits(router))
        return body(Tag<SortedRouter<16, 16>>());
    if (SortedRouter<32, 16>::fits(router))
        return body(Tag<SortedRouter<32, 16>>());
    return otherwise();
}

#endif

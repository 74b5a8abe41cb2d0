/* One token's routing by one warp, with every option and at any size. */
#ifndef MOE_PORTABLE_ROUTING_ROUTER_CUH
#define MOE_PORTABLE_ROUTING_ROUTER_CUH

#include "scores.cuh"
#include "select.cuh"

struct Router {
    moe_routing routing;
    const float *bias;
    int experts, group_size;
    int group_shift; /* log2 of the lanes that share a group */
    uint32_t *fault;

    __host__ __device__ bool ranks_logits() const { return !bias && routing.groups == 1; }
    __host__ __device__ bool drops_groups() const { return routing.keep_groups < routing.groups; }

    /* Softmax's denominator cancels when the weights, the largest among them, are renormalized. */
    DEVICE bool needs_denominator() const {
        return routing.score == MOE_SOFTMAX &&
               (!ranks_logits() || !routing.renormalize || routing.replay);
    }

    /* Whether an expert's key depends on no other's logit. */
    bool keys_are_independent() const {
        return routing.groups == 1 && !(bias && routing.score == MOE_SOFTMAX);
    }

    DEVICE float weight(float score, float sum) const {
        return (routing.renormalize ? __fdividef(score, sum + RENORMALIZE_EPSILON) : score) *
               routing.scale;
    }
};

/* Bias and groups only serve to choose, so a replay has neither. */
inline Router router_of(moe_routing routing, const moe_tensor &bias, int64_t experts,
                        const gpu_device &device) {
    if (routing.replay)
        routing.groups = routing.keep_groups = 1;
    int group_shift = 0;
    while (routing.groups << (group_shift + 1) <= WARP)
        group_shift++;
    return {routing,      routing.replay ? nullptr : data_of<float>(bias),
            int(experts), int(experts / routing.groups),
            group_shift,  device.fault};
}

/* What a group is worth, from the keys of its experts. */
struct GroupKey {
    uint32_t first = NO_KEY, second = NO_KEY;

    DEVICE void add(uint32_t larger, uint32_t smaller = NO_KEY) {
        second = most(least(first, larger), most(second, smaller));
        first = most(first, larger);
    }

    /* For the whole warp; each aligned run of `lanes` lanes has a group, or no expert at all. */
    DEVICE GroupKey &across(int lanes) {
#pragma unroll 1
        for (int step = 1; step < lanes; step *= 2)
            add(shuffle_xor(first, step), shuffle_xor(second, step));
        return *this;
    }

    DEVICE uint32_t worth(const moe_routing &routing) const {
        if (routing.group_score == MOE_GROUP_TOP2 && second != NO_KEY)
            return key_of(value_of(first) + value_of(second));
        return first;
    }

    /* Whether the group is among the best, where the token's lanes, from `first_lane` on, have
     * every group in turn, each in 1 << `shift` of them. */
    DEVICE bool is_kept(int first_lane, int shift, const moe_routing &routing) {
        const Candidate own = {across(1 << shift).worth(routing),
                               (lane_id() - first_lane) >> shift};
        int better = 0;
        for (int other = 0; other < routing.groups; other++)
            better +=
                Candidate{shuffle(own.key, first_lane + (other << shift)), other}.ranks_above(own);
        return better < routing.keep_groups;
    }
};

/* The keys of a token's experts and groups. The warp goes through the groups in rounds: each takes
 * a few lanes, or all 32 if it is the only one. */
template <class Logits>
struct Keys {
    const Router &router;
    Logits logit;
    Scores scores;

    DEVICE int lanes() const { return 1 << router.group_shift; }
    DEVICE int first_group() const { return lane_id() >> router.group_shift; }

    DEVICE LogitBatch experts_of(int group) const {
        return {group * router.group_size + (lane_id() & (lanes() - 1)), lanes(),
                least((group + 1) * router.group_size, router.experts)};
    }

    /* From the logits of some experts. */
    template <int N>
    DEVICE void make_keys(LogitBatch experts, float (&values)[N], uint32_t (&keys)[N]) const {
        if (!router.ranks_logits()) {
            float bias[N] = {};
            if (router.bias)
                get_runs<1>(router.bias, experts, 0.0f, bias);
            scores.to_keys(values, bias);
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            const uint32_t key = key_of(values[i]);
            keys[i] = experts.has(i) ? key : NO_KEY;
        }
    }

    /* Whether `count` registers a lane hold all the keys, and one holds the chosen ids. */
    DEVICE bool fit(int count) const {
        return !router.routing.replay && router.routing.groups <= WARP &&
               router.routing.top_k <= WARP && router.group_size <= count * lanes();
    }

    /* Works out the scores, and returns to lane k the id of slot k, or -1. */
    template <int N>
    DEVICE int choose_held() {
        const moe_routing &routing = router.routing;
        const LogitBatch experts = experts_of(first_group());
        float values[N];
        uint32_t keys[N];
        experts.load(logit, values);
        if (router.needs_denominator()) {
            Denominator own = Denominator::empty();
            own.add(values);
            scores = own.across(WARP).scores();
        }
        make_keys(experts, values, keys);
        if (router.drops_groups()) {
            GroupKey group;
#pragma unroll
            for (uint32_t key : keys)
                group.add(key);
            const bool kept = group.is_kept(0, router.group_shift, routing);
#pragma unroll
            for (uint32_t &key : keys)
                key = kept ? key : NO_KEY;
        }
        return select_held(routing.top_k, keys, [&](int i) { return experts.start(i); });
    }

    DEVICE void find_scores() {
        if (router.needs_denominator())
            scores = denominator_of(logit, {lane_id(), WARP, router.experts}).across(WARP).scores();
    }

    template <class Visit>
    DEVICE void for_each_expert(LogitBatch experts, Visit visit) const {
        experts.onwards([&](LogitBatch batch) {
            float values[LogitBatch::RUNS];
            uint32_t keys[LogitBatch::RUNS];
            batch.load(logit, values);
            make_keys(batch, values, keys);
#pragma unroll
            for (int i = 0; i < LogitBatch::RUNS; i++)
                visit(Candidate{keys[i], batch.start(i)});
        });
    }

    DEVICE uint32_t group_key(int group) const {
        GroupKey key;
        for_each_expert(experts_of(group), [&](Candidate expert) { key.add(expert.key); });
        return key.across(lanes()).worth(router.routing);
    }

    /* Calls take(place, id) for each chosen expert. */
    template <class Take>
    DEVICE void choose(Take take) const {
        const moe_routing &routing = router.routing;
        const bool drops_groups = router.drops_groups();
        /* The first round is mostly the only one, so its keys are kept. */
        uint32_t first_key = drops_groups ? UNKNOWN_KEY : NO_KEY;
        const auto for_each_group = [&](auto visit) {
#pragma unroll 1
            for (int done = 0; done < routing.groups; done += WARP >> router.group_shift) {
                const int group = done + first_group();
                const uint32_t key = drops_groups && (done > 0 || first_key == UNKNOWN_KEY)
                                         ? group_key(group)
                                         : first_key;
                first_key = done > 0 ? first_key : key;
                visit(Candidate{key, group});
            }
        };
        Candidate last_kept = {NO_KEY, INT32_MAX};
        if (drops_groups)
            last_kept = select_best(routing.keep_groups, for_each_group, [](int, int) {});
        const auto for_each_kept_expert = [&](auto visit) {
            for_each_group([&](Candidate group) {
                if (!last_kept.ranks_above(group))
                    for_each_expert(experts_of(group.id), visit);
            });
        };
        select_best(routing.top_k, for_each_kept_expert, take);
    }
};

struct Route {
    int id; /* or -1 */
    float weight;
};

/* Routes the token whose logits are logit(expert) and whose slots start at `first_slot`. Lane k
 * returns its slot k. With K up to 32 that may be all the caller needs, and it may pass null for
 * the weights, and for the ids unless they are replayed. HOLD adds the code that keeps up to 256
 * experts' keys in registers. */
template <bool HOLD = true, class Logits>
DEVICE Route route_token(const Router &router, Logits logit, AnyInts ids, float *weights,
                         int first_slot) {
    const moe_routing &routing = router.routing;
    Keys<Logits> keys = {router, logit, {routing.score, 0.0f, 1.0f}};
    Scores &scores = keys.scores;

    /* Slots past the 32nd are read back from memory, by the lane that wrote them. */
    const auto stored_id = [&](int k) {
        return checked_id(ids.get(first_slot + k), router.experts, router.fault);
    };
    int id = -1;
    if (HOLD && keys.fit(4)) {
        id = keys.template choose_held<4>();
    } else if (HOLD && keys.fit(8)) {
        id = keys.template choose_held<8>();
    } else {
        keys.find_scores();
        if (!routing.replay)
            keys.choose([&](int place, int chosen) {
                id = place == lane_id() ? chosen : id;
                if (place >= WARP && place % WARP == lane_id())
                    ids.set(first_slot + place, chosen);
            });
        else if (lane_id() < routing.top_k)
            id = stored_id(lane_id());
    }
    if (!routing.replay && ids.data && id >= 0)
        ids.set(first_slot + lane_id(), id);

    const float chosen_logit = id < 0 ? 0.0f : logit(id);
    if (!router.needs_denominator())
        scores.peak = shuffle(chosen_logit, 0);
    const float score = id < 0 ? 0.0f : scores(chosen_logit);
    float sum = score;
#pragma unroll 1
    for (int k = WARP + lane_id(); k < routing.top_k; k += WARP) {
        const int later = stored_id(k);
        sum += weights[first_slot + k] = later < 0 ? 0.0f : scores(logit(later));
    }
    sum = warp_sum(sum);
#pragma unroll 1
    for (int k = WARP + lane_id(); k < routing.top_k; k += WARP)
        if (stored_id(k) >= 0)
            weights[first_slot + k] = router.weight(weights[first_slot + k], sum);

    const Route route = {id, id < 0 ? 0.0f : router.weight(score, sum)};
    if (weights && lane_id() < routing.top_k)
        weights[first_slot + lane_id()] = route.weight;
    return route;
}

/* The operands of route, for a kernel. */
struct RouteCall {
    Router router;
    AnyFloats logits;
    AnyInts ids;
    float *weights;
    int tokens;

    /* For the whole grid. */
    DEVICE void number_slots(int32_t *numbers) const {
        const uint32_t top_k = router.routing.top_k, slots = numbers ? tokens * top_k : 0;
#pragma unroll 1
        for (uint32_t slot = blockIdx.x * blockDim.x + threadIdx.x; slot < slots;
             slot += gridDim.x * blockDim.x)
            numbers[slot] = int(slot % top_k * tokens + slot / top_k);
    }
};

/* From the arguments of route or of router. */
template <class Args>
RouteCall route_call_of(const Args &args, const gpu_device &device) {
    return {router_of(args.routing, args.bias, args.logits.shape[1], device),
            floats_of(args.logits), ints_of(args.ids), data_of<float>(args.weights),
            int(args.logits.shape[0])};
}

#endif

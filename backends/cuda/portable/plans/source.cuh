/* Reading the local experts of slots, and checking all that decides them. */
#ifndef MOE_PORTABLE_PLANS_SOURCE_CUH
#define MOE_PORTABLE_PLANS_SOURCE_CUH

#include "tile.cuh"

/* values[i] = *at(typed, i) where has(i), and else -1. One too wide for an int is out of range. */
template <int N, class Has, class At>
DEVICE void get_ints(AnyInts ints, int (&values)[N], Has has, At at) {
    const auto load = [&](const auto *typed) {
        std::decay_t<decltype(*typed)> whole[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            whole[i] = has(i) ? *at(typed, i) : -1;
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = whole[i] == int(whole[i]) ? int(whole[i]) : INT32_MIN;
    };
    if (ints.wide)
        load(static_cast<const int64_t *>(ints.data));
    else
        load(static_cast<const int32_t *>(ints.data));
}

/* Where unrouted slots are kept, `local_experts` goes on past the L `owners` with one that stands
 * for each id. */
struct SlotSource {
    AnyInts ids, tokens, expert_map;
    int token_count, experts, local_experts, owners;
    uint32_t *fault;

    DEVICE bool keeps_unrouted() const { return local_experts > owners; }

    /* The keys are local experts, and the words are slots. */
    template <int STEPS>
    DEVICE void read(Lane lane, Items<STEPS> &items) const {
        const auto has = [&](int i) { return lane.has(i); };
        int id[STEPS];
        get_ints(ids, id, has, [&](auto *all, int i) { return all + lane.first + i * WARP; });
        bool wrong = false;
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            wrong |= uint32_t(id[i]) + 1 > uint32_t(experts) + 1;
            items.keys[i] = id[i] = uint32_t(id[i]) < uint32_t(experts) ? id[i] : -1;
            items.words[i] = lane[i];
        }
        wrong &= !keeps_unrouted();
        if (expert_map.data)
            wrong |= !map_ids(id, items.keys);
        if (tokens.data)
            wrong |= !check_tokens(lane, items.keys);
        if (keeps_unrouted()) {
#pragma unroll
            for (int i = 0; i < STEPS; i++)
                if (has(i) && items.keys[i] < 0)
                    items.keys[i] = owners + most(id[i], 0);
        }
        if (wrong)
            raise_fault(fault);
    }

    template <int STEPS>
    DEVICE bool map_ids(const int (&id)[STEPS], int (&keys)[STEPS]) const {
        get_ints(
            expert_map, keys, [&](int i) { return id[i] >= 0; },
            [&](auto *all, int i) { return all + id[i]; });
        bool right = true;
#pragma unroll
        for (int &key : keys) {
            right &= uint32_t(key) + 1 <= uint32_t(owners);
            key = uint32_t(key) < uint32_t(owners) ? key : -1;
        }
        return right;
    }

    template <int STEPS>
    DEVICE bool check_tokens(Lane lane, int (&keys)[STEPS]) const {
        int own[STEPS], previous[STEPS];
        get_ints(
            tokens, own, [&](int i) { return lane.has(i); },
            [&](auto *all, int i) { return all + lane.first + i * WARP; });
        get_ints(
            tokens, previous, [&](int i) { return lane.has(i) && (i > 0 || lane.first > 0); },
            [&](auto *all, int i) { return all + lane.first + (i * WARP - 1); });
        bool right = true;
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const bool in_range = uint32_t(own[i]) < uint32_t(token_count);
            right &= !lane.has(i) || (in_range && own[i] >= previous[i]);
            keys[i] = in_range ? keys[i] : -1;
        }
        return right;
    }
};

#endif

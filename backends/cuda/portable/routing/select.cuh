/* An exact top-k by one warp, for any number of candidates. */
#ifndef MOE_PORTABLE_ROUTING_SELECT_CUH
#define MOE_PORTABLE_ROUTING_SELECT_CUH

#include <math.h>

#include "../warp.cuh"

/* A float as an unsigned integer of the same order, with -0 equal to 0. */
DEVICE uint32_t ordered_bits(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

/* The keys that no number has. */
constexpr uint32_t NO_KEY = 0, NAN_KEY = 1, UNKNOWN_KEY = ~0u;

DEVICE uint32_t key_of(float value) {
    const uint32_t bits = ordered_bits(value);
    return value != value ? NAN_KEY : bits;
}

DEVICE float value_of(uint32_t key) {
    return __uint_as_float(key & 0x80000000u ? key ^ 0x80000000u : ~key);
}

struct Candidate {
    uint32_t key;
    int id;

    /* By key, and then by the lower id. */
    DEVICE bool ranks_above(Candidate other) const {
        return (uint64_t(key) << 32 | uint32_t(other.id)) >
               (uint64_t(other.key) << 32 | uint32_t(id));
    }
};

/* A lane's best few candidates, best first. */
struct Shortlist {
    /* One lane holds three of the best eight for one token in twenty. */
    static constexpr int LENGTH = 3;
    Candidate best[LENGTH] = {{NO_KEY, -1}, {NO_KEY, -1}, {NO_KEY, -1}};

    /* Candidates must come in order of id. */
    DEVICE void offer(Candidate candidate) {
#pragma unroll
        for (int i = LENGTH - 1; i >= 0; i--)
            if (candidate.key > best[i].key) {
                if (i + 1 < LENGTH)
                    best[i + 1] = best[i];
                best[i] = candidate;
            }
    }

    DEVICE void pop() {
#pragma unroll
        for (int i = 0; i + 1 < LENGTH; i++)
            best[i] = best[i + 1];
        best[LENGTH - 1].key = UNKNOWN_KEY;
    }
};

/* Calls take(place, id) in every lane for the best `count` candidates in turn, and returns the
 * last. scan(visit) must call visit(candidate) for each of the lane's own, in order of id. It runs
 * once, and again whenever a lane's shortlist is used up. */
template <class Scan, class Take>
DEVICE Candidate select_best(int count, Scan scan, Take take) {
    Candidate last = {UNKNOWN_KEY, -1};
    for (int place = 0; place < count;) {
        Shortlist list;
        scan([&](Candidate candidate) {
            list.offer({last.ranks_above(candidate) ? candidate.key : NO_KEY, candidate.id});
        });
#pragma unroll 1
        for (; place < count; place++) {
            const Candidate mine = list.best[0];
            const uint32_t key = warp_max(mine.key);
            if (key == UNKNOWN_KEY)
                break;
            last = {key, int(~warp_max(mine.key == key ? ~uint32_t(mine.id) : 0))};
            if (mine.id == last.id)
                list.pop();
            take(place, last.id);
        }
    }
    return last;
}

/* The same in less time, for N candidates a lane that lie in registers: keys[i] with the id
 * id_of(i), which ascends. Lane k returns the id at place k, and `count` is at most 32. */
template <int N, class Id>
DEVICE int select_held(int count, uint32_t (&keys)[N], Id id_of) {
    uint32_t chosen = 0; /* ids are inverted, so that the lowest is the largest */
#pragma unroll 1
    for (int place = 0; place < count; place++) {
        uint32_t key = NO_KEY, id = 0;
#pragma unroll
        for (uint32_t held : keys)
            key = most(key, held);
        const uint32_t best = warp_max(key);
#pragma unroll
        for (int i = N - 1; i >= 0; i--)
            id = keys[i] == key ? ~uint32_t(id_of(i)) : id;
        id = warp_max(key == best ? id : 0);
#pragma unroll
        for (int i = 0; i < N; i++)
            keys[i] = id == ~uint32_t(id_of(i)) ? NO_KEY : keys[i];
        chosen = place == lane_id() ? id : chosen;
    }
    return int(~chosen);
}

#endif

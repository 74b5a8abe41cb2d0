/* Ranks many candidates in time that grows only with their number.
 *
 * A counting sort puts them into buckets by value, evenly from the largest to the least. Then each
 * has only its own bucket to count in. Values that crowd into one cost time, and nothing else. */
#ifndef MOE_PORTABLE_ROUTING_BUCKETS_CUH
#define MOE_PORTABLE_ROUTING_BUCKETS_CUH

#include <float.h>

#include "../launch.cuh"
#include "entry.cuh"

/* A team's memory for it. */
struct Buckets {
    static constexpr int FOR_A_LANE = 4;
    Entry *sorted;  /* with as much room as the candidates */
    uint32_t *ends; /* FOR_A_LANE for each lane, aligned to them */

    __host__ __device__ static constexpr size_t bytes(int room, int lanes) {
        return room * sizeof(Entry) + lanes * FOR_A_LANE * sizeof(uint32_t);
    }

    /* For the whole team of a ranking: what its `rank` does. */
    template <class Ranking>
    DEVICE void rank(const Ranking &team, int count) const {
        const int padded = (count + EntryBatch::LENGTH - 1) & -EntryBatch::LENGTH;
        const auto for_each = [&](const Entry *list, auto visit) {
#pragma unroll 1
            for (int at = team.lane; at < padded; at += team.lanes)
                visit(list[at]);
        };
        uint4 &own = reinterpret_cast<uint4 *>(ends)[team.lane];
        own = {};
        team.sync();

        float high = -FLT_MAX, low = FLT_MAX;
        for_each(team.candidates, [&](Entry entry) {
            if (const float value = value_of(entry.key()); fabsf(value) < INFINITY)
                high = fmaxf(high, value), low = fminf(low, value);
        });
        high = team.largest(high);
        const float last = float(FOR_A_LANE * team.lanes - 1);
        const float scale = fminf(__fdividef(last, high + team.largest(-low)), FLT_MAX);
        /* It never descends as the keys do: NaN comes last. */
        const auto bucket_of = [&](Entry entry) {
            const float depth = max_or_nan(high - value_of(entry.key()), 0.0f);
            return int(fminf(depth * fmaxf(scale, 0.0f), last));
        };

        for_each(team.candidates, [&](Entry entry) { atomicAdd(&ends[bucket_of(entry)], 1u); });
        team.sync();
        const uint4 sizes = own;
        const uint32_t first = team.before(sizes.x + sizes.y + sizes.z + sizes.w);
        own = {first, first + sizes.x, first + sizes.x + sizes.y,
               first + sizes.x + sizes.y + sizes.z};
        team.sync();
        for_each(team.candidates,
                 [&](Entry entry) { sorted[atomicAdd(&ends[bucket_of(entry)], 1u)] = entry; });
        team.sync();

        for_each(sorted, [&](Entry entry) {
            const int bucket = bucket_of(entry);
            int above = int(bucket > 0 ? ends[bucket - 1] : 0) & -EntryBatch::LENGTH;
            if (above < team.top_k)
                above += count_above<1>(entry, sorted + above, EntryBatch::LENGTH,
                                        sorted + ends[bucket]);
            if (above < team.top_k)
                team.best[above] = entry;
        });
        team.sync();
    }
};

#endif

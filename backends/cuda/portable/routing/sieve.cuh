/* Routing at a few instructions a logit, by a team for each token: a few lanes of a warp or, for
 * long rows, the blocks of a cluster.
 *
 * A lane holds some of its token's keys in registers, and takes the maxima of eight parts of them.
 * The K-th largest of the team's maxima is a threshold that at least K keys reach, and seldom many
 * more. Only those candidates are ranked. */
#ifndef MOE_PORTABLE_ROUTING_SIEVE_CUH
#define MOE_PORTABLE_ROUTING_SIEVE_CUH

#include "ranking.cuh"
#include "sort.cuh"

/* A bitonic sort, largest first, over each aligned run of `lanes` lanes that are sorted already. */
template <int HALF = 1, int N>
DEVICE void sort_across(float (&values)[N], int lanes) {
    if constexpr (HALF < WARP)
        if (HALF < lanes) {
            exchange_across<N - 1>(values, 2 * HALF - 1, HALF);
#pragma unroll
            for (int step = HALF / 2; step > 0; step /= 2)
                exchange_across<0>(values, step, step);
            sort_bitonic(values);
            sort_across<2 * HALF>(values, lanes);
        }
}

/* Loads that need no condition go out sooner. */
struct FullBatch : LogitBatch {
    DEVICE bool has(int) const { return true; }
};

/* One lane's part in routing a token. Every function is for whole warps, and the whole team. PLAIN
 * leaves out the code, and the registers, for keys that are not the logits themselves. With TURNS a
 * lane may have more keys than it holds. */
template <int HELD, bool PLAIN, bool TURNS = false, class Ranking = WarpRanking>
class Sieve {
  public:
    /* The threads that a processor has the registers for. */
    static constexpr int THREADS =
        HELD <= (PLAIN ? SIEVE_HELD : SIEVE_FEW_HELD) ? FILLING_THREADS : 768;

    DEVICE Sieve(const RouteCall &route, SieveLayout given, Ranking lists, int own_token)
        : call(route), layout(given), ranking(lists), token(own_token) {
        const int group = lane >> layout.group_shift, size = router.group_size;
        const int rank =
            lane + ((WIDE ? layout.team.block() : 0) - group) * (1 << layout.group_shift);
        experts = {group * size + rank * LOGIT_RUN, 1 << step_shift(),
                   least((group + 1) * size, router.experts)};
    }

    /* Lanes that have no token repeat another's, and write nothing. */
    DEVICE void route(bool exists) {
        choose();
        if (WIDE && layout.team.block() > 0)
            return;
        Route slots[SIEVE_SLOTS];
        find_slots(slots);
        float sum = 0.0f;
        scores.with_known_kind([&](Scores known) {
            for_each_slot([&](int i, int k) {
                const float score = known(slots[i].weight);
                sum += slots[i].weight = slots[i].id < 0 || k >= top_k ? 0.0f : score;
            });
        });
        const float factor =
            router.weight(1.0f, router.routing.renormalize ? ranking.sum(sum) : 0.0f);
        for_each_slot([&](int i, int k) {
            if (!exists || k >= top_k)
                return;
            const uint32_t slot = token * top_k + k;
            if (!replays())
                call.ids.set(slot, slots[i].id);
            call.weights[slot] = slots[i].id < 0 ? 0.0f : slots[i].weight * factor;
        });
    }

  private:
    static constexpr bool WIDE = Ranking::WIDE;
    /* Addresses cost no registers if this is known. */
    static constexpr bool WHOLE_WARP = TURNS && !WIDE;
    /* One for each value that a lane holds. */
    using Bits = std::conditional_t<(HELD > 32), uint64_t, uint32_t>;

    const RouteCall &call;
    const SieveLayout layout;
    const Ranking ranking;
    const int token;
    const Router &router = call.router;
    const int top_k = ranking.top_k, lanes = WHOLE_WARP ? WARP : ranking.lanes, lane = ranking.lane;
    LogitBatch experts; /* the lane's, in this turn */
    Scores scores = {router.routing.score, -FLT_MAX, 1.0f};

    DEVICE static Bits first_bits(int count) { return Bits((uint64_t(1) << count) - 1); }
    DEVICE bool replays() const { return router.routing.replay; }
    DEVICE bool ranks_logits() const { return PLAIN || router.ranks_logits(); }
    DEVICE int id_at(uint32_t i) const { return experts.start(i / LOGIT_RUN) + i % LOGIT_RUN; }

    DEVICE int step_shift() const {
        if (WHOLE_WARP)
            return log2_of(LOGIT_RUN * WARP);
        return log2_of(LOGIT_RUN) + layout.group_shift + (WIDE ? layout.team.block_shift : 0);
    }

    /* How many of the values that the lane holds are experts'. They come first. */
    DEVICE int count_present() const {
        const int left = most(experts.end - experts.first, 0);
        return least(
            (left >> step_shift()) * LOGIT_RUN + least(left & (experts.step - 1), LOGIT_RUN), HELD);
    }

    template <class T>
    DEVICE void load(const T *row, float absent, float (&values)[HELD]) const {
        if (HELD == SIEVE_HELD && !TURNS && layout.full) {
            get_runs<LOGIT_RUN>(row, FullBatch{experts}, absent, values);
        } else if (layout.aligned) {
            get_runs<LOGIT_RUN>(row, experts, absent, values);
        } else {
            const int present = count_present();
#pragma unroll
            for (int i = 0; i < HELD; i += LOGIT_RUN) {
                /* If every load had a condition, each would work out the address again. */
                const T *run = row + least(experts.start(i / LOGIT_RUN), experts.end - 1);
                const float first = to_float(run[0]);
                values[i] = i < present ? first : absent;
#pragma unroll
                for (int j = 1; j < LOGIT_RUN; j++)
                    values[i + j] = to_float(i + j < present ? run[j] : from_float<T>(absent));
            }
        }
    }

    /* Turns logits into score + bias, and returns how many of them may be chosen. */
    DEVICE int make_keys(float (&values)[HELD]) {
        if (scores.kind == MOE_SOFTMAX) {
            Denominator own = Denominator::empty();
            own.add(values);
            scores = ranking.total(own).scores();
        }
        const int present = count_present();
        float bias[HELD];
        if (router.bias) {
            load(router.bias, NAN, bias);
        } else {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                bias[i] = i < present ? 0.0f : NAN;
        }
        scores.to_keys(values, bias);
        return !router.drops_groups() || is_kept(values, present) ? present : 0;
    }

    DEVICE bool is_kept(const float (&keys)[HELD], int present) const {
        float first = NAN, second = NAN; /* which rank last, as they should */
        if (router.routing.group_score == MOE_GROUP_MAX) {
#pragma unroll
            for (float key : keys)
                first = fmaxf(first, key);
        } else {
#pragma unroll
            for (float key : keys) {
                second = fmaxf(second, min_or_nan(first, key));
                first = fmaxf(first, key);
            }
        }
        GroupKey own = {present > 0 ? key_of(first) : NO_KEY,
                        present > 1 ? key_of(second) : NO_KEY};
        if constexpr (WIDE)
            return ranking.is_kept(own, layout.group_shift, router.routing);
        else
            return own.is_kept(ranking.first_lane(), layout.group_shift, router.routing);
    }

    /* The largest maxima of eight parts, in order. NaN counts as -inf. */
    DEVICE static void survey(const float (&values)[HELD], bool kept,
                              float (&offers)[SIEVE_OFFERS]) {
        float maxima[2][SIEVE_OFFERS];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            float &maximum = maxima[i / SIEVE_OFFERS % 2][i % SIEVE_OFFERS];
            maximum = fmaxf(i < 2 * SIEVE_OFFERS ? -INFINITY : maximum, values[i]);
        }
        sort_network(maxima[0]);
        sort_network(maxima[1]);
#pragma unroll
        for (int i = 0; i < SIEVE_OFFERS; i++)
            offers[i] = kept ? fmaxf(maxima[0][i], maxima[1][SIEVE_OFFERS - 1 - i]) : -INFINITY;
        sort_bitonic(offers);
    }

    DEVICE uint32_t last_of_best() const { return ranking.best[top_k - 1].key(); }

    /* The K-th largest of the offers. A block ranks only a few of each lane's, or one for several
     * lanes. A warp sorts them all, or each lane's largest if those are plenty, which leaves the
     * very largest in the team's first lane. */
    DEVICE float find_threshold(float (&offers)[SIEVE_OFFERS]) const {
        if constexpr (WIDE) {
            const int more = layout.offer_shift - layout.team.lane_shift, fold = most(-more, 0);
            offers[0] = warp_largest(offers[0], 1 << fold);
#pragma unroll
            for (int i = 0; i < SIEVE_OFFERS; i++)
                if (const int at = (lane >> fold) + i * lanes;
                    i < 1 << most(more, 0) && lane >> fold << fold == lane)
                    ranking.candidates[at] = Entry::of(ordered_bits(offers[i]), at);
            ranking.rank(1 << layout.offer_shift);
            return value_of(last_of_best());
        } else {
            if (HELD > SIEVE_FEW_HELD && ranks_logits() && 2 * top_k <= lanes) {
                float largest[1] = {offers[0]};
                sort_across(largest, lanes);
                offers[0] = largest[0];
                return shuffle(largest[0], ranking.first_lane() + top_k - 1);
            }
            sort_across(offers, lanes);
            const uint32_t last = top_k - 1;
            const float even = last & 2 ? offers[2] : offers[0],
                        odd = last & 2 ? offers[3] : offers[1];
            return shuffle(last & 1 ? odd : even, ranking.first_lane() + int(last / SIEVE_OFFERS));
        }
    }

    /* A bit for each of the first `present` values that reaches a finite threshold. A NaN may get
     * one too. Subtracting from 0 first lets -0 reach 0. */
    DEVICE static Bits sift(const float (&values)[HELD], int present, float threshold) {
        const float shift = 0.0f - threshold;
        uint32_t below[2] = {};
#pragma unroll
        for (int i = HELD - 1; i >= 0; i--)
            below[i / 32] = below[i / 32] << 1 | __float_as_uint(values[i] + shift) >> 31;
        return ~Bits(uint64_t(below[1]) << 32 | below[0]) & first_bits(present);
    }

    /* The same for exactly the team's best K, one a round, whatever the values are. */
    DEVICE Bits sift_exactly(const float (&values)[HELD], int present) const {
        Bits left = first_bits(present);
#pragma unroll 1
        for (int round = 0; round < top_k; round++) {
            uint32_t key = NO_KEY;
            int place = 0;
#pragma unroll
            for (int i = 0; i < HELD; i++)
                if (const uint32_t own = key_of(values[i]); (left >> i & 1) && own > key) {
                    key = own;
                    place = i;
                }
            const uint64_t mine = Entry::of(key, key == NO_KEY ? 0 : id_at(place)).bits;
            left ^= Bits(ranking.largest(mine) == mine && key != NO_KEY) << place;
        }
        return left ^ first_bits(present);
    }

    /* Adds the experts of the bits to the `count` candidates, unless some token has no room. */
    DEVICE bool enlist(Bits bits, bool valid, int &count) const {
        const int own = __popc(uint32_t(bits)) + __popc(uint32_t(uint64_t(bits) >> 32));
        int end;
        if (!ranking.reserve(own, valid, count, end))
            return false;
        Entry *next = ranking.candidates + end;
#pragma unroll
        for (int first = 0; first < HELD; first += 32)
#pragma unroll 1
            for (auto some = uint32_t(bits >> first); some;) {
                const int i = 31 - __clz(some);
                some ^= 1u << i;
                *--next = Entry::of(NO_KEY, id_at(first + i));
            }
        return true;
    }

    /* Works out the candidates' keys again, from the cache, with COUNT loads in flight. */
    template <int COUNT>
    DEVICE void add_keys(int count) const {
        const int padded = (count + EntryBatch::LENGTH - 1) & -EntryBatch::LENGTH;
#pragma unroll 1
        for (int first = lane; first < padded; first += COUNT * lanes) {
            int ids[COUNT];
            float values[COUNT], bias[COUNT] = {};
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                ids[i] = first + i * lanes < count ? ranking.candidates[first + i * lanes].id() : 0;
            call.logits.with_row(token, [&](const auto *row) {
#pragma unroll
                for (int i = 0; i < COUNT; i++)
                    values[i] = to_float(row[ids[i]]);
            });
            if (!ranks_logits()) {
#pragma unroll
                for (int i = 0; i < COUNT && router.bias; i++)
                    bias[i] = router.bias[ids[i]];
                scores.to_keys(values, bias);
            }
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (const int at = first + i * lanes; at < padded)
                    ranking.candidates[at] =
                        Entry::of(at < count ? key_of(values[i]) : NO_KEY, ids[i]);
        }
    }

    /* Leaves in `best` the best K of these values and of the `count` candidates from before. */
    DEVICE void take(const float (&values)[HELD], int present, float threshold, int count) const {
        const int earlier = count;
        if (!enlist(sift(values, present, threshold), fabsf(threshold) < INFINITY, count))
            enlist(sift_exactly(values, present), true, count);
        if (WIDE && count == earlier)
            return;
        ranking.sync();
        if (WIDE || top_k < lanes)
            add_keys<1>(count);
        else if (top_k == lanes)
            add_keys<2>(count);
        else
            add_keys<3>(count);
        ranking.rank(count);
    }

    /* Fills `scores` and, unless the ids are replayed, `best`; for a wide team, in its first block.
     */
    DEVICE void choose() {
        const bool of_logits = ranks_logits() && scores.kind == MOE_SOFTMAX;
        const bool sums = of_logits && router.needs_denominator();
        float sum = 0.0f;
        for (int done = 0;; done += HELD) {
            float values[HELD], offers[SIEVE_OFFERS];
            call.logits.with_row(token, [&](const auto *row) { load(row, -INFINITY, values); });
            const int present = ranks_logits() ? count_present() : make_keys(values);
            survey(values, ranks_logits() || present > 0, offers);
            const float own_peak = offers[0];
            /* After the first turn, a key must beat the K-th best so far, which has a lower id. */
            const float threshold =
                done == 0 ? find_threshold(offers) : value_of(last_of_best() + 1);
            /* Lanes that take turns each keep their own peak. */
            const float peak =
                fmaxf(scores.peak, TURNS ? own_peak : shuffle(offers[0], lane_id() - lane));
            if (sums) {
                sum *= softmax_term(scores.peak, peak);
#pragma unroll
                for (float value : values)
                    sum += softmax_term(value, peak);
            }
            scores.peak = of_logits ? peak : scores.peak;
            if (!replays())
                take(values, present, threshold, done == 0 ? 0 : top_k);
            if (!TURNS || done + HELD >= layout.held)
                break;
            start_next_turn();
        }
        if constexpr (TURNS)
            join(sums, sum);
        else if (sums)
            scores.share = fast_reciprocal(ranking.sum(sum));
    }

    /* The best so far are its first candidates. */
    DEVICE void start_next_turn() {
#pragma unroll 1
        for (int k = lane; k < top_k; k += lanes)
            ranking.candidates[k] = ranking.best[k];
        experts.first = least(id_at(HELD), experts.end);
    }

    /* Brings together what lanes that take turns, and blocks, have found apart. */
    DEVICE void join(bool sums, float sum) {
        const bool merges = WIDE && layout.team.block_shift > 0 && !replays();
        if constexpr (WIDE)
            if (merges)
                ranking.send_best();
        if (sums)
            scores = ranking.total({scores.peak, sum}).scores();
        else if (merges)
            layout.team.sync();
        if constexpr (WIDE)
            if (merges && layout.team.block() == 0)
                ranking.merge_blocks();
        if (!router.needs_denominator() && !replays())
            scores.peak = value_of(ranking.best[0].key());
    }

    template <class Visit>
    DEVICE void for_each_slot(Visit visit) const {
        for_each_lane_slot<SIEVE_SLOTS>(lane, lanes, top_k, visit);
    }

    /* With their logits for weights. */
    DEVICE void find_slots(Route (&slots)[SIEVE_SLOTS]) const {
        if (replays())
            for_each_slot([&](int i, int k) {
                slots[i].id = checked_id(call.ids.get(token * top_k + least(k, top_k - 1)),
                                         router.experts, router.fault);
            });
        else
            for_each_slot([&](int i, int k) {
                const Entry entry = ranking.best[least(k, top_k - 1)];
                slots[i] = {entry.id(), value_of(entry.key())};
            });
        if (replays() || !ranks_logits())
            call.logits.with_row(token, [&](const auto *row) {
                for_each_slot(
                    [&](int i, int) { slots[i].weight = to_float(row[most(slots[i].id, 0)]); });
            });
    }
};

using SmallSieve = Sieve<SIEVE_FEW_HELD, false>;

#endif

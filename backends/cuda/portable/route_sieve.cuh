/* Routing with several tokens to a warp, at a few instructions a logit.
 *
 * A lane holds some of its token's keys in registers, and takes the maxima of eight parts of them.
 * The K-th largest of the token's maxima is a threshold that at least K keys reach, and seldom many
 * more. Only those candidates are ranked, exactly, each by counting the ones above it. */
#ifndef MOE_PORTABLE_ROUTE_SIEVE_CUH
#define MOE_PORTABLE_ROUTE_SIEVE_CUH

#include "route.cuh"
#include "tiling.cuh"

/* For each lane of a token: the keys that it holds at a time, the maxima that it offers for the
 * threshold, the most slots, and the room for candidates. */
constexpr int SIEVE_MIN_HELD = 8, SIEVE_MAX_HELD = 32;
constexpr int SIEVE_OFFERS = 4, SIEVE_SLOTS = 2, SIEVE_ROOM = 8;

/* How a token's experts are shared out. As in route_token, a lane's all belong to one group. */
struct SieveLayout {
    int lane_shift, group_shift; /* log2 of the lanes of a token, and of a group */
    int run_shift;               /* log2 of the consecutive logits in one access */
    int held;                    /* keys a lane; past SIEVE_MAX_HELD it takes them in turns */
    bool full;                   /* whether every lane has SIEVE_MAX_HELD keys, in runs */

    /* The fewest lanes do the least work. More finish sooner, if there are `threads` for them. */
    template <class Args>
    static SieveLayout of(const Args &args, const Router &router, int64_t threads) {
        const moe_routing &routing = router.routing;
        const bool in_runs = router.group_size % LOGIT_RUN == 0 && runs_aligned(args.logits) &&
                             runs_aligned(args.bias);
        const int run = in_runs ? LOGIT_RUN : 1, groups = shift_for(routing.groups, 1, WARP);
        const auto shift_to_hold = [&](int held) {
            const int lanes = most(ceil_div(router.group_size, held),
                                   ceil_div(routing.top_k, SIEVE_SLOTS * routing.keep_groups));
            return shift_for(lanes, 1, WARP >> groups);
        };
        int shift = shift_to_hold(SIEVE_MIN_HELD);
        if (args.logits.shape[0] << (groups + shift) > threads)
            shift = shift_to_hold(SIEVE_MAX_HELD);
        return {groups + shift, shift, log2_of(run),
                ceil_div(router.group_size, run << shift) * run,
                in_runs && router.experts == (SIEVE_MAX_HELD << (groups + shift))};
    }

    /* Taking turns needs keys that depend on no other expert's logit. */
    bool fits(const Router &router) const {
        const moe_routing &routing = router.routing;
        const bool independent =
            routing.groups == 1 && !(router.bias && routing.score == MOE_SOFTMAX);
        return routing.groups <= WARP &&
               routing.top_k <= SIEVE_SLOTS * routing.keep_groups << group_shift &&
               (held <= SIEVE_MAX_HELD || independent);
    }
};

/* A candidate as a number that is the larger the better it is. A difference keeps its sign. */
struct Entry {
    static constexpr uint32_t ID_BITS = MOE_MAX_EXPERTS - 1;
    uint64_t bits;

    DEVICE static Entry of(uint32_t key, int id) {
        return {uint64_t(key) * MOE_MAX_EXPERTS + (ID_BITS - id)};
    }
    DEVICE int id() const { return int(~uint32_t(bits) & ID_BITS); }
    DEVICE uint32_t key() const { return uint32_t(bits / MOE_MAX_EXPERTS); }
    DEVICE int count_if_below(Entry other) const { return int((bits - other.bits) >> 63); }
};

/* A warp's shared memory. A gap after each token's candidates, or each two if a token has one lane,
 * spreads them over the banks. */
struct SieveMemory {
    static constexpr int GAP = 2;
    __align__(16) Entry candidates[SIEVE_ROOM * WARP + GAP * WARP / 2];
    Entry best[SIEVE_SLOTS * WARP];
};

DEVICE uint32_t first_bits(int count) { return uint32_t((uint64_t(1) << count) - 1); }

DEVICE void put_in_order(float &larger, float &smaller) {
    const float first = larger;
    larger = fmaxf(first, smaller);
    smaller = fminf(first, smaller);
}

/* Four values that rise and then fall, or the reverse, to largest first. */
DEVICE void sort_bitonic(float (&four)[SIEVE_OFFERS]) {
    put_in_order(four[0], four[2]);
    put_in_order(four[1], four[3]);
    put_in_order(four[0], four[1]);
    put_in_order(four[2], four[3]);
}

DEVICE void sort_four(float (&four)[SIEVE_OFFERS]) {
    sort_bitonic(four);
    put_in_order(four[1], four[2]);
}

/* A bitonic sort, largest first, over each aligned run of `lanes` lanes that are sorted already. */
template <int HALF = 1>
DEVICE void sort_across(float (&four)[SIEVE_OFFERS], int lanes) {
    [[maybe_unused]] const auto exchange = [&](int partner, int step, int mirror) {
        float others[SIEVE_OFFERS];
#pragma unroll
        for (int i = 0; i < SIEVE_OFFERS; i++)
            others[i] = shuffle_xor(four[i ^ mirror], partner);
#pragma unroll
        for (int i = 0; i < SIEVE_OFFERS; i++)
            four[i] = lane_id() & step ? fminf(four[i], others[i]) : fmaxf(four[i], others[i]);
    };
    if constexpr (HALF < WARP)
        if (HALF < lanes) {
            exchange(2 * HALF - 1, HALF, SIEVE_OFFERS - 1);
#pragma unroll
            for (int step = HALF / 2; step > 0; step /= 2)
                exchange(step, step, 0);
            sort_bitonic(four);
            sort_across<2 * HALF>(four, lanes);
        }
}

/* Loads that need no condition go out sooner. */
struct FullBatch : LogitBatch {
    DEVICE bool has(int) const { return true; }
};

/* One lane's part in routing a token. Every function is for the whole warp. PLAIN leaves out the
 * code, and the registers, for keys that are not the logits themselves. */
template <int HELD, bool PLAIN>
struct Sieve {
    /* That a processor has the registers for. */
    static constexpr int THREADS = PLAIN || HELD < SIEVE_MAX_HELD ? FILLING_THREADS : 768;

    /* Worth further forms of the loads. */
    static constexpr bool USUAL = PLAIN && HELD == SIEVE_MAX_HELD;

    const RouteCall &call;
    const SieveLayout layout;
    const int token, lanes, lane;
    Entry *const candidates, *const best;
    LogitBatch experts; /* the lane's, in this turn */
    Scores scores;

    DEVICE Sieve(const RouteCall &route, SieveLayout given, SieveMemory &memory, int own_token)
        : call(route), layout(given), token(own_token), lanes(1 << given.lane_shift),
          lane(lane_id() & (lanes - 1)),
          candidates(memory.candidates + first_lane() * SIEVE_ROOM +
                     (lane_id() >> most(given.lane_shift, 1)) * SieveMemory::GAP),
          best(memory.best + first_lane() * SIEVE_SLOTS), scores{route.router.routing.score,
                                                                 -FLT_MAX, 1.0f} {
        const int group = lane >> layout.group_shift, size = call.router.group_size;
        experts = {group * size + ((lane - (group << layout.group_shift)) << layout.run_shift),
                   1 << (layout.group_shift + layout.run_shift),
                   least((group + 1) * size, call.router.experts)};
    }

    DEVICE int first_lane() const { return lane_id() - lane; }
    DEVICE int top_k() const { return call.router.routing.top_k; }
    DEVICE bool replays() const { return call.router.routing.replay; }
    DEVICE bool ranks_logits() const { return PLAIN || call.router.ranks_logits(); }

    DEVICE int id_at(int i) const {
        return experts.start(i >> layout.run_shift) + (i & ((1 << layout.run_shift) - 1));
    }

    /* How many of the values that the lane holds are experts'. They come first. */
    DEVICE int count_present() const {
        const int runs = (experts.end - experts.first + experts.step - 1) >>
                         (layout.group_shift + layout.run_shift);
        return least(most(runs, 0) << layout.run_shift, HELD);
    }

    DEVICE void load(const AnyFloats &from, int row, float absent, float (&values)[HELD]) const {
        if (USUAL && layout.full)
            from.get_runs<LOGIT_RUN>(row, FullBatch{experts}, absent, values);
        else if (layout.run_shift > 0)
            from.get_runs<LOGIT_RUN>(row, experts, absent, values);
        else if (USUAL && experts.step == WARP) /* so that addresses cost nothing */
            from.get_runs<1>(row, LogitBatch{experts.first, WARP, experts.end}, absent, values);
        else
            from.get_runs<1>(row, experts, absent, values);
    }

    /* Turns logits into score + bias, and returns how many of them may be chosen. */
    DEVICE int make_keys(float (&values)[HELD]) {
        const Router &router = call.router;
        scores = scores_of(scores.kind, lanes, [&](auto visit) { visit(values); });
        const int present = count_present();
        float bias[HELD];
        if (router.bias) {
            load({const_cast<float *>(router.bias), 0, MOE_F32}, 0, NAN, bias);
        } else {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                bias[i] = i < present ? 0.0f : NAN;
        }
        scores.to_keys(values, bias);
        if (router.routing.keep_groups == router.routing.groups)
            return present;
        float first = NAN, second = NAN; /* which rank last, as they should */
#pragma unroll
        for (float value : values) {
            second = fmaxf(second, min_or_nan(first, value));
            first = fmaxf(first, value);
        }
        GroupKey group = {present > 0 ? key_of(first) : NO_KEY,
                          present > 1 ? key_of(second) : NO_KEY};
        return group.is_kept(first_lane(), layout.group_shift, router.routing) ? present : 0;
    }

    /* The largest of the token's values, and one that K of them reach. NaN counts as -inf. After
     * the first turn, the K-th best so far is the better threshold. */
    DEVICE void survey(const float (&values)[HELD], bool kept, bool first_turn, float &peak,
                       float &threshold) const {
        float maxima[2][SIEVE_OFFERS];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            float &maximum = maxima[i / SIEVE_OFFERS % 2][i % SIEVE_OFFERS];
            maximum = fmaxf(i < 2 * SIEVE_OFFERS ? -INFINITY : maximum, values[i]);
        }
        float(&offers)[SIEVE_OFFERS] = maxima[0];
        sort_four(offers);
        sort_four(maxima[1]);
#pragma unroll
        for (int i = 0; i < SIEVE_OFFERS; i++)
            offers[i] = kept ? fmaxf(offers[i], maxima[1][SIEVE_OFFERS - 1 - i]) : -INFINITY;
        sort_bitonic(offers);
        const uint32_t last = top_k() - 1;
        if (!first_turn) {
            peak = warp_largest(offers[0], lanes);
            threshold = replays() ? 0.0f : value_of(best[last].key());
            return;
        }
        sort_across(offers, lanes);
        const float even = last & 2 ? offers[2] : offers[0], odd = last & 2 ? offers[3] : offers[1];
        peak = shuffle(offers[0], first_lane());
        threshold = shuffle(last & 1 ? odd : even, first_lane() + int(last / SIEVE_OFFERS));
    }

    /* A bit for each of the first `present` values that reaches a finite threshold. A NaN may get
     * one too. Subtracting from 0 first lets -0 reach 0. */
    DEVICE static uint32_t sift(const float (&values)[HELD], int present, float threshold) {
        const float shift = 0.0f - threshold;
        uint32_t below = 0;
#pragma unroll
        for (int i = HELD - 1; i >= 0; i--)
            below = below << 1 | __float_as_uint(values[i] + shift) >> 31;
        return ~below & first_bits(present);
    }

    /* The same for exactly the token's best K, one a round, whatever the values are. */
    DEVICE uint32_t sift_exactly(const float (&values)[HELD], int present) const {
        uint32_t left = first_bits(present);
#pragma unroll 1
        for (int round = 0; round < top_k(); round++) {
            uint32_t key = NO_KEY;
            int place = 0;
#pragma unroll
            for (int i = 0; i < HELD; i++)
                if (const uint32_t own = key_of(values[i]); (left >> i & 1) && own > key) {
                    key = own;
                    place = i;
                }
            const uint64_t mine = Entry::of(key, key == NO_KEY ? 0 : id_at(place)).bits;
            uint64_t winner = mine;
#pragma unroll 1
            for (int step = 1; step < lanes; step *= 2)
                winner = most(winner, shuffle_xor(winner, step));
            left ^= uint32_t(winner == mine && key != NO_KEY) << place;
        }
        return left ^ first_bits(present);
    }

    /* Adds the experts of the bits to the `count` candidates, unless some token has no room. */
    DEVICE bool enlist(uint32_t bits, bool valid, int &count) const {
        const int own = __popc(bits), end = count + warp_scan(own, lanes);
        if (warp_ballot(!valid || end > SIEVE_ROOM * lanes))
            return false;
        Entry *next = candidates + end;
#pragma unroll 1
        while (bits) {
            const int i = 31 - __clz(bits);
            bits ^= 1u << i;
            *--next = Entry::of(NO_KEY, id_at(i));
        }
        count = shuffle(end, first_lane() + lanes - 1);
        return true;
    }

    /* Works out the candidates' keys again, from the cache, with COUNT loads in flight. Those from
     * `count` up to `padded` get none. */
    template <int COUNT>
    DEVICE void add_keys(int count, int padded) const {
#pragma unroll 1
        for (int first = lane; first < padded; first += COUNT * lanes) {
            int ids[COUNT];
            float values[COUNT], bias[COUNT] = {};
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                ids[i] = first + i * lanes < count ? candidates[first + i * lanes].id() : 0;
            call.logits.with_row(token, [&](const auto *row) {
#pragma unroll
                for (int i = 0; i < COUNT; i++)
                    values[i] = to_float(row[ids[i]]);
            });
            if (!ranks_logits()) {
#pragma unroll
                for (int i = 0; i < COUNT && call.router.bias; i++)
                    bias[i] = call.router.bias[ids[i]];
                scores.to_keys(values, bias);
            }
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (const int at = first + i * lanes; at < padded)
                    candidates[at] = Entry::of(at < count ? key_of(values[i]) : NO_KEY, ids[i]);
        }
    }

    /* Puts the best K candidates into `best`, in order. */
    DEVICE void rank(int count) const {
        constexpr int BATCH = 4;
        struct __align__(16) Batch {
            Entry entries[BATCH];
        };
        const int padded = (count + BATCH - 1) & -BATCH;
        sync_warp();
        if (top_k() < lanes)
            add_keys<1>(count, padded);
        else if (top_k() == lanes)
            add_keys<2>(count, padded);
        else
            add_keys<3>(count, padded);
        sync_warp();
#pragma unroll 1
        for (int at = lane; at < count; at += lanes) {
            const Entry mine = candidates[at], *next = candidates;
            int place = 0;
#pragma unroll 1
            do {
                const Batch batch = *reinterpret_cast<const Batch *>(next);
#pragma unroll
                for (Entry other : batch.entries)
                    place += mine.count_if_below(other);
            } while ((next += BATCH) < candidates + count);
            if (place < top_k())
                best[place] = mine;
        }
        sync_warp();
    }

    /* Fills `scores` and, unless the ids are replayed, `best`. */
    DEVICE void choose() {
        const bool sums = ranks_logits() && scores.kind == MOE_SOFTMAX;
        float sum = 0.0f;
        int count = 0;
        for (int left = layout.held;; left -= HELD) {
            float values[HELD], peak, threshold;
            load(call.logits, token, -INFINITY, values);
            const int present = ranks_logits() ? count_present() : make_keys(values);
            survey(values, ranks_logits() || present > 0,
                   HELD < SIEVE_MAX_HELD || left == layout.held, peak, threshold);
            peak = fmaxf(peak, scores.peak);
            if (sums && call.router.needs_all_scores()) {
                sum *= softmax_term(scores.peak, peak);
#pragma unroll
                for (float value : values)
                    sum += softmax_term(value, peak);
            }
            scores.peak = sums ? peak : scores.peak;
            if (!replays()) {
                if (!enlist(sift(values, present, threshold), fabsf(threshold) < INFINITY, count))
                    enlist(sift_exactly(values, present), true, count);
                rank(count);
            }
            if (HELD < SIEVE_MAX_HELD || left <= HELD)
                break;
            count = replays() ? 0 : top_k();
#pragma unroll 1
            for (int k = lane; k < count; k += lanes)
                candidates[k] = best[k];
            experts.first = id_at(HELD);
        }
        if (sums && call.router.needs_all_scores())
            scores.share = __fdividef(1.0f, warp_sum(sum, lanes));
    }

    /* Slot k, with its score for a weight. */
    DEVICE Route scored(int k) const {
        const Router &router = call.router;
        const int id =
            replays() ? checked_id(call.ids.get(token * top_k() + k), router.experts, router.fault)
                      : best[k].id();
        const float score =
            scores(ranks_logits() && !replays() ? value_of(best[k].key())
                                                : call.logits.get(token, most(id, 0)));
        return {id, id < 0 ? 0.0f : score};
    }

    /* Lanes that have no token repeat another's, and write nothing. */
    DEVICE void route(bool exists) {
        choose();
        Route slots[SIEVE_SLOTS];
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < SIEVE_SLOTS; i++) {
            if (i * lanes >= top_k())
                break;
            const int k = lane + i * lanes;
            slots[i] = scored(least(k, top_k() - 1));
            sum += k < top_k() ? slots[i].weight : 0.0f;
        }
        if (call.router.routing.renormalize)
            sum = warp_sum(sum, lanes);
#pragma unroll
        for (int i = 0; i < SIEVE_SLOTS; i++)
            if (const int k = lane + i * lanes; exists && k < top_k()) {
                if (!replays())
                    call.ids.set(token * top_k() + k, slots[i].id);
                call.weights[token * top_k() + k] =
                    slots[i].id < 0 ? 0.0f : call.router.weight(slots[i].weight, sum);
            }
    }
};

using SmallSieve = Sieve<SIEVE_MIN_HELD, false>;
using HalfSieve = Sieve<SIEVE_MAX_HELD / 2, true>;
using PlainSieve = Sieve<SIEVE_MAX_HELD, true>;
using GeneralSieve = Sieve<SIEVE_MAX_HELD, false>;

#endif

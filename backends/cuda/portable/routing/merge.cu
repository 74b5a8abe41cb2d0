/* Routing by sorting networks, where the sieve would spend more on a token's fixed costs or on its
 * candidates: few experts, small groups, or many slots.
 *
 * A block loads a tile of logits, and a few lanes take each row. A candidate is one word: the
 * leading bits of its key, and then its id. The lanes merge the words into their leaders a chunk at
 * a time. A word holds all of a 16-bit logit; other keys that it does not tell apart are put in
 * order afterwards. */
#include "../kernels.h"
#include "merge.cuh"

namespace {

constexpr uint32_t MINUS_INFINITY_KEY = 0x007fffff, INFINITY_KEY = 0xff800000;

/* One thread's part. Every function is for the whole warp. Teams past the last token go through the
 * same steps, on cells that were never loaded, and write nothing. LONE tells that a team is one
 * lane, which saves a sixth of the time on the shortest rows. */
template <int N, bool LONE>
struct Merge {
    const RouteCall &call;
    const MergeLayout &layout;
    const LogitTile tile;
    const Router &router = call.router;
    const int lane_shift = LONE ? 0 : layout.lane_shift;
    const int top_k = router.routing.top_k, keepers = N == MOST_KEPT ? layout.keepers : 1;
    const int lanes = 1 << lane_shift, lane = int(threadIdx.x) & (lanes - 1);
    const uint32_t row = threadIdx.x >> lane_shift;
    const int team = lane_id() >> lane_shift; /* in the warp */
    const int experts = row < tile.rows ? router.experts : 0;
    /* The lane has the places from lane * N on, and this many of them are slots. */
    const int slots = row < tile.rows ? top_k - lane * N : 0;
    /* Logits; or keys as key_of() gives them, unless those are the logits. */
    float *const cells = tile.cells() + tile.start_of(row);

    DEVICE uint32_t *warp_memory() const {
        return reinterpret_cast<uint32_t *>(tile.cells()) + layout.tile.cells() +
               warp_id() * layout.warp_words;
    }

    DEVICE int id_of(uint32_t word) const { return int(~word & layout.id_mask); }
    DEVICE bool alike(uint32_t word, uint32_t other) const {
        return (word ^ other) <= layout.id_mask;
    }
    DEVICE uint32_t key_in(float cell) const {
        return router.ranks_logits() ? key_of(cell) : __float_as_uint(cell);
    }

    /* Calls visit(i) for every place that is a slot in some lane. */
    template <class Visit>
    DEVICE void for_each_place(Visit visit) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i > (N > FEWEST_KEPT ? N / 2 : 0) && i >= top_k)
                break;
            visit(i);
        }
    }

    DEVICE void make_keys(Scores scores) const {
        sync_warp();
        LogitBatch{lane, lanes, experts}.onwards([&](LogitBatch batch) {
            float logits[LogitBatch::RUNS];
            uint32_t keys[LogitBatch::RUNS];
            get_runs<1>(cells, batch, 0.0f, logits);
            Keys<TokenLogits>{router, {}, scores}.make_keys(batch, logits, keys);
#pragma unroll
            for (int i = 0; i < LogitBatch::RUNS; i++)
                if (batch.has(i))
                    cells[batch.start(i)] = __uint_as_float(keys[i]);
        });
        sync_warp();
    }

    /* A lane takes whole groups. */
    DEVICE void drop_groups() const {
        const int groups = experts > 0 ? router.routing.groups : 0, size = router.group_size;
        uint32_t *worths = warp_memory() + team * (groups | 1);
        /* Lanes whose groups start in the same bank take their cells in different orders. */
        const int twist = lane_id() & ((size & -size) - 1);
#pragma unroll 1
        for (int group = lane; group < groups; group += lanes) {
            GroupKey key;
#pragma unroll 4
            for (int i = 0; i < size; i++)
                key.add(__float_as_uint(cells[group * size + (i ^ twist)]));
            worths[group] = key.worth(router.routing);
        }
        sync_warp();
        Candidate last_kept = {UNKNOWN_KEY, -1};
#pragma unroll 1
        for (int kept = 0; kept < router.routing.keep_groups; kept++) {
            Candidate best = {NO_KEY, 0};
#pragma unroll 4
            for (int group = lane; group < groups; group += lanes)
                if (const Candidate next = {worths[group], group};
                    next.key > best.key && last_kept.ranks_above(next))
                    best = next;
#pragma unroll 1
            for (int step = 1; step < lanes; step *= 2)
                if (const Candidate other = {shuffle_xor(best.key, step),
                                             shuffle_xor(best.id, step)};
                    other.ranks_above(best))
                    best = other;
            last_kept = best;
        }
#pragma unroll 1
        for (int group = lane; group < groups; group += lanes)
            if (last_kept.ranks_above({worths[group], group}))
#pragma unroll 4
                for (int i = 0; i < size; i++)
                    cells[group * size + (i ^ twist)] = __uint_as_float(NO_KEY);
        sync_warp();
    }

    /* Those of absent experts are no more than -inf's. Those of NaN may be anything not finite.
     * Lanes take runs in turn, unless the chunk is short enough to leave keepers idle. */
    template <int RUN>
    DEVICE void make_words(int first, bool is_short, uint32_t (&words)[N]) const {
        const LogitBatch batch = {first + lane * (is_short ? N : RUN), is_short ? RUN : lanes * RUN,
                                  experts};
        float values[N];
        get_runs<RUN>(cells, batch, router.ranks_logits() ? -INFINITY : __uint_as_float(NO_KEY),
                      values);
        if (router.ranks_logits()) {
#pragma unroll
            for (float &value : values)
                value = __uint_as_float(ordered_bits(value));
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            words[i] = (__float_as_uint(values[i]) & ~layout.id_mask) |
                       (uint32_t(~batch.start(i / RUN) - i % RUN) & layout.id_mask);
    }

    /* Sorts by insertion each stretch of like words that starts at one of the lane's places that
     * are `near` the next. Returns the start of one that runs to the end, where it may lack some,
     * or K. */
    DEVICE int settle_near_ties(uint32_t *list, int count, uint32_t near) const {
        const auto key = [&](uint32_t word) { return key_in(cells[id_of(word)]); };
        int open = top_k;
#pragma unroll 1
        for (; warp_ballot(near); near &= near - 1) {
            const int start = lane * N + __ffs(near) - 1;
            int end = start + 1;
            while (near && end < count && alike(list[start], list[end]))
                end++;
            const bool heads =
                end > start + 1 && (start == 0 || !alike(list[start - 1], list[start]));
            open = heads && end == count ? start : open;
            sync_warp();
#pragma unroll 1
            for (int next = start + 1; heads && end < count && next < end; next++) {
                const uint32_t word = list[next];
                int place = next;
                for (; place > start && key(word) > key(list[place - 1]); place--)
                    list[place] = list[place - 1];
                list[place] = word;
            }
            sync_warp();
        }
        return open;
    }

    /* For the whole warp: fills the places of another team's list from `start` on, which have words
     * that are all alike, or else all places. */
    DEVICE void choose_anew(uint32_t *list, const float *its_cells, int start) const {
        const uint32_t ceiling = start > 0 ? list[start] | layout.id_mask : UNKNOWN_KEY;
        const auto scan = [&](auto visit) {
#pragma unroll 2
            for (int id = lane_id(); id < router.experts; id += WARP)
                if (const uint32_t key = key_in(its_cells[id]); key <= ceiling)
                    visit(Candidate{key, id});
        };
        sync_warp();
        select_best(top_k - start, scan, [&](int place, int id) {
            if (lane_id() == 0)
                list[start + place] = ~id;
        });
    }

    /* Puts right the leaders of teams where some are `near` each other, or where a key that is not
     * finite has left them `lost`. */
    DEVICE void make_sure(Leaders<N> &leaders, uint32_t near, bool lost) const {
        const int length = N * keepers + 1;
        uint32_t *list = warp_memory() + team * length;
#pragma unroll
        for (int i = 0; i < N && lane < keepers; i++)
            list[lane * N + i] = leaders.words[i];
        if (lane == 0)
            list[length - 1] = leaders.dropped;
        lost = warp_ballot(lost) >> (lane_id() - lane) << (WARP - lanes);
        sync_warp();
        const int open = settle_near_ties(list, length, lost ? 0 : near);
        const int start = lost && lane == 0 ? 0 : open;
#pragma unroll 1
        for (uint32_t left = warp_ballot(start < top_k); left; left &= left - 1) {
            const int source = __ffs(left) - 1, apart = (source >> lane_shift) - team;
            choose_anew(list + apart * length, cells + apart * layout.tile.pitch,
                        shuffle(start, source));
        }
        sync_warp();
#pragma unroll
        for (int i = 0; i < N; i++)
            leaders.words[i] = list[(lane & (keepers - 1)) * N + i];
        sync_warp();
    }

    DEVICE void choose(int (&ids)[N]) const {
        Leaders<N> leaders(keepers, !layout.exact);
        leaders.take(layout.chunks, lanes, [&](int chunk, uint32_t(&words)[N]) {
            const int first = chunk * N * lanes, busy = ceil_div(router.experts - first, N);
            const bool is_short = N == MOST_KEPT && 2 * busy <= keepers;
            layout.in_runs ? make_words<LOGIT_RUN>(first, is_short, words)
                           : make_words<1>(first, is_short, words);
            return is_short ? busy : lanes;
        });
        const uint32_t(&words)[N] = leaders.words;
        uint32_t near = 0;
        bool lost = slots > 0 && words[0] >= INFINITY_KEY;
        if (!layout.exact) {
#pragma unroll 1
            for (int step = 1; step < lanes; step *= 2)
                leaders.dropped = most(leaders.dropped, shuffle_xor(leaders.dropped, step));
            const uint32_t next = keepers > 1 ? shuffle(words[0], lane_id() + 1) : 0;
            const uint32_t after = lane + 1 < keepers ? next : leaders.dropped;
            for_each_place([&](int i) {
                if (alike(words[i], i + 1 < N ? words[(i + 1) % N] : after))
                    near |= 1u << i;
            });
            near &= (1u << least(most(slots, 0), N)) - 1;
        }
        for_each_place([&](int i) { lost |= i < slots && words[i] <= MINUS_INFINITY_KEY; });
        if (warp_ballot(near || lost))
            make_sure(leaders, near, lost);
        for_each_place([&](int i) { ids[i] = i < slots ? id_of(words[i]) : -1; });
    }

    DEVICE void weigh(Scores scores, const int (&ids)[N], float (&weights)[N]) const {
        if (router.ranks_logits())
            for_each_place([&](int i) { weights[i] = cells[most(ids[i], 0)]; });
        else
            call.logits.with_row(tile.token + least(row, tile.rows - 1), [&](const auto *logits) {
                for_each_place([&](int i) { weights[i] = to_float(logits[most(ids[i], 0)]); });
            });
        if (!router.needs_denominator())
            scores.peak = keepers > 1 ? shuffle(weights[0], lane_id() - lane) : weights[0];
        float sum = 0.0f;
        scores.with_known_kind([&](Scores known) {
            for_each_place([&](int i) {
                const float score = known(weights[i]);
                sum += weights[i] = ids[i] < 0 ? 0.0f : score;
            });
        });
#pragma unroll 1
        for (int step = 1; step < keepers; step *= 2)
            sum += shuffle_xor(sum, step);
        const float factor = router.weight(1.0f, sum);
        for_each_place([&](int i) { weights[i] = ids[i] < 0 ? 0.0f : weights[i] * factor; });
    }

    /* The slots of a warp's tokens are consecutive, and its lanes write them in turn. Gaps spread
     * them over the banks. */
    DEVICE void write(const int (&ids)[N], const float (&weights)[N]) const {
        const auto route = [&](uint32_t slot) -> uint2 & {
            return reinterpret_cast<uint2 *>(warp_memory())[slot + slot / 16];
        };
        for_each_place([&](int i) {
            if (i < slots)
                route(team * top_k + lane * N + i) =
                    make_uint2(ids[i], __float_as_uint(weights[i]));
        });
        sync_warp();
        const uint32_t first = (tile.token + row - team) * top_k;
        const int count = least(int(tile.rows - (row - team)), WARP >> lane_shift) * top_k;
#pragma unroll 1
        for (int slot = lane_id(); slot < count; slot += WARP) {
            const uint2 own = route(slot);
            if (!router.routing.replay)
                call.ids.set(first + slot, int(own.x));
            call.weights[first + slot] = __uint_as_float(own.y);
        }
    }

    DEVICE void route() const {
        Scores scores = {router.routing.score, 0.0f, 1.0f};
        if (router.needs_denominator())
            scores = tile.denominator(row, lane, lanes).across(lanes).scores();
        if (!router.ranks_logits())
            make_keys(scores);
        if (router.drops_groups())
            drop_groups();
        int ids[N];
        float weights[N];
        if (router.routing.replay)
            for_each_place([&](int i) {
                ids[i] = i < slots
                             ? checked_id(call.ids.get((tile.token + row) * top_k + lane * N + i),
                                          router.experts, router.fault)
                             : -1;
            });
        else
            choose(ids);
        weigh(scores, ids, weights);
        write(ids, weights);
    }
};

template <int N, bool LONE>
__global__ void __launch_bounds__(MergeLayout::THREADS)
    route_by_merging(RouteCall call, int32_t *slot_numbers, MergeLayout layout) {
    const LogitTile tile(layout.tile, call.logits, int(blockIdx.x) * layout.tile.rows, 0,
                         call.tokens, call.router.experts);
    await_earlier_kernels();
    tile.load(call.logits);
    __syncthreads();
    Merge<N, LONE>{call, layout, tile}.route();
    call.number_slots(slot_numbers);
}

auto kernel_for(const MergeLayout &layout) {
    if (layout.kept == FEWEST_KEPT)
        return layout.lane_shift == 0 ? route_by_merging<FEWEST_KEPT, true>
                                      : route_by_merging<FEWEST_KEPT, false>;
    return layout.kept < MOST_KEPT ? route_by_merging<MOST_KEPT / 2, false>
                                   : route_by_merging<MOST_KEPT, false>;
}

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(device));
    return MergeLayout::of(args, call.router, device_of(device)).fits(call, device_of(device))
               ? 0
               : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const MergeLayout layout = MergeLayout::of(args, call.router, device_of(launch));
    return enqueue(launch, kernel_for(layout),
                   unsigned(ceil_div(int64_t(call.tokens), layout.tile.rows)), layout.threads(),
                   layout.bytes(), call, data_of<int32_t>(args.slot_numbers), layout);
}

} // namespace

moe_kernel portable_route_merge = {"portable.merge", sizeof(moe_route_args), accepts, run};

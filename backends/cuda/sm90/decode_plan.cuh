/* The decode kernel's route and plan. Every block ends with the same groups, in order of expert.
 * Rows come in any order: a and y are kept by slot, and no result depends on the row that computed
 * it. */
#ifndef MOE_SM90_DECODE_PLAN_CUH
#define MOE_SM90_DECODE_PLAN_CUH

#include "decode_call.cuh"

/* This lies where the ring will be. */
struct PlanMemory {
    uint32_t named[MOST_LOCAL_EXPERTS / WARP]; /* a bit for each expert that has a slot */
    int counts[MOST_LOCAL_EXPERTS];            /* and later, first rows */
    int16_t places[MOST_SLOTS];                /* among the slots of the same expert */
    float logits[SHARE_TOKENS * MOST_EXPERTS]; /* of a share */
};

class DecodePlanner {
  public:
    DEVICE DecodePlanner(const Decode &call, DecodeShared &shared, PlanMemory &memory)
        : call(call), shared(shared), memory(memory) {}

    /* For the whole block. It touches no global memory. */
    DEVICE void prepare() const {
#pragma unroll 1
        for (int expert = int(threadIdx.x); expert < call.local_experts; expert += DECODE_THREADS)
            memory.counts[expert] = 0;
        if (threadIdx.x < WARP)
            memory.named[threadIdx.x] = 0;
        if (threadIdx.x == 0)
            shared.row_count = 0;
    }

    DEVICE void run() const {
        constexpr int CLERK = PLANNERS - 1; /* in the warp that routes the fewest tokens */
        const uint32_t ticket =
            threadIdx.x == CLERK ? take_ticket(&call.counters->tickets_taken) : 0;
        if (call.logit_parts)
            route();
        if (!call.routes_alone())
            read_routes();
        if (threadIdx.x == CLERK)
            shared.first_ticket = ticket;
        sync();
        shared.routed.arrive();
        find_groups();
        sync();
#pragma unroll 1
        for (int slot = int(threadIdx.x); slot < call.slots(); slot += PLANNERS) {
            const int expert = shared.expert_of_slot[slot];
            if (expert >= 0)
                shared.slot_of_row[memory.counts[expert] + memory.places[slot]] = int16_t(slot);
        }
    }

  private:
    const Decode &call;
    DecodeShared &shared;
    PlanMemory &memory;

    DEVICE static void sync() { sync_threads<PLANNERS>(PLANNERS_BARRIER); }

    /* Of blocks that all work out the same thing, this one tells the caller. */
    DEVICE static bool reports() { return blockIdx.x == gridDim.x - 1; }

    DEVICE void set_slot(int slot, int id, float weight) const {
        if (id >= 0 && call.expert_map.data)
            id = checked_index(call.expert_map.get(id), call.local_experts, call.fault);
        shared.expert_of_slot[slot] = int16_t(id);
        shared.weight_of_slot[slot] = weight;
        if (id >= 0) {
            atomicOr(&memory.named[id / WARP], 1u << id % WARP);
            memory.places[slot] = int16_t(atomicAdd(&memory.counts[id], 1));
        }
    }

    template <int AT_ONCE>
    DEVICE void add_logits(int first_token, int size) const {
        const float *from = call.logit_parts + first_token * call.experts;
        const int run_size = call.tokens * call.experts;
#pragma unroll 1
        for (int first = int(threadIdx.x); first < size; first += AT_ONCE * PLANNERS) {
            float sums[AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < AT_ONCE * MOST_LOGIT_RUNS; i++) {
                const int run = i / AT_ONCE, at = first + i % AT_ONCE * PLANNERS;
                sums[i % AT_ONCE] +=
                    run < call.logit_runs && at < size ? from[run * run_size + at] : 0;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * PLANNERS < size)
                    memory.logits[first + i * PLANNERS] = sums[i];
        }
    }

    DEVICE void route_share(int share, bool alone) const {
        const int first_token = share * SHARE_TOKENS, token = first_token + warp_id();
        const int tokens = least(call.tokens - first_token, SHARE_TOKENS);
        if (tokens * call.experts <= PLANNERS)
            add_logits<1>(first_token, tokens * call.experts);
        else
            add_logits<4>(first_token, tokens * call.experts);
        shared.logits_added.arrive(alone);
        sync();
        if (warp_id() >= tokens)
            return;
        const bool writes = !alone || reports();
        const float *logits = memory.logits + warp_id() * call.experts;
        const Route route = route_token(
            call.router, [&](int expert) { return logits[expert]; },
            writes || call.router.routing.replay ? call.ids : AnyInts{},
            writes ? call.weights : nullptr, token * call.top_k);
        if (alone && lane_id() < call.top_k)
            set_slot(token * call.top_k + lane_id(), route.id, route.weight);
        if (writes && call.logits.data)
#pragma unroll 1
            for (int expert = lane_id(); expert < call.experts; expert += WARP)
                call.logits[token][expert] = logits[expert];
    }

    DEVICE uint32_t take_share() const {
        if (threadIdx.x == 0)
            shared.share = take_ticket(&call.counters->shares_taken);
        sync();
        return shared.share;
    }

    /* Several shares go by ticket, and their routes meet in global memory. */
    DEVICE void route() const {
        const bool alone = call.routes_alone();
        const uint32_t shares = ceil_div(call.tokens, SHARE_TOKENS);
        for (uint32_t share; (share = alone ? 0 : take_share()) < shares;) {
            route_share(int(share), alone);
            if (alone)
                return;
            sync();
            if (threadIdx.x == WARP)
                release_count(&call.counters->shares_routed);
        }
        if (threadIdx.x == 0)
            await_count(&call.counters->shares_routed, shares);
        sync();
    }

    DEVICE void read_routes() const {
        constexpr int AT_ONCE = 4;
#pragma unroll 1
        for (int first = int(threadIdx.x); first < call.slots(); first += AT_ONCE * PLANNERS) {
            const auto slot = [&](int i) { return least(first + i * PLANNERS, call.slots() - 1); };
            float weights[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                weights[i] = call.weights ? call.weights[slot(i)] : 1.0f;
            int64_t ids[AT_ONCE];
            call.ids.get_all(ids, slot);
#pragma unroll
            for (int i = 0; i < AT_ONCE && first + i * PLANNERS < call.slots(); i++)
                set_slot(slot(i), checked_id(ids[i], call.experts, call.fault), weights[i]);
        }
    }

    DEVICE void find_groups() const {
        const uint32_t named = memory.named[lane_id()];
#pragma unroll 1
        for (int word = warp_id(); word * WARP < call.local_experts; word += PLANNERS / WARP) {
            const int expert = word * WARP + lane_id();
            const int rows = expert < call.local_experts ? memory.counts[expert] : 0;
            const int group = __reduce_add_sync(~0u, lane_id() < word ? __popc(named) : 0) +
                              __popc(memory.named[word] & earlier_lanes());
            if (rows) {
                const int first_row = memory.counts[expert] = atomicAdd(&shared.row_count, rows);
                shared.groups[group] = {int16_t(expert), int16_t(first_row), int16_t(rows)};
            }
            if (expert == call.local_experts - 1)
                shared.group_count = group + (rows > 0);
            if (call.counts && reports() && expert < call.local_experts)
                call.counts[expert] = rows;
        }
    }
};

#endif

/* Sorting a tile of slots by expert in shared memory, which is most of plan.
 *
 * Each warp takes consecutive slots, 32 a step. A slot's place in the tile is its expert's first,
 * plus that expert's slots in earlier warps, in earlier steps and in earlier lanes. */
#ifndef MOE_PORTABLE_PLAN_TILE_CUH
#define MOE_PORTABLE_PLAN_TILE_CUH

#include "elements.cuh"
#include "warp.cuh"

constexpr int PLAN_THREADS = 512, PLAN_MAX_STEPS = 8, PLAN_TILE = PLAN_THREADS * PLAN_MAX_STEPS;

/* A block sees a window of the experts, with a thread for each. */
constexpr int PLAN_WINDOW = PLAN_THREADS;

struct Window {
    int first, size;

    DEVICE bool holds(int expert) const { return uint32_t(expert - first) < uint32_t(size); }
};

/* What decides a slot's local expert. Where unrouted slots are kept, `local_experts` goes on past
 * the L `owners` with one that stands for each id. */
struct SlotSource {
    AnyInts ids, tokens, expert_map;
    int token_count, experts, local_experts, owners;
    uint32_t *fault;

    DEVICE bool keeps_unrouted() const { return local_experts > owners; }
};

/* A lane's slots in a tile, and their local experts: -1 for no route, and past the tile's end. */
template <int STEPS>
struct LaneSlots {
    uint32_t first, end;
    int experts[STEPS];

    DEVICE uint32_t slot(int step) const { return first + step * WARP + lane_id(); }

    DEVICE LaneSlots(const SlotSource &source, uint32_t tile, uint32_t tile_end)
        : first(tile + warp_id() * STEPS * WARP), end(tile_end) {
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            experts[i] = -1;
        if (first >= end)
            return;
        int64_t values[STEPS];
        source.ids.get_all(values, [&](int i) { return least(slot(i), end - 1); });
        if (source.keeps_unrouted()) {
            keep_all(source, values);
            return;
        }
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            experts[i] = checked_id(slot(i) < end ? values[i] : -1, source.experts, source.fault);
        if (source.tokens.data)
            check_tokens(source);
        if (!source.expert_map.data || source.experts == 0)
            return;
        source.expert_map.get_all(values, [&](int i) { return most(experts[i], 0); });
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            experts[i] =
                checked_index(experts[i] < 0 ? -1 : values[i], source.owners, source.fault);
    }

    DEVICE void keep_all(const SlotSource &source, const int64_t (&ids)[STEPS]) {
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const int id = uint64_t(ids[i]) < uint64_t(source.experts) ? int(ids[i]) : -1;
            const int owner =
                id < 0 || !source.expert_map.data
                    ? id
                    : checked_index(source.expert_map.get(id), source.owners, source.fault);
            if (slot(i) < end)
                experts[i] = owner < 0 ? source.owners + most(id, 0) : owner;
        }
    }

    DEVICE void check_tokens(const SlotSource &source) {
        int64_t tokens[STEPS], previous[STEPS];
        source.tokens.get_all(tokens, [&](int i) { return least(slot(i), end - 1); });
        source.tokens.get_all(previous,
                              [&](int i) { return most(least(slot(i), end - 1), 1) - 1; });
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const bool in_range = uint64_t(tokens[i]) < uint64_t(source.token_count);
            if (!in_range || tokens[i] < previous[i])
                raise_fault(source.fault);
            experts[i] = in_range ? experts[i] : -1;
        }
    }
};

/* Counted from the tile's first slot, and from the window's first expert. */
struct __align__(4) SortedSlot {
    uint16_t slot, expert;
};

/* A tile's shared memory. */
struct TileMemory {
    SortedSlot *sorted;
    int *shifts;        /* by expert: from a place in the tile to a row */
    int *starts;        /* by expert: its first place */
    uint32_t *counters; /* by warp, then expert */

    static size_t bytes(int slots, int warps, int window) {
        return slots * sizeof(SortedSlot) + size_t(2 + warps) * window * sizeof(int);
    }

    DEVICE TileMemory(int slots, int window)
        : sorted(reinterpret_cast<SortedSlot *>(dynamic_shared())),
          shifts(reinterpret_cast<int *>(sorted + slots)), starts(shifts + window),
          counters(reinterpret_cast<uint32_t *>(starts + window)) {}
};

/* Counts one step into `counter`, in the lanes that have a slot, and returns how many slots
 * it has counted before this lane's. For a moment it serves to tell which lanes share it. */
DEVICE int count_step(uint32_t *counter, bool counts) {
    const uint32_t before = counts ? *counter : 0;
    sync_warp();
    if (counts)
        atomicAdd(counter, 1u << lane_id());
    sync_warp();
    const uint32_t sharing = counts ? *counter - before : 0, earlier = sharing & earlier_lanes();
    sync_warp();
    if (counts && !earlier)
        *counter = before + __popc(sharing);
    sync_warp();
    return int(before + __popc(earlier));
}

template <int STEPS>
struct SortedTile : LaneSlots<STEPS> {
    uint32_t origin;   /* the tile's first slot */
    int places[STEPS]; /* of the lane's slots */
    int count;         /* thread e: the slots of the window's expert e */
    Scan<int> start;   /* thread e: the first place of that expert; and the places in all */

    /* For the whole block. memory.sorted is ready after the next barrier. */
    DEVICE SortedTile(const SlotSource &source, uint32_t tile, uint32_t tile_end, Window window,
                      const TileMemory &memory)
        : LaneSlots<STEPS>(source, tile, tile_end), origin(tile), places(), count(0) {
        uint32_t *counters = memory.counters + warp_id() * window.size - window.first;
        const bool has_slots = this->first < tile_end;
        if (has_slots) {
#pragma unroll 4
            for (int expert = lane_id(); expert < window.size; expert += WARP)
                counters[window.first + expert] = 0;
            sync_warp();
#pragma unroll
            for (int i = 0; i < STEPS; i++)
                places[i] = count_step(counters + this->experts[i], window.holds(this->experts[i]));
        }
        __syncthreads();

        const bool has_expert = int(threadIdx.x) < window.size;
        if (has_expert)
            count = sum_warps(memory.counters + threadIdx.x, window.size,
                              int(ceil_div(tile_end - tile, STEPS * WARP)));
        start = block_scan<PLAN_THREADS>(count);
        if (has_expert)
            memory.starts[threadIdx.x] = start.before;
        __syncthreads();

#pragma unroll
        for (int i = 0; i < STEPS; i++)
            if (const int expert = this->experts[i]; window.holds(expert)) {
                places[i] += memory.starts[expert - window.first] + int(counters[expert]);
                memory.sorted[places[i]] = {uint16_t(this->slot(i) - tile),
                                            uint16_t(expert - window.first)};
            }
    }

    /* Replaces each warp's count by the sum of those before it, and returns the sum of all. */
    DEVICE static int sum_warps(uint32_t *counter, int stride, int warps) {
        constexpr int BATCH = 4;
        uint32_t sum = 0;
#pragma unroll 1
        for (; warps > 0; warps -= BATCH, counter += BATCH * stride) {
            uint32_t counts[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                counts[i] = i < warps ? counter[i * stride] : 0;
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (i < warps)
                    counter[i * stride] = sum;
                sum += counts[i];
            }
        }
        return int(sum);
    }
};

#endif

/* One block's part of plan, a stable counting sort.
 *
 * A block takes a run of the slots (along the grid's x) and a window of the experts (along y), and
 * each warp a shorter run. A slot's row is its expert's first, plus that expert's slots in earlier
 * blocks, in earlier warps, and in earlier lanes. Unless a block is alone, a launch before it has
 * left every block's counts in a table, so no block waits for another. */
#ifndef MOE_PORTABLE_PLAN_CUH
#define MOE_PORTABLE_PLAN_CUH

#include "elements.cuh"
#include "warp.cuh"

/* A window has at most an expert a thread, and each warp has a counter for each of them. */
constexpr int PLAN_THREADS = 512, PLAN_WARPS = PLAN_THREADS / WARP, PLAN_WINDOW = PLAN_THREADS;

/* The slots that a lane reads at once. */
constexpr int PLAN_BATCH = 4;

struct Plan {
    AnyInts ids, tokens, expert_map;
    int32_t *counts, *offsets, *row_of_slot, *slot_of_row, *token_of_row, *slot_offsets;
    int32_t *table; /* [blocks][L], or null for a block that is alone */
    int slots, top_k, token_count, experts, local_experts, rows;
    int align, capacity;
    int slots_per_warp; /* a multiple of 32 */
    uint32_t *fault;

    __host__ __device__ int window() const { return least(local_experts, PLAN_WINDOW); }
    size_t shared_bytes() const { return size_t(PLAN_WARPS) * window() * sizeof(int); }

    DEVICE int token_of(uint32_t slot) const {
        return int(tokens.data ? tokens.get(slot) : slot / top_k);
    }

    /* The local expert of a slot with this id, or -1. */
    DEVICE int expert_of(uint32_t slot, int64_t id) const {
        const int expert = checked_id(id, experts, fault);
        if (tokens.data) {
            const int64_t token = tokens.get(slot);
            const bool in_range = token >= 0 && token < token_count;
            if (!in_range || (slot > 0 && token < tokens.get(slot - 1)))
                raise_fault(fault);
            if (!in_range)
                return -1;
        }
        if (expert < 0 || !expert_map.data)
            return expert;
        return checked_index(expert_map.get(expert), local_experts, fault);
    }

    DEVICE int rows_for(int count) const {
        if (capacity > 0)
            return capacity;
        return align == 1 ? count : int(ceil_div(uint32_t(count), align) * align);
    }

    DEVICE void set_row(uint32_t row, int slot, int token) const {
        if (slot_of_row)
            slot_of_row[row] = slot;
        if (token_of_row)
            token_of_row[row] = token;
    }
};

/* A plan for one block that is alone. */
inline Plan plan_of(const moe_plan_args &args, const gpu_device &device) {
    const moe_maps &maps = args.maps;
    const int64_t local_experts = maps.offsets.shape[0] - 1;
    return {ints_of(args.ids),
            ints_of(args.tokens),
            ints_of(args.expert_map),
            data_of<int32_t>(maps.counts),
            data_of<int32_t>(maps.offsets),
            data_of<int32_t>(maps.row_of_slot),
            data_of<int32_t>(maps.slot_of_row),
            data_of<int32_t>(maps.token_of_row),
            data_of<int32_t>(maps.slot_offsets),
            nullptr,
            int(moe_elements(&args.ids)),
            int(args.ids.shape[1]),
            int(moe_elements(&maps.slot_offsets) - 1),
            int(moe_present(&args.expert_map) ? args.expert_map.shape[0] : local_experts),
            int(local_experts),
            int(most(moe_elements(&maps.slot_of_row), moe_elements(&maps.token_of_row))),
            args.align,
            args.capacity,
            int(ceil_div(moe_elements(&args.ids), PLAN_THREADS) * WARP),
            device.fault};
}

/* Calls visit(slot, expert) in all lanes for the warp's slots, 32 at a time and in order. The
 * expert is -1 for a slot with no route, and past the last slot. */
template <class Visit>
DEVICE void for_each_slot(const Plan &plan, Visit visit) {
    const int64_t begin = int64_t(blockIdx.x * PLAN_WARPS + warp_id()) * plan.slots_per_warp;
    const auto end = uint32_t(least(begin + plan.slots_per_warp, plan.slots));
    for (auto first = uint32_t(begin); first < end; first += PLAN_BATCH * WARP) {
        const uint32_t slot = first + lane_id();
        int64_t ids[PLAN_BATCH];
#pragma unroll
        for (int i = 0; i < PLAN_BATCH; i++)
            ids[i] = slot + i * WARP < end ? plan.ids.get(slot + i * WARP) : -1;
#pragma unroll
        for (int i = 0; i < PLAN_BATCH; i++)
            if (first + i * WARP < end)
                visit(slot + i * WARP,
                      slot + i * WARP < end ? plan.expert_of(slot + i * WARP, ids[i]) : -1);
    }
}

/* The experts of this block. */
struct Window {
    int first, size;

    DEVICE Window(const Plan &plan, uint32_t number)
        : first(int(number) * PLAN_WINDOW), size(least(plan.local_experts - first, PLAN_WINDOW)) {}

    DEVICE bool holds(int expert) const { return uint32_t(expert - first) < uint32_t(size); }
};

DEVICE void count_slots(const Plan &plan, Window window, int *counts) {
    for_each_slot(plan, [&](uint32_t, int expert) {
        if (window.holds(expert))
            atomicAdd(&counts[expert - window.first], 1);
    });
}

/* Thread e gets the slots of the window's expert e in earlier blocks, and in all of them. */
DEVICE Scan<int> read_table(const Plan &plan, Window window) {
    __shared__ Scan<int> parts[PLAN_THREADS];
    const int part_count = PLAN_THREADS / window.size, part = int(threadIdx.x) / window.size;
    const int32_t *column = plan.table + window.first + threadIdx.x % window.size;
    Scan<int> sums = {0, 0};
#pragma unroll 16
    for (int block = part; block < int(gridDim.x); block += part_count) {
        const int count = column[block * plan.local_experts];
        sums.before += block < int(blockIdx.x) ? count : 0;
        sums.total += count;
    }
    parts[threadIdx.x] = sums;
    __syncthreads();
    if (part > 0)
        return {0, 0};
    for (int other = 1; other < part_count; other++) {
        sums.before += parts[other * window.size + threadIdx.x].before;
        sums.total += parts[other * window.size + threadIdx.x].total;
    }
    return sums;
}

/* The rows of the experts before this block's window. */
DEVICE int rows_before_window(const Plan &plan) {
    int rows = 0;
    for (uint32_t expert = threadIdx.x; expert < blockIdx.y * PLAN_WINDOW; expert += PLAN_THREADS) {
        int count = 0;
#pragma unroll 8
        for (uint32_t block = 0; block < gridDim.x; block++)
            count += plan.table[block * plan.local_experts + expert];
        rows += plan.rows_for(count);
    }
    return blockIdx.y > 0 ? block_scan(rows).total : 0;
}

/* A bit for each lane that has the same value, which is below `limit`, among those that are `in`.
 */
DEVICE uint32_t lanes_alike(int value, int limit, bool in) {
    uint32_t alike = warp_ballot(in);
#pragma unroll
    for (int bit = 1; bit < PLAN_WINDOW; bit *= 2)
        if (bit < limit)
            alike &= warp_ballot(value & bit) ^ (value & bit ? 0 : ~0u);
    return alike;
}

/* `next_rows` has the row of each expert's next slot in this warp. */
DEVICE void place_slots(const Plan &plan, Window window, int *next_rows) {
    for_each_slot(plan, [&](uint32_t slot, int expert) {
        const bool mine = window.holds(expert);
        const uint32_t alike = lanes_alike(expert - window.first, window.size, mine);
        const uint32_t earlier = alike & earlier_lanes();
        const uint32_t row =
            mine ? uint32_t(next_rows[expert - window.first]) + __popc(earlier) : 0;
        sync_warp();
        if (mine && !earlier)
            next_rows[expert - window.first] = int(row + __popc(alike));
        sync_warp();
        const bool placed =
            mine && (plan.capacity == 0 || row < uint32_t(expert + 1) * plan.capacity);
        if (placed)
            plan.set_row(row, int(slot), plan.token_of(slot));
        if (plan.row_of_slot &&
            (mine || (expert < 0 && blockIdx.y == 0 && slot < uint32_t(plan.slots))))
            plan.row_of_slot[slot] = placed ? int(row) : -1;
    });
}

/* Lane e has the padding of one expert. The blocks take turns at it, 32 rows at a time. */
DEVICE void clear_padding(const Plan &plan, uint32_t begin, uint32_t end) {
    begin += (blockIdx.x + threadIdx.x) % gridDim.x * WARP;
    for (uint32_t left = warp_ballot(begin < end); left; left &= left - 1) {
        const uint32_t last = shuffle(end, __ffs(left) - 1);
        for (uint32_t row = shuffle(begin, __ffs(left) - 1) + lane_id(); row < last;
             row += gridDim.x * WARP)
            plan.set_row(row, -1, -1);
    }
}

/* A binary search gives offsets that ascend even if the tokens do not. */
DEVICE void write_slot_offsets(const Plan &plan) {
    for (int64_t token = blockIdx.x * PLAN_THREADS + threadIdx.x; token <= plan.token_count;
         token += gridDim.x * PLAN_THREADS)
        plan.slot_offsets[token] =
            count_while(plan.slots, [&](int slot) { return plan.tokens.get(slot) < token; });
}

/* The block needs plan.shared_bytes() of dynamic shared memory. */
DEVICE void plan_block(const Plan &plan) {
    const Window window(plan, blockIdx.y);
    int *counters = reinterpret_cast<int *>(dynamic_shared());
    int *warp_counters = counters + warp_id() * window.size;
    for (int expert = lane_id(); expert < window.size; expert += WARP)
        warp_counters[expert] = 0;
    sync_warp();
    count_slots(plan, window, warp_counters);
    Scan<int> slots = plan.table ? read_table(plan, window) : Scan<int>{0, 0};
    __syncthreads();

    /* Thread e lays out the window's expert e. */
    const bool has_expert = int(threadIdx.x) < window.size;
    int warp_counts[PLAN_WARPS];
#pragma unroll
    for (int warp = 0; warp < PLAN_WARPS; warp++) {
        warp_counts[warp] = has_expert ? counters[warp * window.size + threadIdx.x] : 0;
        slots.total += plan.table ? 0 : warp_counts[warp];
    }
    const int own_rows = has_expert ? plan.rows_for(slots.total) : 0;
    const int window_row = rows_before_window(plan);
    const Scan<int> rows = block_scan(own_rows);
    const int first_row = window_row + rows.before;
    if (has_expert) {
        uint32_t next = uint32_t(first_row) + slots.before;
#pragma unroll
        for (int warp = 0; warp < PLAN_WARPS; warp++) {
            counters[warp * window.size + threadIdx.x] = int(next);
            next += warp_counts[warp];
        }
    }
    if (has_expert && blockIdx.x == 0) {
        plan.offsets[window.first + threadIdx.x] = first_row;
        if (plan.counts)
            plan.counts[window.first + threadIdx.x] = slots.total;
    }
    __syncthreads();

    place_slots(plan, window, warp_counters);
    if (plan.align > 1 || plan.capacity > 0)
        clear_padding(plan, first_row + least(slots.total, own_rows), first_row + own_rows);
    if (blockIdx.y + 1 < gridDim.y)
        return;
    const uint32_t used = window_row + rows.total, thread = blockIdx.x * PLAN_THREADS + threadIdx.x;
    if (thread == 0)
        plan.offsets[plan.local_experts] = int(used);
    for (uint32_t row = used + thread; row < uint32_t(plan.rows); row += gridDim.x * PLAN_THREADS)
        plan.set_row(row, -1, -1);
    write_slot_offsets(plan);
}

#endif

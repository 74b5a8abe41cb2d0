/* One block's part of plan, a stable counting sort.
 *
 * A block takes a run of the slots (along the grid's x) and a window of the experts (along y). It
 * sorts them a tile at a time in shared memory, so that it writes each expert's rows together:
 * scattered words would cost five times as much. The blocks of a cluster send each other their
 * counts. With several clusters a launch before has done that and left the sums in a table, so that
 * no block waits for one that may not be running. */
#ifndef MOE_PORTABLE_PLAN_CUH
#define MOE_PORTABLE_PLAN_CUH

#include "plan_tile.cuh"

struct Plan {
    SlotSource source;
    int32_t *counts, *offsets, *row_of_slot, *slot_of_row, *token_of_row, *slot_offsets;
    AnyInts offsets_copy;
    int slots, top_k, rows, align, capacity;
    int slots_per_block;
    int cluster; /* blocks: a power of two */
    /* Null for one cluster, whose blocks have a tile each. Else [clusters][L], their counts, and
     * then [blocks][L], the counts of the earlier blocks in the same cluster. */
    int32_t *table;
    int inbox_offset; /* where a cluster's counts arrive, in the dynamic shared memory */

    __host__ __device__ int tile_slots() const { return least(slots_per_block, PLAN_TILE); }

    size_t inbox_bytes() const {
        return cluster > 1 ? cluster * least(source.local_experts, PLAN_WINDOW) * sizeof(int) : 0;
    }

    /* The least inbox_offset. */
    size_t tile_bytes(int steps) const {
        return TileMemory::bytes(tile_slots(), ceil_div(tile_slots(), steps * WARP),
                                 least(source.local_experts, PLAN_WINDOW));
    }

    /* The threads that a block needs. */
    int threads(int steps) const {
        const int busy = most(ceil_div(tile_slots(), steps), source.local_experts);
        return ceil_div(least(most(busy, 1), PLAN_THREADS), WARP) * WARP;
    }

    DEVICE Window window() const {
        const int first = int(blockIdx.y) * PLAN_WINDOW;
        return {first, least(source.local_experts - first, PLAN_WINDOW)};
    }

    DEVICE uint32_t first_slot() const {
        return least(blockIdx.x * slots_per_block, uint32_t(slots));
    }
    DEVICE uint32_t end_slot() const { return least(first_slot() + slots_per_block, slots); }

    DEVICE uint32_t clusters() const { return gridDim.x / cluster; }

    /* Thread e's entry of the table for the earlier blocks. */
    DEVICE int32_t &earlier_in_cluster() const {
        return table[(clusters() + blockIdx.x) * source.local_experts + window().first +
                     threadIdx.x];
    }

    DEVICE bool alone() const { return !table && gridDim.x == 1; }
    DEVICE bool packed() const { return align == 1 && capacity == 0; }

    DEVICE int rows_for(int count) const {
        return capacity > 0 ? capacity : int(ceil_div(uint32_t(count), align) * align);
    }

    DEVICE bool within_capacity(uint32_t row, int expert) const {
        return capacity == 0 || row < uint32_t(expert + 1) * capacity;
    }

    DEVICE void set_offset(int expert, int row) const {
        if (expert > source.owners)
            return;
        offsets[expert] = row;
        if (offsets_copy.data)
            offsets_copy.set(expert, row);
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
    const int64_t experts =
        moe_present(&args.expert_map) ? args.expert_map.shape[0] : local_experts;
    const int64_t strays = !args.keep_unrouted             ? 0
                           : moe_present(&args.expert_map) ? most(experts, 1)
                                                           : 1;
    const auto slots = int(moe_elements(&args.ids));
    return {{ints_of(args.ids), ints_of(args.tokens), ints_of(args.expert_map),
             int(moe_elements(&maps.slot_offsets) - 1), int(experts), int(local_experts + strays),
             int(local_experts), device.fault},
            data_of<int32_t>(maps.counts),
            data_of<int32_t>(maps.offsets),
            data_of<int32_t>(maps.row_of_slot),
            data_of<int32_t>(maps.slot_of_row),
            data_of<int32_t>(maps.token_of_row),
            data_of<int32_t>(maps.slot_offsets),
            ints_of(args.offsets_copy),
            slots,
            int(args.ids.shape[1]),
            int(most(moe_elements(&maps.slot_of_row), moe_elements(&maps.token_of_row))),
            args.align,
            args.capacity,
            slots,
            1,
            nullptr,
            0};
}

/* Thread e gets the slots of the window's expert e in earlier blocks, and in all of them. Threads
 * beyond a narrow window take some of the table's rows. */
DEVICE Scan<int> read_table(const Plan &plan, Window window) {
    constexpr int IN_FLIGHT = 16;
    __shared__ Scan<int> parts[PLAN_THREADS];
    const int shift = 32 - __clz(most(window.size, WARP) - 1), width = 1 << shift;
    const int expert = int(threadIdx.x) & (width - 1);
    const uint32_t length = plan.source.local_experts;
    const uint32_t step = (PLAN_THREADS >> shift) * length;
    const uint32_t own = blockIdx.x / plan.cluster * length, end = plan.clusters() * length;
    Scan<int> sums = {int(threadIdx.x) < window.size ? plan.earlier_in_cluster() : 0, 0};
#pragma unroll 1
    for (uint32_t row = (threadIdx.x >> shift) * length; row < end; row += IN_FLIGHT * step) {
        const uint32_t first = row + window.first + expert;
        int counts[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            counts[i] = first + i * step < end ? plan.table[first + i * step] : 0;
            /* Last first, or the compiler may add each as it comes, and wait for each in turn. */
#pragma unroll
        for (int i = IN_FLIGHT - 1; i >= 0; i--) {
            sums.before = first + i * step < own ? sums.before + counts[i] : sums.before;
            sums.total += counts[i];
        }
    }
    parts[threadIdx.x] = sums;
    __syncthreads();
    if (int(threadIdx.x) >= window.size)
        return {0, 0};
#pragma unroll 1
    for (int other = expert + width; other < PLAN_THREADS; other += width) {
        sums.before += parts[other].before;
        sums.total += parts[other].total;
    }
    return sums;
}

/* The first half of a barrier, which tells that the block is there to receive counts. */
DEVICE void join_cluster(const Plan &plan) {
    if (plan.cluster > 1)
        signal_cluster_start();
}

/* The same as read_table within a cluster, from each block's own `count`. */
DEVICE Scan<int> exchange_counts(const Plan &plan, int count) {
    if (plan.cluster == 1)
        return {0, count};
    const int experts = plan.window().size, own = int(blockIdx.x) & (plan.cluster - 1);
    const int blocks = int(threadIdx.x) < experts ? plan.cluster : 0;
    int *inbox = reinterpret_cast<int *>(dynamic_shared() + plan.inbox_offset) + threadIdx.x;
    await_cluster_start();
#pragma unroll
    for (int block = 0; block < GPU_MAX_CLUSTER; block++)
        if (block < blocks)
            *shared_of_block(inbox + own * experts, block) = count;
    sync_cluster();
    Scan<int> sums = {0, 0};
#pragma unroll
    for (int block = 0; block < GPU_MAX_CLUSTER; block++) {
        const int theirs = block < blocks ? inbox[block * experts] : 0;
        sums.before += block < own ? theirs : 0;
        sums.total += theirs;
    }
    return sums;
}

/* The rows of the experts before this block's window. */
DEVICE int rows_before_window(const Plan &plan, Window window) {
    constexpr int IN_FLIGHT = 8;
    int rows = 0;
#pragma unroll 1
    for (int first = int(threadIdx.x); first < window.first; first += IN_FLIGHT * PLAN_THREADS) {
        int counts[IN_FLIGHT] = {};
#pragma unroll 4
        for (uint32_t cluster = 0; cluster < plan.clusters(); cluster++) {
            const int32_t *row = plan.table + cluster * plan.source.local_experts + first;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                counts[i] += first + i * PLAN_THREADS < window.first ? row[i * PLAN_THREADS] : 0;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            rows += first + i * PLAN_THREADS < window.first ? plan.rows_for(counts[i]) : 0;
    }
    return block_scan<PLAN_THREADS>(rows).total;
}

/* Each lane has the padding of one expert. The blocks take turns at it, 32 rows at a time. */
DEVICE void clear_padding(const Plan &plan, uint32_t begin, uint32_t end) {
    begin += (blockIdx.x + threadIdx.x) % gridDim.x * WARP;
    for (uint32_t left = warp_ballot(begin < end); left; left &= left - 1) {
        const uint32_t last = shuffle(end, __ffs(left) - 1);
#pragma unroll 1
        for (uint32_t row = shuffle(begin, __ffs(left) - 1) + lane_id(); row < last;
             row += gridDim.x * WARP)
            plan.set_row(row, -1, -1);
    }
}

/* Writes the offsets and counts, and the rows that have no slot. Thread e gives the slots of the
 * window's expert e, and gets the row of its first slot in this block. `start` is the tile's. */
DEVICE uint32_t lay_out(const Plan &plan, Window window, Scan<int> slots, Scan<int> start) {
    const bool has_expert = int(threadIdx.x) < window.size;
    const int own_rows = plan.packed() ? slots.total : has_expert ? plan.rows_for(slots.total) : 0;
    const int window_row = plan.table && window.first > 0 ? rows_before_window(plan, window) : 0;
    const Scan<int> rows =
        plan.packed() && plan.alone() ? start : block_scan<PLAN_THREADS>(own_rows);
    const int first_row = window_row + rows.before;
    if (has_expert && blockIdx.x == 0) {
        const int expert = window.first + int(threadIdx.x);
        plan.set_offset(expert, first_row);
        if (plan.counts && expert < plan.source.owners)
            plan.counts[expert] = slots.total;
    }
    if (!plan.packed())
        clear_padding(plan, first_row + least(slots.total, own_rows), first_row + own_rows);
    if (blockIdx.y + 1 == gridDim.y) {
        const uint32_t used = window_row + rows.total,
                       thread = blockIdx.x * blockDim.x + threadIdx.x;
        if (thread == 0)
            plan.set_offset(plan.source.local_experts, int(used));
#pragma unroll 1
        for (uint32_t row = used + thread; row < uint32_t(plan.rows); row += gridDim.x * blockDim.x)
            plan.set_row(row, -1, -1);
    }
    return uint32_t(first_row) + slots.before;
}

template <int STEPS>
DEVICE void write_maps(const Plan &plan, Window window, const SortedTile<STEPS> &tile,
                       const TileMemory &memory) {
    const auto row_at = [&](int place, int expert) {
        return uint32_t(memory.shifts[expert - window.first]) + place;
    };
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
        const int place = i * int(blockDim.x) + int(threadIdx.x);
        if (place < tile.start.total) {
            const SortedSlot sorted = memory.sorted[place];
            const int slot = int(tile.origin + sorted.slot), expert = window.first + sorted.expert;
            const AnyInts &tokens = plan.source.tokens;
            const auto token = int(tokens.data ? tokens.get(slot) : uint32_t(slot) / plan.top_k);
            if (expert < plan.source.owners && plan.within_capacity(row_at(place, expert), expert))
                plan.set_row(row_at(place, expert), slot, token);
        }
    }
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
        const int expert = tile.experts[i];
        const bool mine = window.holds(expert);
        const uint32_t row = mine ? row_at(tile.places[i], expert) : ~0u;
        if (plan.row_of_slot &&
            (mine || (expert < 0 && window.first == 0 && tile.slot(i) < tile.end)))
            plan.row_of_slot[tile.slot(i)] = plan.within_capacity(row, expert) ? int(row) : -1;
    }
}

/* Needs plan.threads(STEPS) threads or more, and STEPS must cover a tile. With a table it needs all
 * PLAN_THREADS, and awaits the earlier kernels itself. Without, it follows join_cluster. */
template <int STEPS>
DEVICE void plan_block(const Plan &plan) {
    const Window window = plan.window();
    const TileMemory memory(plan.tile_slots(), window.size);
    const uint32_t begin = plan.first_slot(), end = plan.end_slot();
    uint32_t first = begin, next_row = 0;
    do {
        const SortedTile<STEPS> tile(plan.source, first, least(first + PLAN_TILE, end), window,
                                     memory);
        if (first == begin) {
            if (plan.table)
                await_earlier_kernels();
            const Scan<int> slots =
                plan.table ? read_table(plan, window) : exchange_counts(plan, tile.count);
            next_row = lay_out(plan, window, slots, tile.start);
        }
        if (int(threadIdx.x) < window.size)
            memory.shifts[threadIdx.x] = int(next_row - tile.start.before);
        next_row += tile.count;
        __syncthreads();
        write_maps(plan, window, tile, memory);
        first += PLAN_TILE;
    } while (plan.table && first < end);
}

#endif

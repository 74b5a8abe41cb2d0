/* One block's part of a plan that has no more experts than the block has threads.
 *
 * A block sorts a run of the slots. The blocks of a cluster send each other their counts. With
 * several clusters a launch before has done that and left the sums in a table, so that no block
 * waits for one that may not be running. */
#ifndef MOE_PORTABLE_PLANS_BLOCK_CUH
#define MOE_PORTABLE_PLANS_BLOCK_CUH

#include "maps.cuh"

struct Plan : PlanCall {
    int slots_per_block;
    int cluster; /* blocks: a power of two */
    /* Null for one cluster, whose blocks have a tile each. Else [clusters][L], their counts, and
     * then [blocks][L], the counts of the earlier blocks in the same cluster. */
    int32_t *table;
    bool
        summed; /* by a launch of its own: row 0 has all the counts, and "earlier" is in the grid */
    int inbox_offset; /* where a cluster's counts arrive, in the dynamic shared memory */

    size_t inbox_bytes() const {
        return cluster > 1 ? size_t(cluster) * source.local_experts * sizeof(int) : 0;
    }

    /* The threads that a block needs. */
    int threads(int steps) const {
        const int usual = source.local_experts > PLAN_THREADS ? MOST_PLAN_THREADS : PLAN_THREADS;
        const int busy = steps > 1 ? usual : most(slots_per_block, source.local_experts);
        return ceil_div(most(busy, 1), WARP) * WARP;
    }

    /* The least inbox_offset, for up to this many threads. */
    size_t tile_bytes(int steps, int threads = PLAN_THREADS) const {
        return ::tile_bytes(steps, threads, source.local_experts);
    }

    DEVICE ItemRun run() const { return ItemRun::cut(slots, slots_per_block, blockIdx.x); }
    DEVICE uint32_t first_slot() const { return run().begin; }
    DEVICE uint32_t end_slot() const { return run().end; }

    DEVICE uint32_t clusters() const { return gridDim.x / cluster; }

    /* Thread e's entry of the table for the earlier blocks. */
    DEVICE int32_t &earlier_in_cluster() const {
        return table[(clusters() + blockIdx.x) * source.local_experts + threadIdx.x];
    }
};

/* A plan for one block that is alone. */
inline Plan plan_of(const moe_plan_args &args, const gpu_device &device) {
    const PlanCall call = plan_call_of(args, device);
    return {call, call.slots, 1, nullptr, false, 0};
}

struct FromIds : Placing {
    DEVICE explicit FromIds(const PlanCall &plan)
        : Placing{plan, 0, plan.source.local_experts, blockIdx.x, gridDim.x} {}

    template <int STEPS>
    DEVICE void read(Lane lane, Items<STEPS> &items) const {
        call.source.read(lane, items);
    }
};

/* Thread e gets the slots of expert e in earlier blocks, and in all of them. */
DEVICE Scan<int> read_table(const Plan &plan) {
    const int experts = plan.source.local_experts;
    const int earlier = int(threadIdx.x) < experts ? plan.earlier_in_cluster() : 0;
    const uint32_t rows = plan.summed ? 1 : plan.clusters();
    const uint32_t own = plan.summed ? 0 : blockIdx.x / plan.cluster;
    const Scan<int> sums = sum_columns<MOST_PLAN_THREADS>(plan.table, experts, rows, own);
    return {sums.before + earlier, sums.total};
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
    const int experts = plan.source.local_experts, own = int(blockIdx.x) & (plan.cluster - 1);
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

/* Needs plan.threads(STEPS) threads or more. With a table they must be a power of two, and it
 * awaits the earlier kernels itself. Without, it follows join_cluster, and a tile must cover its
 * run. */
template <int STEPS>
DEVICE void plan_block(const Plan &plan) {
    const FromIds pass(plan);
    Sorter<STEPS, FromIds> sorter(pass, plan.run());
    if (plan.table)
        await_earlier_kernels();
    const Scan<int> slots = plan.table ? read_table(plan) : exchange_counts(plan, sorter.count);
    const bool as_in_tile = plan.packed() && !plan.table && gridDim.x == 1;
    const Scan<int> rows = as_in_tile ? sorter.start : block_scan(pass.rows_for(slots.total));
    pass.write_expert(rows.before, slots.total);
    plan.write_end(rows.total);
    sorter.finish(uint32_t(rows.before) + slots.before);
}

#endif

/* plan for as many experts as a block can have threads: one cluster if the work is small, or else a
 * launch that counts and one that places. */
#include "kernels.h"
#include "plans/block.cuh"

namespace {

/* With more than USUAL_STEPS it has too many registers for all the clusters to run at once. */
template <int STEPS>
__global__ void __launch_bounds__(MOST_PLAN_THREADS) plan_count(Plan plan) {
    join_cluster(plan);
    await_earlier_kernels();
    const Scan<int> slots = exchange_counts(plan, count_run<STEPS>(FromIds(plan), plan.run()));
    if (int(threadIdx.x) >= plan.source.local_experts)
        return;
    plan.earlier_in_cluster() = slots.before;
    if (blockIdx.x % plan.cluster == 0)
        plan.table[blockIdx.x / plan.cluster * plan.source.local_experts + threadIdx.x] =
            slots.total;
}

/* For a table that is too long for every block to read. A block takes a sector's worth of the
 * table's columns, and a thread some rows of one. */
constexpr int SUMMED_COLUMNS = 8;
__global__ void __launch_bounds__(MOST_PLAN_THREADS) plan_sum(Plan plan, uint32_t rows) {
    constexpr int GROUPS = MOST_PLAN_THREADS / SUMMED_COLUMNS;
    __shared__ int sums[SUMMED_COLUMNS][GROUPS + 1];
    await_earlier_kernels();
    const uint32_t length = plan.source.local_experts, group = threadIdx.x / SUMMED_COLUMNS;
    const uint32_t own = threadIdx.x % SUMMED_COLUMNS, column = blockIdx.x * SUMMED_COLUMNS + own;
    const ItemRun run = ItemRun::cut(column < length ? rows : 0, ceil_div(rows, GROUPS), group);
    int32_t *counts = plan.table + column, *earlier = counts + rows * length;
    int sum = 0;
#pragma unroll 8
    for (uint32_t row = run.begin; row < run.end; row++)
        sum += counts[row * length];
    sums[own][group] = sum;
    __syncthreads();
    const int before = block_scan(sums[threadIdx.x / GROUPS][threadIdx.x % GROUPS]).before;
    sums[threadIdx.x / GROUPS][threadIdx.x % GROUPS] = before;
    __syncthreads();
    sum = int(uint32_t(sums[own][group]) - sums[own][0]);
    constexpr int BATCH = 8;
#pragma unroll 1
    for (uint32_t first = run.begin; first < run.end; first += BATCH) {
        int batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            batch[i] = first + i < run.end ? counts[(first + i) * length] : 0;
#pragma unroll
        for (int i = 0; i < BATCH; sum += batch[i++])
            if (first + i < run.end)
                earlier[(first + i) * length] = sum;
    }
    __syncthreads();
    if (group == GROUPS - 1 && column < length)
        counts[0] = sum;
}

/* After plan_count, this starts only once the ids are ready, since that kernel has waited for them.
 * So the first tile is sorted while the counting goes on. */
template <int STEPS>
__global__ void __launch_bounds__(FILLING_THREADS, 1) plan_place(Plan plan) {
    if (!plan.table) {
        join_cluster(plan);
        await_earlier_kernels();
    }
    plan.write_slot_offsets();
    plan_block<STEPS>(plan);
}

/* Small tiles are sorted sooner, but every block reads the whole table, which has a row for each
 * cluster. So tiles are small only while the table is, and blocks take several to keep it within a
 * limit. */
constexpr int64_t SMALL_TABLE = 8 << 10, LARGEST_TABLE = 128 << 10;

/* With more experts, the rows that a tile has for each are too few for memory to take quickly. Then
 * each block has one tile, so that those that run together write rows that lie together. With yet
 * more, and work for every processor, the tiles are larger. */
constexpr int SOME_EXPERTS = 48, MANY_EXPERTS = 256, BUSY_STEPS = 3;

struct Job {
    Plan plan;
    int experts, threads;
    unsigned blocks;
    bool has_table;

    Job(const moe_op *op, const gpu_device &device)
        : plan(plan_of(args_of<moe_plan_args>(op), device)),
          experts(most(plan.source.local_experts, 1)), threads(plan.threads(MOST_STEPS)) {
        const int64_t work = plan.work();
        if (experts >= MANY_EXPERTS && work > BUSY_STEPS * PLAN_THREADS * device.processors &&
            tile_fits(MOST_STEPS, MOST_PLAN_THREADS, experts, device))
            threads = MOST_PLAN_THREADS;
        has_table = work > most(gpu_cluster_limit(device), USUAL_STEPS) * threads;
        if (has_table)
            share_table(device);
        else
            blocks = plan.cluster = work > USUAL_STEPS * threads ? gpu_cluster_limit(device) : 1;
        plan.slots_per_block =
            int(least(ceil_div(int64_t(plan.slots), blocks * WARP) * WARP, INT32_MAX));
    }

    void share_table(const gpu_device &device) {
        const int64_t work = plan.work(), resident = device.processors * FILLING_THREADS / threads;
        const int64_t tile = most_steps(threads, experts, device) * threads;
        /* Clusters take time too, so they are for tables that would not be small without. */
        const bool small = least(ceil_div(work, threads), resident) * experts <= SMALL_TABLE;
        const int cluster = small ? 1 : gpu_cluster_limit(device);
        plan.summed = experts >= SOME_EXPERTS && plan.slots > resident / cluster * cluster * tile;
        if (plan.summed) {
            blocks = unsigned(ceil_div(plan.slots, tile));
            return;
        }
        const int64_t spread = device.processors / cluster * cluster;
        const int64_t few = least(SMALL_TABLE * cluster / experts, spread);
        const int64_t wanted = work <= few * threads ? ceil_div(work, threads)
                               : work <= spread * tile
                                   ? least(ceil_div(work, USUAL_STEPS * threads), spread)
                                   : resident;
        const int64_t limit = least(LARGEST_TABLE / experts, resident / cluster);
        blocks = unsigned(most(least(ceil_div(wanted, cluster), limit), 1) * cluster);
        plan.cluster = cluster;
    }

    template <int STEPS>
    moe_status run(const moe_launch *launch) {
        const Grid grid = {blocks, unsigned(plan.cluster)};
        if (!has_table) {
            threads = plan.work() > plan.slots || STEPS > 1 ? threads : plan.threads(STEPS);
            plan.inbox_offset = int(plan.tile_bytes(STEPS, threads));
            return enqueue(launch, plan_place<STEPS>, grid, threads,
                           plan.inbox_offset + plan.inbox_bytes(), plan);
        }
        plan.table = static_cast<int32_t *>(moe_address(launch->scratch));
        moe_status status = enqueue(launch, plan_count<least(STEPS, USUAL_STEPS)>, grid, threads,
                                    plan.inbox_bytes(), plan);
        if (status == MOE_OK && plan.summed)
            status = enqueue(launch, plan_sum, ceil_div(experts, SUMMED_COLUMNS), MOST_PLAN_THREADS,
                             0, plan, blocks);
        return status != MOE_OK ? status
                                : enqueue(launch, plan_place<STEPS>, blocks, threads,
                                          plan.tile_bytes(STEPS, threads), plan);
    }
};

int64_t accepts(void *device, const moe_op *op) {
    const Job job(op, device_of(device));
    if (job.experts > job.threads ||
        !tile_fits(USUAL_STEPS, job.threads, job.experts, device_of(device)))
        return MOE_DECLINE;
    const int64_t rows = job.blocks + job.blocks / job.plan.cluster;
    return job.has_table ? rows * job.experts * int64_t(sizeof(int32_t)) : 0;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    Job job(op, device_of(launch));
    return with_steps(job.plan.slots_per_block, job.threads, job.experts, device_of(launch),
                      [&](auto steps) { return job.run<decltype(steps)::value>(launch); });
}

} // namespace

moe_kernel portable_plan = {"portable.counting", sizeof(moe_plan_args), accepts, run};

/* plan: one cluster if the work is small, or else a launch that counts and one that places. */
#include "kernels.h"
#include "plan.cuh"

namespace {

/* Larger tiles are for blocks that have more slots. */
constexpr int USUAL_STEPS = 4, USUAL_TILE = USUAL_STEPS * PLAN_THREADS;

/* Small tiles are sorted sooner, but every block reads the whole table, which has a row for each
 * cluster. So tiles are small only while the table is, and blocks take several to keep it within a
 * limit. */
constexpr int64_t SMALL_TABLE = 8 << 10, LARGEST_TABLE = 128 << 10;

/* A binary search gives offsets that ascend even if the tokens do not. */
DEVICE void write_slot_offsets(const Plan &plan) {
    if (!plan.slot_offsets || blockIdx.y > 0)
        return;
    for (int64_t token = blockIdx.x * blockDim.x + threadIdx.x; token <= plan.source.token_count;
         token += gridDim.x * blockDim.x)
        plan.slot_offsets[token] =
            count_while(plan.slots, [&](int slot) { return plan.source.tokens.get(slot) < token; });
}

template <int STEPS>
__global__ void __launch_bounds__(PLAN_THREADS) plan_count(Plan plan) {
    __shared__ uint32_t counts[PLAN_WINDOW];
    counts[threadIdx.x] = 0;
    join_cluster(plan);
    __syncthreads();
    await_earlier_kernels();
    const Window window = plan.window();
#pragma unroll 1
    for (uint32_t tile = plan.first_slot(); tile < plan.end_slot(); tile += STEPS * PLAN_THREADS) {
        const LaneSlots<STEPS> lane(plan.source, tile, plan.end_slot());
#pragma unroll
        for (int expert : lane.experts)
            if (window.holds(expert))
                atomicAdd(&counts[expert - window.first], 1u);
    }
    __syncthreads();
    const Scan<int> slots = exchange_counts(plan, int(counts[threadIdx.x]));
    if (int(threadIdx.x) >= window.size)
        return;
    plan.earlier_in_cluster() = slots.before;
    if (blockIdx.x % plan.cluster == 0)
        plan.table[blockIdx.x / plan.cluster * plan.source.local_experts + window.first +
                   threadIdx.x] = slots.total;
}

/* After plan_count, this starts only once the ids are ready, since that kernel has waited for them.
 * So the first tile is sorted while the counting goes on. */
template <int STEPS>
__global__ void __launch_bounds__(FILLING_THREADS, 1) plan_place(Plan plan) {
    if (!plan.table) {
        join_cluster(plan);
        await_earlier_kernels();
    }
    plan_block<STEPS>(plan);
    write_slot_offsets(plan);
}

/* Beside the slots, there may be many rows to pad or many tokens to find. */
int64_t work_of(const Plan &plan) {
    return most(plan.slots, most(plan.rows, plan.source.token_count));
}

bool needs_table(const Plan &plan, const gpu_device &device) {
    return work_of(plan) > most(gpu_cluster_limit(device) * PLAN_THREADS, USUAL_TILE) ||
           plan.source.local_experts > PLAN_WINDOW;
}

Grid grid_of(const Plan &plan, const gpu_device &device) {
    const int64_t work = work_of(plan);
    const unsigned largest = work > USUAL_TILE ? gpu_cluster_limit(device) : 1;
    if (!needs_table(plan, device))
        return {largest, largest};
    const int experts = most(plan.source.local_experts, 1),
              windows = ceil_div(experts, PLAN_WINDOW);
    /* Clusters take time too, so they are for tables that would not be small without. */
    const int64_t blocks = least(ceil_div(work, PLAN_THREADS), 2 * device.processors);
    const unsigned cluster = blocks * experts > SMALL_TABLE ? largest : 1;
    const int64_t few = least(SMALL_TABLE * cluster / experts, device.processors / windows);
    const int tile = work <= few * PLAN_THREADS ? PLAN_THREADS
                     : work <= few * USUAL_TILE ? USUAL_TILE
                                                : PLAN_TILE;
    const int64_t limit =
        least(LARGEST_TABLE / experts, 2 * device.processors / (cluster * windows));
    const int64_t clusters = most(least(ceil_div(work, tile * cluster), limit), 1);
    return {dim3(unsigned(clusters * cluster), windows), cluster};
}

int64_t accepts(void *device, const moe_op *op) {
    const Plan plan = plan_of(args_of<moe_plan_args>(op), device_of(device));
    const Grid grid = grid_of(plan, device_of(device));
    const int64_t rows = grid.blocks.x + grid.blocks.x / grid.cluster;
    const int64_t bytes = most(rows * plan.source.local_experts, 1) * int64_t(sizeof(int32_t));
    return needs_table(plan, device_of(device)) ? bytes : 0;
}

template <int STEPS>
moe_status run_in_steps(const moe_launch *launch, Plan plan, Grid grid) {
    const int threads =
        work_of(plan) > plan.slots || plan.table ? PLAN_THREADS : plan.threads(STEPS);
    if (plan.table) {
        const moe_status status =
            enqueue(launch, plan_count<STEPS>, grid, PLAN_THREADS, plan.inbox_bytes(), plan);
        if (status != MOE_OK)
            return status;
        return enqueue(launch, plan_place<STEPS>, grid.blocks, threads, plan.tile_bytes(STEPS),
                       plan);
    }
    plan.inbox_offset = int(plan.tile_bytes(STEPS));
    return enqueue(launch, plan_place<STEPS>, grid, threads, plan.inbox_offset + plan.inbox_bytes(),
                   plan);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    Plan plan = plan_of(args_of<moe_plan_args>(op), device_of(launch));
    const Grid grid = grid_of(plan, device_of(launch));
    plan.cluster = int(grid.cluster);
    plan.slots_per_block =
        int(least(ceil_div(int64_t(plan.slots), grid.blocks.x * WARP) * WARP, INT32_MAX));
    if (needs_table(plan, device_of(launch)))
        plan.table = static_cast<int32_t *>(moe_address(launch->scratch));
    if (plan.slots_per_block <= PLAN_THREADS)
        return run_in_steps<1>(launch, plan, grid);
    if (plan.slots_per_block <= USUAL_TILE)
        return run_in_steps<USUAL_STEPS>(launch, plan, grid);
    return run_in_steps<PLAN_MAX_STEPS>(launch, plan, grid);
}

} // namespace

moe_kernel portable_plan = {"portable.counting", sizeof(moe_plan_args), accepts, run};

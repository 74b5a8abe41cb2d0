/* plan: one block if the work is small, and otherwise a launch that counts and one that places. */
#include "kernels.h"
#include "plan.cuh"

namespace {

/* Larger tiles are for blocks that have more slots. */
constexpr int USUAL_STEPS = 4, USUAL_TILE = USUAL_STEPS * PLAN_THREADS;

/* Small tiles are sorted sooner, but every block reads the whole table, which has a row for each.
 * So tiles are small only while the table is, and blocks take several to keep it within a limit. */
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

__global__ void __launch_bounds__(PLAN_THREADS) plan_count(Plan plan) {
    __shared__ uint32_t counts[PLAN_WINDOW];
    counts[threadIdx.x] = 0;
    __syncthreads();
    await_earlier_kernels();
    const Window window = plan.window();
#pragma unroll 1
    for (uint32_t tile = plan.first_slot(); tile < plan.end_slot(); tile += USUAL_TILE) {
        const LaneSlots<USUAL_STEPS> lane(plan.source, tile, plan.end_slot());
#pragma unroll
        for (int expert : lane.experts)
            if (window.holds(expert))
                atomicAdd(&counts[expert - window.first], 1u);
    }
    __syncthreads();
    if (int(threadIdx.x) < window.size)
        plan.table[blockIdx.x * plan.source.local_experts + window.first + threadIdx.x] =
            int(counts[threadIdx.x]);
}

/* After plan_count, this starts only once the ids are ready, since that kernel has waited for them.
 * So the first tile is sorted while the counting goes on. */
template <int STEPS>
__global__ void __launch_bounds__(FILLING_THREADS, 1) plan_place(Plan plan) {
    if (!plan.table)
        await_earlier_kernels();
    plan_block<STEPS>(plan, [&] {
        if (plan.table)
            await_earlier_kernels();
    });
    write_slot_offsets(plan);
}

/* Beside the slots, there may be many rows to pad or many tokens to find. */
int64_t work_of(const Plan &plan) {
    return most(plan.slots, most(plan.rows, plan.source.token_count));
}

bool needs_table(const Plan &plan) {
    return work_of(plan) > USUAL_TILE || plan.source.local_experts > PLAN_WINDOW;
}

dim3 grid_of(const Plan &plan, const gpu_device &device) {
    const int experts = most(plan.source.local_experts, 1),
              windows = ceil_div(experts, PLAN_WINDOW);
    const int64_t few = least(SMALL_TABLE / experts, device.processors);
    const int64_t work = work_of(plan);
    const int tile = work <= few * PLAN_THREADS ? PLAN_THREADS
                     : work <= few * USUAL_TILE ? USUAL_TILE
                                                : PLAN_TILE;
    const int64_t limit = least(LARGEST_TABLE / experts, 2 * device.processors);
    return {unsigned(most(least(ceil_div(work, tile), limit), 1)), unsigned(windows)};
}

int64_t accepts(void *device, const moe_op *op) {
    const Plan plan = plan_of(args_of<moe_plan_args>(op), device_of(device));
    const int64_t entries = int64_t(grid_of(plan, device_of(device)).x) * plan.source.local_experts;
    return needs_table(plan) ? most(entries, 1) * int64_t(sizeof(int32_t)) : 0;
}

template <int STEPS>
moe_status place(const moe_launch *launch, const Plan &plan, dim3 grid) {
    const int threads =
        work_of(plan) > plan.slots || plan.table ? PLAN_THREADS : plan.threads(STEPS);
    return enqueue(launch, plan_place<STEPS>, grid, threads, plan.shared_bytes(STEPS), plan);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    Plan plan = plan_of(args_of<moe_plan_args>(op), device_of(launch));
    dim3 grid = 1;
    if (needs_table(plan)) {
        grid = grid_of(plan, device_of(launch));
        plan.slots_per_block =
            int(least(ceil_div(int64_t(plan.slots), grid.x * WARP) * WARP, INT32_MAX));
        plan.table = static_cast<int32_t *>(moe_address(launch->scratch));
        const moe_status status = enqueue(launch, plan_count, grid, PLAN_THREADS, 0, plan);
        if (status != MOE_OK)
            return status;
    }
    if (plan.slots_per_block <= PLAN_THREADS)
        return place<1>(launch, plan, grid);
    if (plan.slots_per_block <= USUAL_TILE)
        return place<USUAL_STEPS>(launch, plan, grid);
    return place<PLAN_MAX_STEPS>(launch, plan, grid);
}

} // namespace

moe_kernel portable_plan = {"portable.counting", sizeof(moe_plan_args), accepts, run};

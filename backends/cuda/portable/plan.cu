/* plan: one block if the work is small, and otherwise a launch that counts and one that places. */
#include <math.h>

#include "kernels.h"
#include "plan.cuh"

namespace {

/* Up to here one block is done sooner than a second launch would be. */
constexpr int64_t ONE_BLOCK_WORK = 2048;

/* Every block reads the whole table. Reading this many entries costs as much as placing a slot. */
constexpr double ENTRIES_PER_SLOT = 16;

__global__ void __launch_bounds__(PLAN_THREADS) plan_count(Plan plan) {
    __shared__ int counts[PLAN_WINDOW];
    counts[threadIdx.x] = 0;
    __syncthreads();
    await_earlier_kernels();
    const Window window(plan, blockIdx.y);
    count_slots(plan, window, counts);
    __syncthreads();
    if (int(threadIdx.x) < window.size)
        plan.table[blockIdx.x * plan.local_experts + window.first + threadIdx.x] =
            counts[threadIdx.x];
}

__global__ void __launch_bounds__(PLAN_THREADS) plan_place(Plan plan) {
    await_earlier_kernels();
    plan_block(plan);
}

dim3 grid_of(const Plan &plan, const gpu_device &device) {
    const int64_t work = most(plan.slots, most(plan.rows, plan.token_count));
    const int experts = most(plan.local_experts, 1), windows = ceil_div(experts, PLAN_WINDOW);
    const auto balanced = int64_t(sqrt(ENTRIES_PER_SLOT * double(work) / experts));
    const int64_t blocks = least(least(balanced, work / PLAN_THREADS), device.processors);
    return {unsigned(work <= ONE_BLOCK_WORK ? 1 : most(blocks, 1)), unsigned(windows)};
}

int64_t table_bytes(const Plan &plan, dim3 grid) {
    return grid.x * grid.y == 1 ? 0 : int64_t(grid.x) * plan.local_experts * sizeof(int32_t);
}

int64_t accepts(void *device, const moe_op *op) {
    const Plan plan = plan_of(args_of<moe_plan_args>(op), device_of(device));
    return table_bytes(plan, grid_of(plan, device_of(device)));
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    Plan plan = plan_of(args_of<moe_plan_args>(op), device_of(launch));
    const dim3 grid = grid_of(plan, device_of(launch));
    plan.slots_per_warp = int(ceil_div(int64_t(plan.slots), grid.x * PLAN_THREADS) * WARP);
    if (table_bytes(plan, grid) > 0) {
        plan.table = static_cast<int32_t *>(moe_address(launch->scratch));
        const moe_status status = enqueue(launch, plan_count, grid, PLAN_THREADS, 0, plan);
        if (status != MOE_OK)
            return status;
    }
    return enqueue(launch, plan_place, grid, PLAN_THREADS, plan.shared_bytes(), plan);
}

} // namespace

moe_kernel portable_plan = {"portable.counting", sizeof(moe_plan_args), accepts, run};

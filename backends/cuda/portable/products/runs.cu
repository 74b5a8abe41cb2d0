/* Fills the tables of Runs from the offsets, in one block. */
#include "runs.cuh"

namespace {

constexpr int THREADS = 1024;

__global__ void __launch_bounds__(THREADS) tabulate_runs(Runs runs, uint32_t *fault) {
    await_earlier_kernels();
    runs.walk(fault, [&](int group, Range rows, Range own) {
        runs.first_row[group + 1] = rows.begin + rows.count;
        runs.first_run[group + 1] = own.begin + own.count;
    });
    if (threadIdx.x == 0)
        runs.first_row[0] = runs.first_run[0] = 0;
}

} // namespace

moe_status Runs::tabulate(const moe_launch *launch) {
    if (!grouped)
        return MOE_OK;
    first_row = static_cast<int32_t *>(moe_address(launch->scratch));
    first_run = first_row + experts + 3;
    return enqueue(launch, tabulate_runs, 1,
                   least(ceil_div(experts + 2, 2 * WARP) * 2 * WARP, THREADS), WALK_BYTES, *this,
                   device_of(launch).fault);
}

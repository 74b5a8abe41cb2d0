/* Fills the tables of Runs from the offsets, in one block. */
#include "runs.cuh"

namespace {

constexpr int THREADS = 1024;

__global__ void __launch_bounds__(THREADS) tabulate_runs(Runs runs, uint32_t *fault) {
    await_earlier_kernels();
    runs.walk_by_block(fault, [&](int group, Range rows, Range own) {
        if (group >= runs.experts + 2)
            return;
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
    place_tables(launch->scratch);
    return enqueue(launch, tabulate_runs, 1,
                   least(ceil_div(experts + 2, 2 * WARP) * 2 * WARP, THREADS), 0, *this,
                   device_of(launch).fault);
}

moe_status Runs::prepare(const moe_launch *launch, int64_t blocks) {
    /* In a walk's turns: what a block may wait for, and what a processor may work through. */
    constexpr int64_t LONGEST = 6, MOST_TURNS = 24;
    const int64_t turns = ceil_div(experts + 2, WARP);
    const bool walks =
        turns <= LONGEST && blocks * turns <= MOST_TURNS * device_of(launch).processors;
    return walks ? MOE_OK : tabulate(launch);
}

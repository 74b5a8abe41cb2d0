/* Fills the tables of Runs from the offsets, in one block, each thread taking consecutive groups.
 * An offset is clamped to 0..R, to the last and to those before it, so the products can trust the
 * tables. */
#include "runs.cuh"

namespace {

constexpr int THREADS = 256;

/* `join` over the values of the threads before this one, and 0. */
template <class Join>
DEVICE int join_earlier(int value, Join join) {
    __shared__ int joined[THREADS];
    const int thread = threadIdx.x;
    __syncthreads();
    joined[thread] = value;
    for (int step = 1; step < THREADS; step *= 2) {
        __syncthreads();
        value = join(value, thread >= step ? joined[thread - step] : 0);
        __syncthreads();
        joined[thread] = value;
    }
    __syncthreads();
    return thread > 0 ? joined[thread - 1] : 0;
}

__global__ void __launch_bounds__(THREADS) tabulate_runs(Runs runs, uint32_t *fault) {
    await_earlier_kernels();
    const int groups = runs.experts + 2, share = ceil_div(groups, THREADS);
    const int begin = least(int(threadIdx.x) * share, groups), end = least(begin + share, groups);
    const auto stated_end = [&](int group) {
        return group <= runs.experts ? runs.offsets[group] : runs.rows;
    };
    const auto limit = [&](int group) {
        return group <= runs.experts ? least(runs.offsets[runs.experts], runs.rows) : runs.rows;
    };

    int highest = 0;
    for (int group = begin; group < end; group++)
        highest = most(highest, least(stated_end(group), limit(group)));
    int row = join_earlier(highest, [](int a, int b) { return most(a, b); });

    int own_runs = 0;
    for (int group = begin; group < end; group++) {
        const int stated = stated_end(group), next = most(row, least(stated, limit(group)));
        if (next != stated)
            raise_fault(fault);
        if (runs.with_unowned || (group > 0 && group <= runs.experts))
            own_runs += int(ceil_div(unsigned(next - row), unsigned(runs.length)));
        runs.first_row[group + 1] = row = next;
        runs.first_run[group + 1] = own_runs;
    }

    const int earlier_runs = join_earlier(own_runs, [](int a, int b) { return a + b; });
    for (int group = begin; group < end; group++)
        runs.first_run[group + 1] += earlier_runs;
    if (threadIdx.x == 0)
        runs.first_row[0] = runs.first_run[0] = 0;
}

} // namespace

moe_status Runs::tabulate(const moe_launch *launch) {
    if (!grouped)
        return MOE_OK;
    first_row = static_cast<int32_t *>(moe_address(launch->scratch));
    first_run = first_row + experts + 3;
    return enqueue(launch, tabulate_runs, 1, THREADS, 0, *this, device_of(launch).fault);
}

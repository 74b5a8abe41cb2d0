/* The maps of a finished sort. One launch clears them. In a second, a thread takes one place of the
 * order, finds its expert by binary search, and writes its slot and row into the maps. */
#include "kernels.h"
#include "plans/sorted.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) plan_sorted_clear(Sort sort) {
    await_earlier_kernels();
    const uint32_t at = blockIdx.x * THREADS + threadIdx.x;
    if (at < uint32_t(sort.slots))
        sort.row_of_slot[at] = -1;
    sort.set_row(at, -1);
    if (at < uint32_t(sort.experts))
        sort.stretch_of(int(at)); /* which checks its ends */
}

__global__ void __launch_bounds__(THREADS) plan_sorted_place(Sort sort) {
    await_earlier_kernels();
    const uint32_t place = blockIdx.x * THREADS + threadIdx.x;
    if (place >= uint32_t(sort.slots))
        return;
    const int64_t entry = sort.order.get(place);
    const int expert = count_while(sort.experts, [&](int i) { return sort.ends.get(i) <= place; });
    const int row = sort.stretch_of(expert).row_at(int(place));
    const int slot = checked_index(row < 0 ? -1 : entry, sort.slots, sort.fault);
    if (slot < 0)
        return;
    sort.set_row(row, slot);
    if (atomicExch(&sort.row_of_slot[slot], row) != -1)
        raise_fault(sort.fault);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const Sort sort = sort_of(args_of<moe_plan_sorted_args>(op), device_of(launch));
    const auto cover = [&](void (*kernel)(Sort), int64_t count) {
        return enqueue(launch, kernel, unsigned(ceil_div(count, THREADS)), THREADS, 0, sort);
    };
    const moe_status status =
        cover(plan_sorted_clear, most(sort.slots, most(sort.rows, sort.experts)));
    return status == MOE_OK ? cover(plan_sorted_place, sort.slots) : status;
}

} // namespace

moe_kernel portable_plan_sorted = {"portable.scatter", sizeof(moe_plan_sorted_args), accepts_all,
                                   run};

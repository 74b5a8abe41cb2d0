/* The maps of a finished sort. One launch clears them. In a second, a thread takes one place of the
 * order, finds its expert by binary search, and writes its slot and row into the maps. */
#include "kernels.h"
#include "slots.cuh"

namespace {

constexpr int THREADS = 256;

struct Sort {
    AnyInts order, ends, row_ends;
    int32_t *row_of_slot, *slot_of_row, *token_of_row;
    int slots, top_k, rows, experts, capacity;
    uint32_t *fault;

    /* Run number `run`, given where each run ends. */
    DEVICE Span run_of(AnyInts run_ends, int run) const {
        const int64_t begin = run > 0 ? run_ends.get(run - 1) : 0, end = run_ends.get(run);
        if (begin >= 0 && begin <= end && end <= INT32_MAX)
            return {int(begin), int(end)};
        raise_fault(fault);
        return {0, 0};
    }

    DEVICE Span rows_of(int expert) const {
        return capacity ? Span{expert * capacity, (expert + 1) * capacity}
                        : run_of(row_ends, expert);
    }

    /* -1 for a place that gets no row. */
    DEVICE int row_at(int place) const {
        if (!ends.data)
            return place;
        const int expert = count_while(experts, [&](int i) { return ends.get(i) <= place; });
        if (expert == experts)
            return -1;
        const Span places = run_of(ends, expert), own = rows_of(expert);
        const int rank = place - places.begin;
        return places.holds(place) && rank < own.end - own.begin ? own.begin + rank : -1;
    }

    DEVICE void set_row(uint32_t row, int slot, int token) const {
        if (slot_of_row && row < uint32_t(rows))
            slot_of_row[row] = slot;
        if (token_of_row && row < uint32_t(rows))
            token_of_row[row] = token;
    }
};

__global__ void __launch_bounds__(THREADS) plan_sorted_clear(Sort sort) {
    await_earlier_kernels();
    const uint32_t at = blockIdx.x * THREADS + threadIdx.x;
    if (at < uint32_t(sort.slots))
        sort.row_of_slot[at] = -1;
    sort.set_row(at, -1, -1);
}

/* The first threads also check one expert's ends each. */
__global__ void __launch_bounds__(THREADS) plan_sorted_place(Sort sort) {
    await_earlier_kernels();
    const uint32_t place = blockIdx.x * THREADS + threadIdx.x;
    const bool exists = place < uint32_t(sort.slots);
    const int64_t entry = exists ? sort.order.get(place) : -1;
    const int row = exists ? sort.row_at(int(place)) : -1;
    if (place < uint32_t(sort.experts)) {
        sort.run_of(sort.ends, int(place));
        sort.rows_of(int(place));
    }
    const int slot = checked_index(row < 0 ? -1 : entry, sort.slots, sort.fault);
    if (slot < 0)
        return;
    sort.set_row(row, slot, slot / sort.top_k);
    if (atomicExch(&sort.row_of_slot[slot], row) != -1)
        raise_fault(sort.fault);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_plan_sorted_args>(op);
    const Sort sort = {ints_of(args.order),
                       ints_of(args.ends),
                       ints_of(args.row_ends),
                       data_of<int32_t>(args.row_of_slot),
                       data_of<int32_t>(args.slot_of_row),
                       data_of<int32_t>(args.token_of_row),
                       int(args.order.shape[0]),
                       int(args.row_of_slot.shape[1]),
                       int(most(moe_elements(&args.slot_of_row), moe_elements(&args.token_of_row))),
                       int(moe_elements(&args.ends)),
                       args.capacity,
                       device_of(launch).fault};
    const auto cover = [&](void (*kernel)(Sort), int64_t count) {
        return enqueue(launch, kernel, unsigned(ceil_div(count, THREADS)), THREADS, 0, sort);
    };
    const moe_status status = cover(plan_sorted_clear, most(sort.slots, sort.rows));
    return status == MOE_OK ? cover(plan_sorted_place, most(sort.slots, sort.experts)) : status;
}

} // namespace

moe_kernel portable_plan_sorted = {"portable.search", sizeof(moe_plan_sorted_args), accepts_all,
                                   run};

/* The maps of a finished sort: walk the experts, and hand each one's rows to its slots in turn. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

enum { PLACES_AHEAD = 16 };

/* Run number `run`, given where each run ends. */
static span run_of(const moe_launch *launch, const moe_tensor *ends, int64_t run) {
    const span found = {run > 0 ? load_int(ends, run - 1) : 0, load_int(ends, run)};
    if (found.begin >= 0 && found.begin <= found.end && found.end <= INT32_MAX)
        return found;
    raise_index_fault(launch);
    return (span){0, 0};
}

/* An expert's slots lie far apart, so once the map outgrows the cache each would wait for memory.
 */
static void prefetch_entry(const moe_plan_sorted_args *args, int64_t place) {
    const int64_t slots = args->order.shape[0];
    const int64_t slot = place < slots ? load_int(&args->order, place) : -1;
    if (slot >= 0 && slot < slots)
        __builtin_prefetch((const int32_t *)moe_address(args->row_of_slot.mem) + slot, 1);
}

static void hand_out(const moe_launch *launch, const moe_plan_sorted_args *args, span places,
                     span rows) {
    const int64_t slots = args->order.shape[0];
    for (int64_t place = places.begin, row = rows.begin;
         place < places.end && place < slots && row < rows.end; place++, row++) {
        prefetch_entry(args, place + PLACES_AHEAD);
        const int64_t slot = lookup(launch, &args->order, place, slots);
        if (slot < 0)
            continue;
        if (load_int(&args->row_of_slot, slot) >= 0)
            raise_index_fault(launch);
        store_int(&args->row_of_slot, slot, row);
        if (row < moe_elements(&args->slot_of_row))
            store_int(&args->slot_of_row, row, slot);
        if (row < moe_elements(&args->token_of_row))
            store_int(&args->token_of_row, row, slot / args->row_of_slot.shape[1]);
    }
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_sorted_args *args = (const moe_plan_sorted_args *)op;
    const span all = {0, args->order.shape[0]};
    fill_int(&args->row_of_slot, -1);
    fill_int(&args->slot_of_row, -1);
    fill_int(&args->token_of_row, -1);
    if (!moe_present(&args->ends))
        hand_out(launch, args, all, all);
    for (int64_t expert = 0; expert < moe_elements(&args->ends); expert++) {
        const span binned = {expert * args->capacity, (expert + 1) * args->capacity};
        hand_out(launch, args, run_of(launch, &args->ends, expert),
                 args->capacity ? binned : run_of(launch, &args->row_ends, expert));
    }
    return MOE_OK;
}

const moe_kernel cpu_plan_sorted = {"reference", sizeof(moe_plan_sorted_args), no_scratch, run};

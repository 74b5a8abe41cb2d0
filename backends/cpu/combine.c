/* out[t] = add[t] + the weighted sum of the rows of token t, for a tile of columns at a time. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static void combine_tile(const moe_launch *launch, const moe_combine_args *args, span owned,
                         int64_t rows, int64_t token, span slots, span columns) {
    double sums[TILE];
    load_run(&args->add, token, columns, sums, 1);
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        if (load_int(&args->row_of_slot, slot) >= rows)
            continue;
        const int64_t row = lookup(launch, &args->row_of_slot, slot, args->src.shape[0]);
        if (within(owned, row))
            add_run(&args->src, row, columns, load_or(&args->weights, slot, 1), sums);
        else if (row >= 0)
            raise_index_fault(launch);
    }
    store_run(&args->out, token, columns, sums);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_combine_args *args = (const moe_combine_args *)op;
    const span owned = bounded_rows(launch, &args->offsets, args->src.shape[0]);
    const int64_t rows = moe_present(&args->row_count) ? load_int(&args->row_count, 0) : INT64_MAX;
    const int64_t width = args->out.shape[1];
    span slots = {0, 0};
    for (int64_t token = 0; token < args->out.shape[0]; token++) {
        slots = token_slots(launch, &args->row_of_slot, &args->slot_offsets, token, slots);
        for (int64_t column = 0; column < width; column += TILE)
            combine_tile(launch, args, owned, rows, token, slots, tile_at(column, width));
    }
    return MOE_OK;
}

const moe_kernel cpu_combine = {"reference", sizeof(moe_combine_args), no_scratch, run};

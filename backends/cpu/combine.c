/* out[t] = add[t] + the weighted sum of the rows of token t. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_combine_args *args = (const moe_combine_args *)op;
    const moe_tensor *src = &args->src;
    const span owned = bounded_rows(launch, &args->offsets, src->shape[0]);
    const int64_t rows = moe_present(&args->row_count) ? load_int(&args->row_count, 0) : INT64_MAX;
    span slots = {0, 0};
    for (int64_t token = 0; token < args->out.shape[0]; token++) {
        slots = token_slots(launch, &args->row_of_slot, &args->slot_offsets, token, slots);
        for (int64_t column = 0; column < args->out.shape[1]; column++) {
            double sum = load_or(&args->add, cell(&args->add, token, column), 0);
            for (int64_t slot = slots.begin; slot < slots.end; slot++) {
                if (load_int(&args->row_of_slot, slot) >= rows)
                    continue;
                const int64_t row = lookup(launch, &args->row_of_slot, slot, src->shape[0]);
                if (within(owned, row))
                    sum += load_or(&args->weights, slot, 1) * load(src, cell(src, row, column));
                else if (row >= 0)
                    raise_index_fault(launch);
            }
            store(&args->out, cell(&args->out, token, column), sum);
        }
    }
    return MOE_OK;
}

const moe_kernel cpu_combine = {"reference", sizeof(moe_combine_args), no_scratch, run};

/* dweights[s] = dot(the slot's row of src, its token's row of dout). */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static double dot(const moe_combine_wgrad_args *args, int64_t row, int64_t token) {
    double sum = 0;
    for (int64_t column = 0; column < args->dout.shape[1]; column++)
        sum += load(&args->src, cell(&args->src, row, column)) *
               load(&args->dout, cell(&args->dout, token, column));
    return sum;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_combine_wgrad_args *args = (const moe_combine_wgrad_args *)op;
    for (int64_t slot = 0; slot < moe_elements(&args->dweights); slot++)
        store(&args->dweights, slot, 0);

    span slots = {0, 0};
    for (int64_t token = 0; token < args->dout.shape[0]; token++) {
        slots = token_slots(launch, &args->row_of_slot, &args->slot_offsets, token, slots);
        for (int64_t slot = slots.begin; slot < slots.end; slot++) {
            const int64_t row = lookup(launch, &args->row_of_slot, slot, args->src.shape[0]);
            if (row >= 0)
                store(&args->dweights, slot, dot(args, row, token));
        }
    }
    return MOE_OK;
}

const moe_kernel cpu_combine_wgrad = {"reference", sizeof(moe_combine_wgrad_args), no_scratch, run};

#include "launch.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_combine_wgrad_args *args = (const moe_combine_wgrad_args *)op;
    /* Ragged tokens differ in how many barriers they meet, so they cannot share a work-group. */
    const bool ragged = moe_present(&args->slot_offsets);
    const int32_t token_units = ragged ? 1 : (int32_t)ceil_div(args->row_of_slot.shape[1], 4);
    const opencl_call call = {
        "combine_wgrad",
        args->dout.shape[0] * token_units + ragged,
        {&args->src, &args->row_of_slot, &args->slot_offsets, &args->dout, &args->dweights},
        &token_units,
        sizeof token_units};
    return enqueue_teams(launch, &call, ragged ? WHOLE_GROUP : share_pieces(&args->dout, true));
}

const moe_kernel opencl_combine_wgrad = {"team.combine_wgrad", sizeof(moe_combine_wgrad_args),
                                         no_scratch, run};

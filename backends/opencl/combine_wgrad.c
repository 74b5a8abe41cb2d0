#include "launch.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_combine_wgrad_args *args = (const moe_combine_wgrad_args *)op;
    /* Ragged tokens differ in how many barriers they meet, so they cannot share a work-group. */
    const bool ragged = moe_present(&args->slot_offsets);
    const opencl_call call = {
        "combine_wgrad",
        args->dout.shape[0] + ragged,
        {&args->src, &args->row_of_slot, &args->slot_offsets, &args->dout, &args->dweights},
        NULL,
        0};
    return enqueue_teams(launch, &call, ragged ? WHOLE_GROUP : share_pieces(&args->dout, true));
}

const moe_kernel opencl_combine_wgrad = {"team.combine_wgrad", sizeof(moe_combine_wgrad_args),
                                         no_scratch, run};

#include "launch.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_combine_args *args = (const moe_combine_args *)op;
    const opencl_call call = {"combine",
                              args->out.shape[0],
                              {&args->src, &args->row_of_slot, &args->slot_offsets, &args->weights,
                               &args->add, &args->out, &args->offsets, &args->row_count},
                              NULL,
                              0};
    return enqueue_teams(launch, &call, share_pieces(&args->out, false));
}

const moe_kernel opencl_combine = {"team.combine", sizeof(moe_combine_args), no_scratch, run};

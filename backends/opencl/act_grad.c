#include "launch.h"

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return segments_bytes(&((const moe_act_grad_args *)op)->offsets);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_act_grad_args *args = (const moe_act_grad_args *)op;
    moe_tensor segments;
    const opencl_call call = {
        "act_grad",
        args->h.shape[0],
        {&args->h, &args->da, &args->scale, &segments, &args->dh, &args->scaled_a, &args->dscale},
        &args->activation,
        sizeof args->activation};
    const moe_status status = find_owned_rows(launch, &args->offsets, call.units, &segments);
    return status ? status : enqueue_teams(launch, &call, share_pieces(&args->da, true));
}

const moe_kernel opencl_act_grad = {"team.act_grad", sizeof(moe_act_grad_args), accepts, run};

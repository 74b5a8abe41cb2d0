#include "launch.h"

enum { EXPERTS_PER_LANE = 4 * PIECE };

/* A double for each logit, if a token has more slots than one window. */
static moe_tensor take_sums(moe_mem *scratch, const moe_route_grad_args *args) {
    if (args->ids.shape[1] <= SLOT_WINDOW)
        return (moe_tensor){0};
    return take_scratch(scratch, MOE_I64, args->dlogits.shape[0], args->dlogits.shape[1]);
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    moe_mem scratch = {0};
    take_sums(&scratch, (const moe_route_grad_args *)op);
    return (int64_t)scratch.offset;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_route_grad_args *args = (const moe_route_grad_args *)op;
    moe_mem scratch = launch->scratch;
    const moe_tensor sums = take_sums(&scratch, args);
    const opencl_call call = {"route_grad",
                              args->dlogits.shape[0],
                              {&args->logits, &args->ids, &args->dweights, &args->add,
                               &args->dlogits, &args->weights, &sums},
                              &args->routing,
                              sizeof args->routing};
    return enqueue_teams(launch, &call,
                         (opencl_share){args->dlogits.shape[1], EXPERTS_PER_LANE, true});
}

const moe_kernel opencl_route_grad = {"team.route_grad", sizeof(moe_route_grad_args), accepts, run};

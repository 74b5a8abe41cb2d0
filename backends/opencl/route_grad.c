#include "launch.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_route_grad_args *args = (const moe_route_grad_args *)op;
    const opencl_call call = {
        "route_grad",
        args->dlogits.shape[0],
        {&args->logits, &args->ids, &args->dweights, &args->add, &args->dlogits, &args->weights},
        &args->routing,
        sizeof args->routing};
    return enqueue(launch, &call);
}

const moe_kernel opencl_route_grad = {"team.route_grad", sizeof(moe_route_grad_args), no_scratch,
                                      run};

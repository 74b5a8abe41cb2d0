/* From tokens to a plan, and back. */
#include "recipes.h"

void router_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_router_args *args = &call->router;
    if (moe_present(&args->x)) {
        STEP(walk, matmul, MOE_OP_MATMUL, .x = args->x, .w = args->router,
             .bias = args->router_bias, .out = args->logits);
        /* The rest is a router too, which a backend may do in one kernel. */
        moe_any_args rest = {.router = *args};
        rest.router.x = rest.router.router = rest.router.router_bias = (moe_tensor){0};
        walk_step(walk, &rest);
        return;
    }
    STEP(walk, route, MOE_OP_ROUTE, .routing = args->routing, .logits = args->logits,
         .bias = args->bias, .ids = args->ids, .weights = args->weights);
    STEP(walk, plan, MOE_OP_PLAN, .ids = args->ids, .expert_map = args->expert_map,
         .maps = args->maps);
}

void router_grad_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_router_grad_args *args = &call->router_grad;
    const moe_tensor dlogits =
        walk_rows(walk, args->x.dtype, args->x.shape[0], args->router.shape[0]);

    STEP(walk, route_grad, MOE_OP_ROUTE_GRAD, .routing = args->routing, .logits = args->logits,
         .ids = args->ids, .dweights = args->dweights, .add = args->dlogits, .dlogits = dlogits,
         .weights = args->weights);
    STEP(walk, matmul_wgrad, MOE_OP_MATMUL_WGRAD, .accumulate = args->accumulate, .g = dlogits,
         .x = args->x, .dw = args->drouter);
    STEP(walk, matmul_wgrad, MOE_OP_MATMUL_WGRAD, .accumulate = args->accumulate, .g = dlogits,
         .dbias = args->drouter_bias);
    if (moe_present(&args->dx))
        STEP(walk, matmul, MOE_OP_MATMUL, .x = dlogits, .w = moe_transposed(args->router),
             .out = args->dx);
}

/* A whole layer: the router and the experts. */
#include "recipes.h"

/* The caller's tensor if there is one, else workspace. */
static moe_tensor or_workspace(moe_walk *walk, moe_tensor given, int32_t dtype, int64_t rows,
                               int64_t columns) {
    return moe_present(&given) ? given : walk_matrix(walk, dtype, rows, columns);
}

void layer_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_layer_args *args = &call->layer;
    const int64_t tokens = args->x.shape[0];
    const int64_t top_k = args->routing.top_k;
    const moe_tensor ids = or_workspace(walk, args->ids, MOE_I32, tokens, top_k);
    const moe_tensor weights = or_workspace(walk, args->weights, MOE_F32, tokens, top_k);
    const moe_maps maps = complete_maps(walk, args->maps, &ids, tokens, args->params.w1.shape[0]);

    STEP(walk, router, MOE_OP_ROUTER, .routing = args->routing, .x = args->x,
         .router = args->router, .router_bias = args->router_bias, .bias = args->bias,
         .expert_map = args->expert_map,
         .logits = or_workspace(walk, args->logits, MOE_F32, tokens, args->router.shape[0]),
         .ids = ids, .weights = weights, .maps = maps);
    STEP(walk, experts, MOE_OP_EXPERTS, .activation = args->activation, .x = args->x,
         .weights = weights, .params = args->params, .maps = maps, .h = args->h, .out = args->out);
}

void layer_grad_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_layer_grad_args *args = &call->layer_grad;
    const bool through_router =
        moe_present(&args->dx) || moe_present(&args->drouter) || moe_present(&args->drouter_bias);
    moe_experts_grad_args experts = {
        .activation = args->activation,
        .accumulate = args->accumulate,
        .overwrite_h = args->overwrite_h,
        .x = args->x,
        .weights = args->weights,
        .params = args->params,
        .maps = args->maps,
        .h = args->h,
        .dout = args->dout,
        .dx = args->dx,
        .dparams = args->dparams,
    };
    if (through_router)
        experts.dweights = walk_matrix(walk, MOE_F32, args->x.shape[0], args->routing.top_k);

    const moe_tensor dh = down_grad(walk, &experts);
    if (through_router)
        STEP(walk, router_grad, MOE_OP_ROUTER_GRAD, .routing = args->routing,
             .accumulate = args->accumulate, .x = args->x, .router = args->router,
             .logits = args->logits, .ids = args->ids, .dweights = experts.dweights,
             .dlogits = args->dlogits, .dx = args->dx, .drouter = args->drouter,
             .drouter_bias = args->drouter_bias, .weights = args->weights);
    up_grad(walk, &experts, dh, args->dx);
}

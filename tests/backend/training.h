/* The backward call that belongs to a forward call, asking for every gradient. */
#ifndef MOE_TEST_TRAINING_H
#define MOE_TEST_TRAINING_H

#include "suite.h"

static inline moe_params params_like(const moe_params *params, int32_t dtype) {
    return (moe_params){like(params->w1, dtype), like(params->b1, dtype), like(params->w2, dtype),
                        like(params->b2, dtype)};
}

static inline moe_experts_grad_args experts_backward(const moe_experts_args *forward,
                                                     moe_tensor dout, int32_t gradient_dtype) {
    return (moe_experts_grad_args){OP(EXPERTS_GRAD),
                                   .activation = forward->activation,
                                   .x = forward->x,
                                   .weights = forward->weights,
                                   .params = forward->params,
                                   .maps = forward->maps,
                                   .h = forward->h,
                                   .dout = dout,
                                   .dx = like(forward->x, dout.dtype),
                                   .dweights = like(forward->weights, MOE_F32),
                                   .dparams = params_like(&forward->params, gradient_dtype)};
}

static inline moe_layer_grad_args layer_backward(const moe_layer_args *forward, moe_tensor dout,
                                                 int32_t gradient_dtype) {
    return (moe_layer_grad_args){OP(LAYER_GRAD),
                                 .routing = forward->routing,
                                 .activation = forward->activation,
                                 .x = forward->x,
                                 .router = forward->router,
                                 .params = forward->params,
                                 .logits = forward->logits,
                                 .ids = forward->ids,
                                 .weights = forward->weights,
                                 .maps = forward->maps,
                                 .h = forward->h,
                                 .dout = dout,
                                 .dx = like(forward->x, dout.dtype),
                                 .drouter = like(forward->router, gradient_dtype),
                                 .drouter_bias = like(forward->router_bias, gradient_dtype),
                                 .dparams = params_like(&forward->params, gradient_dtype)};
}

/* Makes a forward call keep what its backward call needs. */
static inline void keep_for_backward(moe_layer_args *args) {
    const int64_t tokens = args->x.shape[0];
    const int64_t rows = tokens * args->routing.top_k;
    args->logits = matrix(MOE_F32, tokens, args->router.shape[0]);
    if (!args->routing.replay)
        args->ids = matrix(MOE_I32, tokens, args->routing.top_k);
    args->weights = like(args->ids, MOE_F32);
    args->maps = new_maps(args->ids, tokens, args->params.w1.shape[0], rows);
    args->h = matrix(args->x.dtype, rows, args->params.w1.shape[1]);
}

#endif

/* A product and its activation, for backends that do not fuse them. */
#include "recipes.h"

void matmul_act_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_matmul_act_args *args = &call->matmul_act;
    const moe_tensor h = moe_present(&args->h)
                             ? args->h
                             : walk_rows(walk, args->a.dtype, args->a.shape[0], args->w.shape[1]);
    STEP(walk, matmul, MOE_OP_MATMUL, .skip_unowned = true, .x = args->x, .index = args->index,
         .offsets = args->offsets, .w = args->w, .bias = args->bias, .out = h);
    STEP(walk, act, MOE_OP_ACT, .activation = args->activation, .h = h, .offsets = args->offsets,
         .a = args->a);
}

void matmul_act_grad_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_matmul_act_grad_args *args = &call->matmul_act_grad;
    const moe_tensor da = walk_rows(walk, args->h.dtype, args->h.shape[0], args->w.shape[1]);
    STEP(walk, matmul, MOE_OP_MATMUL, .skip_unowned = true, .x = args->g, .index = args->index,
         .offsets = args->offsets, .w = args->w, .out = da);
    STEP(walk, act_grad, MOE_OP_ACT_GRAD, .activation = args->activation, .h = args->h, .da = da,
         .scale = args->scale, .offsets = args->offsets, .dh = args->dh, .scaled_a = args->scaled_a,
         .dscale = args->dscale);
}

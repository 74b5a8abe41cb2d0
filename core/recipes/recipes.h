/* The operations that are composed from smaller ones. Each gets a checked call. */
#ifndef MOE_CORE_RECIPES_H
#define MOE_CORE_RECIPES_H

#include "../walk.h"

void matmul_act_recipe(moe_walk *walk, const moe_any_args *call);
void matmul_act_grad_recipe(moe_walk *walk, const moe_any_args *call);
void router_recipe(moe_walk *walk, const moe_any_args *call);
void router_grad_recipe(moe_walk *walk, const moe_any_args *call);
void experts_recipe(moe_walk *walk, const moe_any_args *call);
void experts_grad_recipe(moe_walk *walk, const moe_any_args *call);
void layer_recipe(moe_walk *walk, const moe_any_args *call);
void layer_grad_recipe(moe_walk *walk, const moe_any_args *call);

/* `maps`, with workspace for those that the experts need and the caller did not ask for. */
moe_maps complete_maps(moe_walk *walk, moe_maps maps, const moe_tensor *ids, int64_t tokens,
                       int64_t experts);

/* The two halves of experts_grad, between which a layer takes its router's gradient. The first
 * gives dweights, dw2 and db2, and returns dh. The second gives dw1, db1, and dx plus `add`. */
moe_tensor down_grad(moe_walk *walk, const moe_experts_grad_args *args);
void up_grad(moe_walk *walk, const moe_experts_grad_args *args, moe_tensor dh, moe_tensor add);

/* Contiguous scalars as [n], or as [n,1]: rows of one element, for gather and combine to move. */
static inline moe_tensor flat(moe_tensor tensor) {
    return moe_vector(tensor.mem, tensor.dtype, moe_elements(&tensor));
}

static inline moe_tensor column(moe_tensor tensor) {
    return moe_matrix(tensor.mem, tensor.dtype, moe_elements(&tensor), 1);
}

/* 0 to length-1: a reordering of no chunks. */
static inline moe_tensor identity_map(moe_walk *walk, int64_t length) {
    const moe_tensor none = moe_vector((moe_mem){0}, MOE_I32, 0);
    const moe_tensor map = walk_vector(walk, MOE_I32, length);
    STEP(walk, plan_chunks, MOE_OP_PLAN_CHUNKS, .sizes = none, .order = none, .destination = map,
         .source = walk_vector(walk, MOE_I32, length));
    return map;
}

#endif

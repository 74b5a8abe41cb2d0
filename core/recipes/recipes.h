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

#endif

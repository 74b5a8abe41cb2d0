/* The experts' forward pass. Tokens are read through token_of_row, and never copied. */
#include "recipes.h"

moe_maps complete_maps(moe_walk *walk, moe_maps maps, const moe_tensor *ids, int64_t tokens,
                       int64_t experts) {
    const int64_t slots = moe_elements(ids);
    const bool ragged = ids->rank == 1;
    if (!moe_present(&maps.offsets))
        maps.offsets = walk_vector(walk, MOE_I32, experts + 1);
    if (!moe_present(&maps.row_of_slot))
        maps.row_of_slot = ragged ? walk_vector(walk, MOE_I32, slots)
                                  : walk_matrix(walk, MOE_I32, tokens, ids->shape[1]);
    if (!moe_present(&maps.token_of_row))
        maps.token_of_row = walk_vector(walk, MOE_I32, slots);
    if (ragged && !moe_present(&maps.slot_offsets))
        maps.slot_offsets = walk_vector(walk, MOE_I32, tokens + 1);
    return maps;
}

void experts_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_experts_args *args = &call->experts;
    const moe_params *params = &args->params;
    const int32_t dtype = args->x.dtype;
    const int64_t tokens = args->x.shape[0];

    moe_maps maps = args->maps;
    if (moe_present(&args->ids)) {
        maps = complete_maps(walk, maps, &args->ids, tokens, params->w1.shape[0]);
        STEP(walk, plan, MOE_OP_PLAN, .ids = args->ids, .tokens = args->tokens,
             .expert_map = args->expert_map, .maps = maps);
    }
    const bool grouped = !moe_present(&maps.token_of_row);
    const int64_t rows = grouped ? tokens : maps.token_of_row.shape[0];

    const moe_tensor a = walk_rows(walk, dtype, rows, params->w2.shape[2]);
    moe_any_args up = ARGS(matmul_act, MOE_OP_MATMUL_ACT, .activation = args->activation,
                           .x = args->x, .index = maps.token_of_row, .offsets = maps.offsets,
                           .w = params->w1, .bias = params->b1, .h = args->h, .a = a);

    const bool direct = grouped && !moe_present(&args->weights);
    const moe_tensor y = direct ? args->out : walk_rows(walk, dtype, rows, args->out.shape[1]);
    moe_any_args down =
        ARGS(matmul, MOE_OP_MATMUL, .skip_unowned = !direct, .x = a, .offsets = maps.offsets,
             .w = params->w2, .bias = params->b2, .out = y);
    walk_together(walk, &up, &down);
    if (!grouped)
        STEP(walk, combine, MOE_OP_COMBINE, .src = y, .row_of_slot = maps.row_of_slot,
             .slot_offsets = maps.slot_offsets, .weights = args->weights, .out = args->out,
             .offsets = maps.offsets);
    else if (!direct)
        STEP(walk, gather, MOE_OP_GATHER, .src = y, .weights = args->weights, .out = args->out,
             .offsets = maps.offsets);
}

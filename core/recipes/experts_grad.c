/* The experts' backward pass, from x, h and the routing alone. No forward product is repeated: with
 * g = dout[t] and da = w2^T g, a slot's weight s has the gradient dot(da, a) + dot(g, b2), and dw2
 * is the sum of g (s a)^T. */
#include "recipes.h"

static const moe_tensor ABSENT;

/* The most that a kernel asks of a tensor before it takes its fast path. */
enum { VECTOR_BYTES = 16 };

static bool is_grouped(const moe_experts_grad_args *args) {
    return !moe_present(&args->maps.token_of_row);
}

/* Each row's weight. */
static moe_tensor row_scale(moe_walk *walk, const moe_experts_grad_args *args) {
    if (!moe_present(&args->weights))
        return args->weights;
    if (is_grouped(args))
        return flat(args->weights);
    const moe_tensor scale = walk_vector(walk, MOE_F32, args->h.shape[0]);
    STEP(walk, gather, MOE_OP_GATHER, .src = column(args->weights), .index = args->maps.slot_of_row,
         .out = column(scale));
    return scale;
}

/* Brings dscale from row order to slot order, and adds b2's share. */
static void weights_grad(moe_walk *walk, const moe_experts_grad_args *args, moe_tensor dscale) {
    const moe_tensor *b2 = &args->params.b2;
    const int64_t rows = args->h.shape[0];
    const moe_tensor dweights = column(args->dweights);
    STEP(walk, gather, MOE_OP_GATHER, .src = column(dscale),
         .index = is_grouped(args) ? ABSENT : flat(args->maps.row_of_slot), .out = dweights);
    if (!moe_present(b2))
        return;

    const moe_tensor row_of_slot =
        is_grouped(args) ? identity_map(walk, rows) : args->maps.row_of_slot;
    moe_tensor b2_as_weight = moe_matrices(b2->mem, b2->dtype, b2->shape[0], 1, b2->shape[1]);
    b2_as_weight.stride[0] = b2->stride[0];
    STEP(walk, matmul, MOE_OP_MATMUL, .x = args->dout, .index = args->maps.token_of_row,
         .offsets = args->maps.offsets, .w = b2_as_weight, .out = column(dscale));
    STEP(walk, combine, MOE_OP_COMBINE, .src = column(dscale), .row_of_slot = column(row_of_slot),
         .add = dweights, .out = dweights);
}

/* Whether an output is one aligned block of at least `bytes`. Its elements are known to be
 * distinct, so it has no gaps if it spans no more than their number. */
static bool can_hold(const moe_walk *walk, const moe_tensor *output, int64_t bytes) {
    const int64_t span = span_of(output);
    return span == moe_elements(output) && span * moe_dtype_bytes(output->dtype) >= bytes &&
           gap_to_alignment(walk->device, output->mem, VECTOR_BYTES) == 0;
}

/* scaled_a is spent before dw1 and dx are written, so it lies in one of them if it can. */
static moe_tensor place_scaled_a(moe_walk *walk, const moe_experts_grad_args *args) {
    const int32_t dtype = args->h.dtype;
    const int64_t rows = args->h.shape[0];
    const int64_t width = args->params.w2.shape[2];
    const int64_t bytes = rows * width * moe_dtype_bytes(dtype);
    if (!args->accumulate && can_hold(walk, &args->dparams.w1, bytes))
        return moe_matrix(args->dparams.w1.mem, dtype, rows, width);
    if (can_hold(walk, &args->dx, bytes))
        return moe_matrix(args->dx.mem, dtype, rows, width);
    return walk_rows(walk, dtype, rows, width);
}

moe_tensor down_grad(moe_walk *walk, const moe_experts_grad_args *args) {
    const moe_maps *maps = &args->maps;
    const int64_t rows = args->h.shape[0];
    const moe_tensor dh =
        args->overwrite_h ? args->h : walk_rows(walk, args->h.dtype, rows, args->h.shape[1]);
    const uint64_t used = walk->used;

    const moe_tensor scale = row_scale(walk, args);
    moe_tensor scaled_a = {0};
    moe_tensor dscale = {0};
    if (moe_present(&args->dparams.w2))
        scaled_a = place_scaled_a(walk, args);
    if (moe_present(&args->dweights))
        dscale = walk_vector(walk, MOE_F32, rows);
    STEP(walk, matmul_act_grad, MOE_OP_MATMUL_ACT_GRAD, .activation = args->activation,
         .g = args->dout, .index = maps->token_of_row, .offsets = maps->offsets,
         .w = moe_transposed(args->params.w2), .h = args->h, .scale = scale, .dh = dh,
         .scaled_a = scaled_a, .dscale = dscale);
    if (moe_present(&args->dweights))
        weights_grad(walk, args, dscale);

    STEP(walk, matmul_wgrad, MOE_OP_MATMUL_WGRAD, .accumulate = args->accumulate, .g = args->dout,
         .g_index = maps->token_of_row, .x = scaled_a, .offsets = maps->offsets,
         .dw = args->dparams.w2);
    STEP(walk, matmul_wgrad, MOE_OP_MATMUL_WGRAD, .accumulate = args->accumulate, .g = args->dout,
         .g_index = maps->token_of_row, .offsets = maps->offsets, .scale = scale,
         .dbias = args->dparams.b2);
    walk->used = used;
    return dh;
}

void up_grad(moe_walk *walk, const moe_experts_grad_args *args, moe_tensor dh, moe_tensor add) {
    const moe_maps *maps = &args->maps;
    STEP(walk, matmul_wgrad, MOE_OP_MATMUL_WGRAD, .accumulate = args->accumulate, .g = dh,
         .offsets = maps->offsets, .dbias = args->dparams.b1);
    moe_any_args dw1 = ARGS(matmul_wgrad, MOE_OP_MATMUL_WGRAD, .accumulate = args->accumulate,
                            .g = dh, .x = args->x, .x_index = maps->token_of_row,
                            .offsets = maps->offsets, .dw = args->dparams.w1);

    const bool combines = moe_present(&args->dx) && !is_grouped(args);
    const moe_tensor dx_rows =
        combines ? walk_rows(walk, dh.dtype, dh.shape[0], args->dx.shape[1]) : args->dx;
    if (moe_present(&args->dx))
        STEP(walk, matmul, MOE_OP_MATMUL, .skip_unowned = combines, .x = dh,
             .offsets = maps->offsets, .w = moe_transposed(args->params.w1), .out = dx_rows);
    if (!combines) {
        walk_step(walk, &dw1);
        return;
    }
    moe_any_args dx = ARGS(combine, MOE_OP_COMBINE, .src = dx_rows,
                           .row_of_slot = maps->row_of_slot, .slot_offsets = maps->slot_offsets,
                           .add = add, .out = args->dx, .offsets = maps->offsets);
    walk_together(walk, &dw1, &dx);
}

void experts_grad_recipe(moe_walk *walk, const moe_any_args *call) {
    const moe_tensor dh = down_grad(walk, &call->experts_grad);
    up_grad(walk, &call->experts_grad, dh, ABSENT);
}

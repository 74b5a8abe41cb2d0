/* Whole recipes on hostile routing, with toy experts. */
#include "toy.h"
#include "training.h"

/* Inference, and then the forward pass of training. */
static void expect_forward(moe_experts_args *args, moe_status status, const double *out,
                           int64_t count) {
    for (int training = 0; training < 2; training++) {
        if (training) {
            const int64_t rows = moe_elements(&args->ids);
            args->maps = new_maps(args->ids, args->x.shape[0], args->params.w1.shape[0], rows);
            args->h = matrix(args->x.dtype, rows, args->params.w1.shape[1]);
            args->out = like(args->out, args->out.dtype);
        }
        while (next_kernel(&args->op, status))
            expect_values(HERE(out), args->out, 0, out, count);
    }
}

static moe_experts_grad_args backward_of_ones(const moe_experts_args *forward) {
    return experts_backward(forward, FILL(like(forward->x, forward->x.dtype), 1), MOE_F32);
}

START_TEST(skipped_slots_add_nothing_and_get_no_gradient) {
    const form shape = forms[_i % COUNT(forms)];
    const bool wild = _i >= COUNT(forms);
    moe_experts_args args =
        toy_experts(shape, 3, FILL(matrix(MOE_I64, 2, 2), 0, -1, -1, wild ? 3 + 5 : 3));
    args.weights = FILL(matrix(MOE_F32, 2, 2), 0.5, NAN, NAN, NAN);
    args.params.b2 = FILL(matrix(shape.dtype, 3, shape.width), 2, NAN, NAN);
    expect_forward(&args, wild ? MOE_INDEX_FAULT : MOE_OK, LIST(1.5, 0));

    moe_experts_grad_args back = backward_of_ones(&args);
    while (next_kernel(&back.op, MOE_OK)) {
        EXPECT(back.dx, 1, 0);
        EXPECT(back.dweights, 3 * shape.width, 0, 0, 0);
        EXPECT(back.dparams.w1, 0.5, 0, 0);
        EXPECT(back.dparams.w2, 0.5, 0, 0);
        EXPECT(back.dparams.b2, 0.5, 0, 0);
    }
}
END_TEST

START_TEST(an_expert_named_twice_counts_twice) {
    moe_experts_args args = toy_experts(forms[_i], 3, FILL(matrix(MOE_I32, 1, 2), 2, 2));
    args.weights = FILL(matrix(MOE_F32, 1, 2), 0.25, 0.75);
    expect_forward(&args, MOE_OK, LIST(3));

    moe_experts_grad_args back = backward_of_ones(&args);
    while (next_kernel(&back.op, MOE_OK)) {
        EXPECT(back.dx, 6);
        EXPECT(back.dweights, 3 * forms[_i].width);
        EXPECT(back.dparams.w2, 0, 0, 1);
    }
}
END_TEST

START_TEST(unsorted_tokens_are_reported_and_stray_nowhere) {
    moe_experts_args args = toy_experts(forms[_i], 2, VECTOR(MOE_I32, 1, 0, 1, 0, 1));
    args.tokens = VECTOR(MOE_I32, 0, 3, 1, 1000, 2);
    while (next_kernel(&args.op, MOE_INDEX_FAULT))
        for (int64_t at = 0; at < moe_elements(&args.out); at++)
            REQUIRE(isfinite(get(args.out, at)), "element %ld was not written", at);
}
END_TEST

START_TEST(grouped_rows_ignore_a_tail_of_nan) {
    const form shape = forms[_i];
    moe_experts_args args = toy_experts(shape, 2, vector(MOE_I32, 4));
    args.ids = (moe_tensor){0};
    FILL(args.x, 1, 1, NAN, NAN);
    args.maps.offsets = VECTOR(MOE_I32, 0, 1, 2);
    args.weights = VECTOR(MOE_F32, 3, 4, NAN, NAN);
    args.params.b2 = FILL(matrix(shape.dtype, 2, shape.width), 0);
    args.h = matrix(shape.dtype, 4, 2 * shape.width);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.out, 3, 8, 0, 0);

    moe_experts_grad_args back = backward_of_ones(&args);
    FILL(back.dout, 1, 1, NAN, NAN);
    while (next_kernel(&back.op, MOE_OK)) {
        EXPECT(back.dx, 6, 16, 0, 0);
        EXPECT(back.dweights, shape.width, 2 * shape.width, 0, 0);
        EXPECT(back.dparams.w1, 3, 8);
        EXPECT(back.dparams.w2, 3, 4);
        EXPECT(back.dparams.b2, 3, 4);
    }
}
END_TEST

/* Rows 1 and 2 have experts. Tokens 0 and 3 point before and after them. */
START_TEST(a_slot_that_points_at_an_unowned_row_is_reported_and_adds_nothing) {
    const form shape = forms[_i];
    moe_experts_args args = toy_experts(shape, 2, matrix(MOE_I32, 4, 1));
    args.ids = (moe_tensor){0};
    args.maps.offsets = VECTOR(MOE_I32, 1, 2, 3);
    args.maps.row_of_slot = FILL(matrix(MOE_I32, 4, 1), 0, 1, 2, 3);
    args.maps.slot_of_row = args.maps.token_of_row = VECTOR(MOE_I32, 0, 1, 2, 3);
    args.weights = FILL(matrix(MOE_F32, 4, 1), NAN, 3, 4, 5);
    args.params.b2 = FILL(matrix(shape.dtype, 2, shape.width), 0);
    args.h = matrix(shape.dtype, 4, 2 * shape.width);
    while (next_kernel(&args.op, MOE_INDEX_FAULT))
        EXPECT(args.out, 0, 3, 8, 0);

    moe_experts_grad_args back = backward_of_ones(&args);
    while (next_kernel(&back.op, MOE_INDEX_FAULT)) {
        EXPECT(back.dx, 0, 6, 16, 0);
        EXPECT(back.dweights, 0, shape.width, 2 * shape.width, 0);
        EXPECT(back.dparams.w1, 3, 8);
        EXPECT(back.dparams.w2, 3, 4);
    }
}
END_TEST

/* next_kernel fails if any output changes with what the workspace held. */
START_TEST(descending_offsets_bring_no_old_workspace_into_a_result) {
    const form shape = forms[_i];
    moe_experts_args args = toy_experts(shape, 2, vector(MOE_I32, 4));
    args.ids = (moe_tensor){0};
    args.maps.offsets = VECTOR(MOE_I32, 0, 4, 2);
    args.h = matrix(shape.dtype, 4, 2 * shape.width);
    while (next_kernel(&args.op, MOE_INDEX_FAULT))
        EXPECT(args.out, 1, 1, 0, 0);

    moe_experts_grad_args back = backward_of_ones(&args);
    while (next_kernel(&back.op, MOE_INDEX_FAULT)) {
        EXPECT(back.dx, 2, 2, 0, 0);
        EXPECT(back.dparams.w1, 2, 0);
        EXPECT(back.dparams.w2, 2, 0);
    }
}
END_TEST

START_TEST(the_workspace_is_enough_when_all_tokens_choose_two_experts) {
    const int64_t tokens = 1000 + _i;
    const moe_tensor ids = matrix(MOE_I32, tokens, 2);
    for (int64_t slot = 0; slot < 2 * tokens; slot++)
        set(ids, slot, slot % 2 ? 15 : 4);
    moe_experts_args args = toy_experts((form){MOE_BF16, 16}, 16, ids);
    expect_forward(&args, MOE_OK, LIST(21));
}
END_TEST

START_TEST(a_batch_of_65536_tokens_works) {
    const moe_tensor ids = FILL(matrix(MOE_I32, 65536, 1), 2, 0, 1, -1);
    moe_experts_args args = toy_experts((form){MOE_BF16, 8}, 3, ids);
    expect_forward(&args, MOE_OK, LIST(3, 1, 2, 0));

    moe_experts_grad_args back = backward_of_ones(&args);
    while (next_kernel(&back.op, MOE_OK)) {
        EXPECT(back.dx, 6, 2, 4, 0);
        EXPECT(back.dparams.w2, 16384);
    }
}
END_TEST

/* The logits are the router's biases, so every finite token takes experts 3 and 1, half each. */
static moe_layer_args toy_layer(form shape, int64_t tokens) {
    return (moe_layer_args){OP(LAYER),
                            .routing = {.top_k = 2, .score = MOE_SOFTMAX, .renormalize = 1},
                            .activation = {.function = MOE_RELU},
                            .x = FILL(matrix(shape.dtype, tokens, shape.width), 1),
                            .router = FILL(matrix(shape.dtype, 8, shape.width), 0),
                            .router_bias = FILL(vector(shape.dtype, 8), 0, 1, 0, 1, 0, 0, 0, 0),
                            .params = toy_params(shape, 8),
                            .out = matrix(shape.dtype, tokens, shape.width)};
}

START_TEST(nan_padding_stays_in_its_own_tokens) {
    moe_layer_args args = toy_layer(forms[_i], 4);
    FILL(args.x, 1, NAN, 1, -INFINITY);
    for (int training = 0; training < 2; training++) {
        if (training)
            keep_for_backward(&args);
        while (next_kernel(&args.op, MOE_OK))
            EXPECT_ROUNDED(args.out, 3, NAN, 3, NAN);
    }
    EXPECT(args.ids, 1, 3, 0, 1, 1, 3, 0, 1);

    moe_layer_grad_args back = layer_backward(&args, FILL(like(args.x, args.x.dtype), 1), MOE_F32);
    while (next_kernel(&back.op, MOE_OK)) {
        EXPECT_ROUNDED(back.dx, 6, NAN, 6, NAN);
        EXPECT_ROUNDED(slice(back.dparams.w2, 2, 3), 0, 1, 0);
    }
}
END_TEST

START_TEST(no_tokens_give_offsets_and_zero_gradients) {
    moe_layer_args args = toy_layer(forms[_i], 0);
    args.params.b1 = FILL(matrix(args.x.dtype, 8, 2 * forms[_i].width), 1);
    args.params.b2 = FILL(matrix(args.x.dtype, 8, forms[_i].width), 1);
    keep_for_backward(&args);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.maps.counts, 0);
        EXPECT(args.maps.offsets, 0);
    }

    moe_layer_grad_args back = layer_backward(&args, args.out, args.x.dtype);
    while (next_kernel(&back.op, MOE_OK)) {
        const moe_tensor gradients[] = {back.drouter,    back.drouter_bias, back.dparams.w1,
                                        back.dparams.b1, back.dparams.w2,   back.dparams.b2};
        for (int i = 0; i < COUNT(gradients); i++)
            EXPECT(gradients[i], 0);
    }
}
END_TEST

Suite *experts_suite(void) {
    Suite *suite = suite_create("experts");
    add_loop(suite, skipped_slots_add_nothing_and_get_no_gradient, 2 * COUNT(forms));
    add_loop(suite, an_expert_named_twice_counts_twice, COUNT(forms));
    add_loop(suite, unsorted_tokens_are_reported_and_stray_nowhere, COUNT(forms));
    add_loop(suite, grouped_rows_ignore_a_tail_of_nan, COUNT(forms));
    add_loop(suite, a_slot_that_points_at_an_unowned_row_is_reported_and_adds_nothing,
             COUNT(forms));
    add_loop(suite, descending_offsets_bring_no_old_workspace_into_a_result, COUNT(forms));
    add_tagged_test(suite, the_workspace_is_enough_when_all_tokens_choose_two_experts, 11, "long");
    add_tagged_test(suite, a_batch_of_65536_tokens_works, 1, "long");
    add_loop(suite, nan_padding_stays_in_its_own_tokens, COUNT(forms));
    add_loop(suite, no_tokens_give_offsets_and_zero_gradients, COUNT(forms));
    return suite;
}

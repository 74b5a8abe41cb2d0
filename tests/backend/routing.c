/* route and route_grad. */
#include "suite.h"

static moe_route_args route(moe_tensor logits, moe_routing routing) {
    return (moe_route_args){OP(ROUTE), .routing = routing, .logits = logits,
                            .ids = matrix(MOE_I32, logits.shape[0], routing.top_k),
                            .weights = matrix(MOE_F32, logits.shape[0], routing.top_k)};
}

static moe_tensor one_token(const double *logits, int64_t experts) {
    return fill(matrix(MOE_F32, 1, experts), logits, experts);
}

START_TEST(non_finite_logits_give_distinct_ids_and_spare_other_tokens) {
    const moe_tensor logits = matrix(forms[_i].dtype, 5, 5);
    FILL(slice(logits, 0, 2), NAN, -INFINITY);
    FILL(slice(logits, 2, 1), NAN, 1, NAN, 3, 2);
    FILL(slice(logits, 3, 1), NAN, -INFINITY, NAN, NAN, INFINITY);
    FILL(slice(logits, 4, 1), -INFINITY, 1, -INFINITY, -INFINITY, 1);
    moe_route_args args = route(logits, (moe_routing){.top_k = 2});
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.ids, 0, 1, 0, 1, 3, 4, 4, 1, 1, 4);
        EXPECT_ROUNDED(slice(args.weights, 4, 1), 0.5);
    }
}
END_TEST

START_TEST(nan_logits_with_groups_give_the_lowest_ids) {
    moe_route_args args =
        route(FILL(matrix(MOE_F32, 1, 8), NAN),
              (moe_routing){.top_k = 3, .groups = 4, .keep_groups = 2, .group_score = _i});
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.ids, 0, 1, 2);
}
END_TEST

START_TEST(scores_that_underflow_still_rank) {
    moe_route_args args = route(one_token(LIST(0, -200, -150, -110)), (moe_routing){.top_k = 2});
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.ids, 0, 3);
        EXPECT_ROUNDED(args.weights, 1, 0);
    }
}
END_TEST

START_TEST(logits_that_would_overflow_are_shifted) {
    moe_route_args args = route(one_token(LIST(1000, 1001, -1000)), (moe_routing){.top_k = 2});
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROUNDED(args.weights, 0.7310585786, 0.2689414214);
}
END_TEST

START_TEST(ties_go_to_the_lowest_ids) {
    const moe_tensor logits = FILL(matrix(forms[_i].dtype, 1, 384), 0);
    set(logits, 0, -0.0);
    set(logits, 2, -0.0);
    moe_route_args args = route(logits, (moe_routing){.top_k = 8});
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.ids, 0, 1, 2, 3, 4, 5, 6, 7);
        EXPECT_ROUNDED(args.weights, 1.0 / 384);
    }
}
END_TEST

START_TEST(bf16_logits_are_scored_in_f32) {
    moe_route_args args =
        route(FILL(matrix(MOE_BF16, 1, 2), 7, 8), (moe_routing){.top_k = 1, .score = MOE_SIGMOID});
    if (_i)
        args.bias = VECTOR(MOE_F32, 0, 0);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.ids, 1);
        EXPECT_ROUNDED(args.weights, 0.9996646499);
    }
}
END_TEST

START_TEST(a_dropped_group_gives_nothing_even_against_negative_keys) {
    moe_route_args args =
        route(FILL(matrix(MOE_F32, 1, 4), 0),
              (moe_routing){.top_k = 2, .score = MOE_SIGMOID, .groups = 2, .keep_groups = 1});
    args.bias = VECTOR(MOE_F32, -3, -3, -9, -2);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.ids, 3, 2);
        EXPECT_ROUNDED(args.weights, 0.5);
    }
}
END_TEST

/* For the logits 2, -3, 1.25, 1.5. */
static const struct {
    moe_routing routing;
    double ids[2], weights[2];
} options[] = {
    {{.top_k = 2}, {0, 3}, {0.479470245, 0.290813404}},
    {{.top_k = 2, .score = MOE_SIGMOID}, {0, 3}, {0.880797078, 0.817574476}},
    {{.top_k = 2, .score = MOE_SQRT_SOFTPLUS}, {0, 3}, {1.45839913, 1.30438234}},
    {{.top_k = 2, .renormalize = 1}, {0, 3}, {0.622459331, 0.377540669}},
    {{.top_k = 2, .scale = 2}, {0, 3}, {0.958940489, 0.581626808}},
    {{.top_k = 2, .groups = 2, .keep_groups = 1}, {0, 1}, {0.479470245, 0.0032306451}},
    {{.top_k = 2, .groups = 2, .keep_groups = 1, .group_score = MOE_GROUP_TOP2},
     {3, 2},
     {0.290813404, 0.226485707}},
};

START_TEST(each_option_changes_the_answer) {
    moe_route_args args = route(one_token(LIST(2, -3, 1.25, 1.5)), options[_i].routing);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT_ARRAY(args.ids, options[_i].ids);
        EXPECT_ROUNDED(args.weights, options[_i].weights[0], options[_i].weights[1]);
    }
}
END_TEST

START_TEST(the_gap_between_rows_is_never_chosen) {
    const moe_tensor wide = FILL(matrix(forms[_i].dtype, 2, 4), 1, 2, 3, 99, 6, 5, 4, 99);
    moe_route_args args = route(narrowed(wide, 3), (moe_routing){.top_k = 2, .renormalize = 1});
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.ids, 2, 1, 0, 1);
        EXPECT_ROUNDED(args.weights, 0.7310585786, 0.2689414214, 0.7310585786, 0.2689414214);
    }
}
END_TEST

/* Logits fall off from each token's peak, and wrap around. */
static void expect_descent_from_peaks(int64_t tokens, int64_t experts, int32_t top_k,
                                      int64_t first_peak) {
    const moe_tensor logits = matrix(MOE_F32, tokens, experts);
    double *want = temporary(tokens * top_k * sizeof *want);
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t rank = 0; rank < experts; rank++) {
            const int64_t expert = (first_peak + token + rank) % experts;
            set(logits, token * experts + expert, (double)-rank / 64);
            if (rank < top_k)
                want[token * top_k + rank] = (double)expert;
        }
    moe_route_args args = route(logits, (moe_routing){.top_k = top_k});
    args.ids = like(args.ids, MOE_I64);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ARRAY(args.ids, want);
}

START_TEST(every_lane_can_win) {
    expect_descent_from_peaks(256, 256, 1, 0);
    expect_descent_from_peaks(65, 65, 2, 0);
}
END_TEST

static const struct {
    int64_t experts;
    int32_t top_k;
} sizes[] = {{1, 1},   {3, 3},    {32, 32},  {33, 33},  {60, 33},  {128, 8},  {129, 8},
             {512, 9}, {513, 22}, {1024, 2}, {1025, 2}, {2305, 6}, {65536, 2}};

START_TEST(any_number_of_experts_works) {
    expect_descent_from_peaks(3, sizes[_i].experts, sizes[_i].top_k, sizes[_i].experts - 1);
}
END_TEST

START_TEST(more_tokens_than_a_grid_axis_holds) { expect_descent_from_peaks(65537, 3, 2, 0); }
END_TEST

START_TEST(replay_weighs_the_given_ids) {
    moe_route_args args = route(FILL(matrix(MOE_F32, 2, 4), 0),
                                (moe_routing){.top_k = 3, .renormalize = 1, .replay = 1});
    FILL(args.ids, 2, 2, -1, _i ? 9 : 4, 1, -1);
    while (next_kernel(&args.op, _i ? MOE_INDEX_FAULT : MOE_OK))
        EXPECT_ROUNDED(args.weights, 0.5, 0.5, 0, 0, 1, 0);
}
END_TEST

START_TEST(the_gradient_counts_repeats_and_skips_missing_routes) {
    const bool wild = _i % 2;
    const bool softmax = _i / 2;
    moe_route_grad_args args = {
        OP(ROUTE_GRAD),
        .routing = {.top_k = 3, .score = softmax ? MOE_SOFTMAX : MOE_SIGMOID},
        .logits = FILL(matrix(MOE_F32, 2, 4), 0),
        .ids = FILL(matrix(MOE_I32, 2, 3), 2, -1, 2, 4, wild ? -7 : -1, wild ? 9 : 4),
        .dweights = FILL(matrix(MOE_F32, 2, 3), 4, NAN, 12, NAN, NAN, NAN),
        .add = FILL(matrix(MOE_F32, 2, 4), 10),
        .dlogits = matrix(MOE_BF16, 2, 4),
    };
    while (next_kernel(&args.op, wild ? MOE_INDEX_FAULT : MOE_OK))
        if (softmax)
            EXPECT(args.dlogits, 9, 9, 13, 9, 10, 10, 10, 10);
        else
            EXPECT(args.dlogits, 10, 10, 14, 10, 10, 10, 10, 10);
}
END_TEST

START_TEST(weights_can_stand_in_for_the_logits) {
    moe_route_grad_args args = {
        OP(ROUTE_GRAD),
        .routing = {.top_k = 2, .renormalize = 1, .scale = 2},
        .ids = FILL(matrix(MOE_I32, 1, 2), 3, 1),
        .weights = FILL(matrix(MOE_F32, 1, 2), 1.5, 0.5),
        .dweights = FILL(matrix(MOE_F32, 1, 2), 9, 1),
        .dlogits = matrix(MOE_F32, 1, 4),
    };
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROUNDED(args.dlogits, 0, -3, 0, 3);
}
END_TEST

START_TEST(slots_can_be_numbered_down_the_columns) {
    moe_route_args args = route(FILL(matrix(MOE_F32, 3, 4), 0), (moe_routing){.top_k = 2});
    args.slot_numbers = matrix(MOE_I32, 3, 2);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.slot_numbers, 0, 3, 1, 4, 2, 5);
}
END_TEST

START_TEST(the_gradient_of_a_vanishing_score_is_finite) {
    moe_route_grad_args args = {
        OP(ROUTE_GRAD),
        .routing = {.top_k = 2, .score = _i},
        .logits = one_token(LIST(1000, -1000)),
        .ids = FILL(matrix(MOE_I32, 1, 2), 0, 1),
        .dweights = FILL(matrix(MOE_F32, 1, 2), 1),
        .dlogits = matrix(MOE_F32, 1, 2),
    };
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROUNDED(args.dlogits, _i == MOE_SQRT_SOFTPLUS ? 0.0158113883 : 0, 0);
}
END_TEST

Suite *routing_suite(void) {
    Suite *suite = suite_create("routing");
    add_loop(suite, non_finite_logits_give_distinct_ids_and_spare_other_tokens, COUNT(forms));
    add_loop(suite, nan_logits_with_groups_give_the_lowest_ids, 2);
    add_test(suite, scores_that_underflow_still_rank);
    add_test(suite, logits_that_would_overflow_are_shifted);
    add_loop(suite, ties_go_to_the_lowest_ids, COUNT(forms));
    add_loop(suite, bf16_logits_are_scored_in_f32, 2);
    add_test(suite, a_dropped_group_gives_nothing_even_against_negative_keys);
    add_loop(suite, each_option_changes_the_answer, COUNT(options));
    add_loop(suite, the_gap_between_rows_is_never_chosen, COUNT(forms));
    add_test(suite, every_lane_can_win);
    add_test(suite, weights_can_stand_in_for_the_logits);
    add_test(suite, slots_can_be_numbered_down_the_columns);
    add_loop(suite, any_number_of_experts_works, COUNT(sizes));
    add_tagged_test(suite, more_tokens_than_a_grid_axis_holds, 1, "long");
    add_loop(suite, replay_weighs_the_given_ids, 2);
    add_loop(suite, the_gradient_counts_repeats_and_skips_missing_routes, 4);
    add_loop(suite, the_gradient_of_a_vanishing_score_is_finite, 3);
    return suite;
}

/* The cases and data that the harness makes. */
#include "shell.h"

#include "harness/inputs.h"
#include "harness/judge.h"
#include "harness/table.h"

#include <math.h>
#include <stdlib.h>

static call *call_of(const char *line) {
    test_case spec;
    ck_assert_msg(case_parse(line, &spec), "%s", failure());
    return call_create(&spec, NULL, NULL);
}

static const struct {
    double value;
    int32_t dtype;
    uint16_t bits;
} roundings[] = {{1 + 0x1p-11, MOE_F16, 0x3c00}, {1 + 0x3p-11, MOE_F16, 0x3c02},
                 {-0x1p-24, MOE_F16, 0x8001},    {65519, MOE_F16, 0x7bff},
                 {65520, MOE_F16, 0x7c00},       {257, MOE_BF16, 0x4380},
                 {259, MOE_BF16, 0x4382},        {-INFINITY, MOE_BF16, 0xff80}};

START_TEST(halves_round_to_even) {
    uint16_t bits = 0;
    const moe_tensor one = moe_vector(moe_pointer(&bits), roundings[_i].dtype, 1);
    store_value(&one, 0, 0, roundings[_i].value);
    ck_assert_uint_eq(bits, roundings[_i].bits);
    store_value(&one, 0, 0, load_value(&one, 0, 0));
    ck_assert_uint_eq(bits, roundings[_i].bits);
}

START_TEST(a_family_deals_every_choice) {
    static const family families[] = {{4, "{act I={1|2}|plan {E=3|T={8..8}}}"}, {0, NULL}};
    case_list cases = {0};
    text all = {0};
    list_families(&cases, families, ~0U);
    for (int64_t i = 0; i < cases.count; i++)
        append(&all, "%s\n", cases.lines[i]);
    expect_text(all.chars, "act I=1 seed=");
    expect_text(all.chars, "act I=2 seed=");
    expect_text(all.chars, "plan E=3 seed=");
    expect_text(all.chars, "plan T=8 seed=");
    list_free(&cases);
}

START_TEST(counts_give_exact_groups) {
    call *made = call_of("matmul counts=3,0,130,1 K=2 T=70 lead=2");
    const int32_t offsets[] = {2, 3, 3, 133, 134};
    ck_assert_int_eq(made->plan.rows, 140);
    ck_assert_mem_eq(made->plan.offsets, offsets, sizeof offsets);
    call_destroy(made);
}

START_TEST(counts_fit_where_a_token_has_one_slot) {
    call *made = call_of(_i ? "plan_chunks counts=40,50" : "experts grouped=1 counts=40,50");
    ck_assert_int_eq(made->spec.tokens, 90);
    ck_assert_int_eq(made->plan.offsets[2], 90);
    call_destroy(made);
}

START_TEST(only_good_ends_give_a_result_to_compare) {
    call *made = call_of(_i ? "plan_sorted capacity=3 bad=index" : "plan_sorted capacity=3");
    ck_assert_int_eq(has_defined_result(made), !_i);
    call_destroy(made);
}

/* Expert 0 would take more than every token, so the others share what it cannot. */
START_TEST(loads_are_followed) {
    const double loads[] = {100, 0, 10, 30};
    const double shares[] = {1, 0, 0.25, 0.75};
    test_case spec;
    ck_assert(case_parse("plan T=20000 E=4 K=2", &spec));
    spec.loads = loads;
    routing plan = routing_make(&spec, NULL, NULL);
    for (int expert = 0; expert < 4; expert++)
        ck_assert_double_eq_tol(plan.counts[expert] / 20000.0, shares[expert], 0.01);
    routing_free(&plan);
}

START_TEST(loads_are_followed_among_many_experts) {
    static double loads[4096] = {[7] = 1, [2000] = 3};
    test_case spec;
    ck_assert(case_parse("plan T=20000 E=4096 K=1", &spec));
    spec.loads = loads;
    routing plan = routing_make(&spec, NULL, NULL);
    ck_assert_int_eq(plan.counts[7] + plan.counts[2000], 20000);
    ck_assert_double_eq_tol(plan.counts[7] / 20000.0, 0.25, 0.01);
    routing_free(&plan);
}

START_TEST(near_ties_are_found_and_replaced) {
    call *made = call_of("route dtype=f32 T=400 E=256 K=8 score=sigmoid +bias");
    char *image = allocate((size_t)made->image_bytes, 1);
    bool marked[400];
    ck_assert(fill_inputs(made, image) && find_near_ties(made, image, marked));
    const moe_tensor logits = view(call_operand(made, "logits"), image);
    const moe_tensor bias = view(call_operand(made, "bias"), image);
    int before = 0;
    for (int token = 0; token < 400; token++)
        before += marked[token];
    ck_assert_int_lt(before, 8); /* a replacement meets other nudges than its original did */

    for (int expert = 0; expert < 2; expert++) {
        store_value(&bias, expert, 0, 0.5);
        store_value(&logits, 7, expert, 2 + expert * 1e-6);
    }
    ck_assert(find_near_ties(made, image, marked));
    ck_assert(marked[7]);
    free(image);
    call_destroy(made);
}

Suite *generation_suite(void) {
    Suite *suite = suite_create("generation");
    add_in_folder(suite, halves_round_to_even, COUNT_OF(roundings));
    add_in_folder(suite, a_family_deals_every_choice, 1);
    add_in_folder(suite, counts_give_exact_groups, 1);
    add_in_folder(suite, counts_fit_where_a_token_has_one_slot, 2);
    add_in_folder(suite, only_good_ends_give_a_result_to_compare, 2);
    add_in_folder(suite, loads_are_followed, 1);
    add_in_folder(suite, loads_are_followed_among_many_experts, 1);
    add_in_folder(suite, near_ties_are_found_and_replaced, 1);
    return suite;
}

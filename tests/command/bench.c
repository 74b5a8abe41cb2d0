/* moe bench: what it verifies and what it counts. No test here judges a time. */
#include "shell.h"

#include "harness/loads.h"

#define SMALL " --shape 40,48,24,8,2 --window 0"

static const char *const variations[] = {
    "forward backward inference --steps",
    "route route_grad plan plan_chunks router router_grad",
    "'plan_sorted align=8' 'plan L=2 keep_unrouted=1 +offsets_copy' 'route +slot_numbers'",
    "'backward -logits'",
    "gather combine combine_wgrad act act_grad",
    "matmul matmul_wgrad matmul_act matmul_act_grad experts experts_grad --routing skewed",
    "matmul matmul_wgrad --set '-offsets'",
    "gather combine --set 'capacity=7' --dtype f16",
    "gather combine experts_grad --set 'align=16 unrouted=30'",
    "experts experts_grad --set 'ragged=1 L=5'",
    "experts experts_grad --set 'grouped=1 gate_layout=none activation=relu2'",
    "backward --set 'accumulate=1 wide=1 +b1 +b2 pad=3 shift=1'",
    "backward --set 'transposed=1 gate_layout=interleaved'",
    "'forward H=16 I=8 T=9' 'backward H=16 I=8 T=9' --model gpt-oss,deepseek-v3",
};

START_TEST(right_results_are_verified) {
    expect_text(shell(0, "moe bench %s" SMALL, variations[_i]), "verified, repeats");
}

static const char *const damages[][3] = {
    {"matmul", "coarse", "among the results of token"},
    {"inference", "zeros", "out[0,"},
    {"backward", "gradient", "among the sampled gradients"},
    {"forward", "map", "element 2 of maps.slot_of_row"},
    {"matmul", "drifting", "two runs give different bits"},
};

START_TEST(wrong_results_are_not_timed) {
    const char *output =
        shell(1, "MOE_BACKEND=wrong moe bench %s --dtype f32 --kernel wrong.%s" SMALL,
              damages[_i][0], damages[_i][1]);
    expect_text(output, damages[_i][2]);
    ck_assert_ptr_null(strstr(output, " us "));
}

static double number(json_t *report, const char *path) {
    return json_number_value(member(report, path));
}

START_TEST(work_and_memory_are_counted) {
    const double flops = 6.0 * 40 * 2 * 48 * 24;
    const double kept =
        2 * 40 * 48 + 4 * 80 * 24 + 4 * 40 * 8 + 5 * 4 * 80 + 4 * 9; /* x, h, logits, routing */
    json_t *report = shell_json(0, "moe bench --routing hot" SMALL);
    ck_assert_double_eq_tol(number(report, "results/0/tflops") *
                                number(report, "results/0/microseconds") * 1e6,
                            flops, flops / 1e4);
    ck_assert_double_eq_tol(number(report, "results/1/tflops") *
                                number(report, "results/1/microseconds") * 1e6,
                            2 * flops, flops / 1e4);
    ck_assert_double_eq(number(report, "results/0/kept_bytes"), kept);
    ck_assert_double_ge(number(report, "results/0/skew"), 3.9);
    ck_assert_str_eq(json_string_value(member(report, "results/0/steps/1/operation")), "route");
    json_decref(report);
}

static const char *const same_loads[] = {
    "5 0 12",
    "\xef\xbb\xbf"
    "5\r\n0\r\n\r\n12\r\n",
    "\"5\";\"0\";\"12.0\";",
    " [5, 0, 1.2e1]",
    "{\"layers\": [0, 7, 15], \"a\": {\"E\": 2, \"counts\": [[1, 1]]}, \"b\": {\"counts\": [[5, 0, "
    "12], [1, 1, 1]]}}",
};

START_TEST(loads_are_read_however_written) {
    double loads[3];
    text source = {0};
    write_text("loads", same_loads[_i]);
    ck_assert_msg(read_loads("loads", NULL, 3, loads, &source), "%s", failure());
    ck_assert(loads[0] == 5 && loads[1] == 0 && loads[2] == 12);
}

static const char *const bad_loads[][2] = {
    {"", "found no list of numbers"},
    {"1,000 2,000 3,000", "expected 3 counts, one for each expert, but found 6 in the file"},
    {"1,200\n30\n0", "a comma ends a count"},
    {"1.234 5 6", "expert 0 is not a whole number"},
    {"120\n9.000\n6", "line 2: '9.000' may or may not be in thousands"},
    {"1 -2 3", "expert 1 is not a whole number"},
    {"[1, 2, null]", "expert 2 is not a whole number"},
    {"0 0 0", "every count is 0"},
    {"1\nnan\n3", "line 2: expected a count, got 'nan'"},
    {"count\n1\n2\n3", "line 1: expected a count, got 'count'"},
    {"{\"a\": [1, 2,\n", "line 2"},
};

START_TEST(bad_loads_are_refused_by_cause) {
    double loads[3];
    text source = {0};
    write_text("loads", bad_loads[_i][0]);
    ck_assert(!read_loads("loads", NULL, 3, loads, &source));
    expect_text(failure(), bad_loads[_i][1]);
}

START_TEST(selected_loads_steer_the_layer) {
    write_text("loads", "{\"even\": [1,1,1,1,1,1,1,1], \"two\": [0,9,0,0,0,0,9,0]}");
    const char *output = shell(0, "moe bench forward --loads loads --select two" SMALL);
    expect_text(output, "with loads /two");
    expect_text(output, "busiest expert 4.0x");
}

Suite *bench_suite(void) {
    Suite *suite = suite_create("bench");
    add_in_folder(suite, right_results_are_verified, COUNT_OF(variations));
    add_in_folder(suite, wrong_results_are_not_timed, COUNT_OF(damages));
    add_in_folder(suite, work_and_memory_are_counted, 1);
    add_in_folder(suite, loads_are_read_however_written, COUNT_OF(same_loads));
    add_in_folder(suite, bad_loads_are_refused_by_cause, COUNT_OF(bad_loads));
    add_in_folder(suite, selected_loads_steer_the_layer, 1);
    return suite;
}

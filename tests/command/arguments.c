/* Help, devices, and what the command says to bad arguments. */
#include "shell.h"

static const char *const commands[] = {"devices", "run", "check", "bench"};

START_TEST(every_command_has_help) {
    expect_text(shell(0, "moe --help"), commands[_i]);
    expect_text(shell(0, "moe %s --help", commands[_i]), "--json");
}

static const char *const mistakes[][2] = {
    {"moe", "usage: moe COMMAND"},
    {"moe test", "unknown command 'test'"},
    {"moe devices cuda", "takes no arguments"},
    {"moe devices --version", "unknown option '--version'"},
    {"moe devices >/dev/full", "cannot write the output"},
    {"MOE_BACKEND=absent moe devices", "absent"},
    {"MOE_BACKEND=absent moe check", "absent"},
    {"MOE_BACKEND=absent moe bench", "absent"},
    {"MOE_BACKEND=absent moe run x", "absent"},
    {"moe run", "needs a case file"},
    {"moe run -x a", "unknown option '-x'"},
    {"moe run a -o", "-o needs a value"},
    {"moe run a b -o c", "one case"},
    {"moe run missing", "missing: No such file"},
    {"moe run .", "not a regular file"},
    {"moe check --op gemm", "unknown operation 'gemm'"},
    {"moe check --kernel fast", "no kernel or family 'fast'"},
    {"moe check --random 0", "--random: expected a whole number"},
    {"moe check --against absent", "absent"},
    {"moe check --record a/b", "cannot create a/b"},
    {"moe check matmul --op route", "do not go with"},
    {"moe check ''", "unknown operation ''"},
    {"moe check 'matmul H=0'", "H: expected a whole number from 1"},
    {"moe check 'matmul H=8x'", "got '8x'"},
    {"moe check 'matmul Z=8'", "unknown option 'Z'"},
    {"moe check 'matmul +b1'", "matmul has no operand 'b1'"},
    {"moe check 'matmul bias'", "expected option=value"},
    {"moe check 'matmul dtype=f64'", "expected one of f32 f16 bf16"},
    {"moe check 'plan T=2000000000 K=8'", "more than 2^31 - 1"},
    {"moe check 'matmul H=16000000 E=60000'", "too large"},
    {"moe check 'plan E=4 L=5'", "more than E"},
    {"moe check 'route K=9'", "case 'route K=9': route: top_k is 9"},
    {"moe check 'layer grouped=1'", "grouped is for experts"},
    {"moe check 'experts grouped=1 ragged=1'", "exclude each other"},
    {"moe bench 'route ragged=1'", "cannot be ragged"},
    {"moe bench 'router capacity=9'", "neither align nor capacity"},
    {"moe bench --model gpt-2", "unknown model 'gpt-2'; there are mixtral"},
    {"moe bench --shape 1,2,3,4", "expected five positive numbers"},
    {"moe bench --shape 1,2,3,4,1,1", "expected five positive numbers"},
    {"moe bench --shape 8,8,8,2,3", "top_k"},
    {"moe bench --tokens 8,", "--tokens"},
    {"moe bench --window soon", "--window"},
    {"moe bench --routing even", "expected one of uniform skewed hot"},
    {"moe bench --kernel fast", "fast"},
    {"moe bench --select c4", "--select needs --loads"},
    {"moe bench --loads missing", "missing: No such file"},
    {"moe bench 'route bad=index'", "not timed"},
};

START_TEST(a_mistake_is_named) { expect_text(shell(2, "%s", mistakes[_i][0]), mistakes[_i][1]); }

START_TEST(a_mistake_is_named_in_json) {
    json_t *report = shell_json(2, "moe check --op gemm");
    expect_text(json_string_value(member(report, "error")), "unknown operation 'gemm'");
    json_decref(report);
}

START_TEST(devices_lists_plugins_and_kernels) {
    const char *output = shell(0, "moe devices --kernels");
    expect_text(output, "wrong:0");
    expect_text(output, "wrong.zeros");
    expect_text(output, "selected: cpu:0");
    json_t *report = shell_json(0, "MOE_BACKEND=absent,cpu moe devices");
    ck_assert_str_eq(json_string_value(member(report, "selected/backend")), "cpu");
    ck_assert_uint_ge(json_array_size(member(report, "devices")), 5);
    json_decref(report);
}

Suite *arguments_suite(void) {
    Suite *suite = suite_create("arguments");
    add_in_folder(suite, every_command_has_help, COUNT_OF(commands));
    add_in_folder(suite, a_mistake_is_named, COUNT_OF(mistakes));
    add_in_folder(suite, a_mistake_is_named_in_json, 1);
    add_in_folder(suite, devices_lists_plugins_and_kernels, 1);
    return suite;
}

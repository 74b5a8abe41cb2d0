/* moe check must catch each kernel of wrong_plugin.c, and say what it did. */
#include "shell.h"

#define WRONG "MOE_BACKEND=wrong "

static const char *const damages[][3] = {
    {"zeros", "matmul", "wrong in 32 of 32 rows (0-31) and 16 of 16 columns (0-15)"},
    {"coarse", "matmul", "times the tolerance"},
    {"one_element", "matmul counts=2,30",
     "(row 3 of the 30 of expert 1); wrong in 1 of 32 rows (5) and 1 of 16 columns (3)"},
    {"past_end", "matmul", "at byte 2048 of output out, which spans 2048 bytes"},
    {"before_start", "matmul", "at byte -4 of output out"},
    {"input", "matmul", "of input x"},
    {"workspace", "matmul", "past the end of the workspace"},
    {"drifting", "matmul", "a second run"},
    {"silent", "matmul bad=index", "a bad index went unreported"},
    {"failing", "matmul", "the launch failed"},
    {"neighbour", "matmul_wgrad counts=2,30 values=nan", "dw[0,0,0] is"},
    {"not_quite_zero", "matmul_wgrad counts=0,32", "expected 0;"},
    {"map", "plan", "maps.slot_of_row[2]"},
    {"unwritten", "plan unrouted=50", "maps.token_of_row[31] is 2.13906214e+09, expected -1"},
    {"gradient", "layer_grad", "dparams.w2[0,0,"},
};

START_TEST(damage_is_found_and_described) {
    const char *const *damage = damages[_i];
    expect_text(shell(1, WRONG "moe check '%s dtype=f32' --kernel wrong.%s", damage[1], damage[0]),
                damage[2]);
    expect_text(shell(0, WRONG "moe check '%s dtype=f32' --kernel reference", damage[1]),
                " 0 failures");
}

START_TEST(every_kernel_runs_and_each_repro_works) {
    json_t *report = shell_json(1, WRONG "moe check 'plan unrouted=50' plan_chunks");
    ck_assert_int_eq(json_integer_value(member(report, "runs")), 5);
    ck_assert_int_eq(json_integer_value(member(report, "skips")), 2);
    ck_assert_uint_eq(json_array_size(member(report, "failures")), 2);
    expect_text(shell(1, WRONG "%s", json_string_value(member(report, "failures/1/repro"))),
                json_string_value(member(report, "failures/1/message")));
    json_decref(report);
}

START_TEST(a_crash_names_its_case) {
    expect_text(
        shell(134, "ulimit -c 0; " WRONG "moe check 'matmul H=9' --kernel wrong.crash; exit $?"),
        "stopped at: moe check 'matmul H=9'");
}

START_TEST(an_unreached_kernel_fails) {
    const char *output = shell(1, WRONG "moe check --op plan_chunks");
    expect_text(output, "FAIL no case reaches plan_chunks:right.never");
    expect_text(output, " 1 failures");
    expect_text(output, "1 kernels belong to families that take no case");
    expect_text(shell(2, WRONG "moe check --op plan_chunks --kernel foreign"),
                "accepts none of the cases");
}

START_TEST(rows_that_a_plan_leaves_alone_are_not_judged) {
    expect_text(shell(0, "moe check 'plan keep_unrouted=1 unrouted=50'"), " 0 failures");
}

START_TEST(random_cases_follow_the_seed) {
    (void)shell(0, "for file in 7 7again 8; do moe check --random 90 --seed ${file%%again} --list "
                   ">$file; done");
    (void)shell(0, "cmp 7 7again && ! cmp -s 7 8 && test $(sort -u 7 | wc -l) = 90");
    expect_text(shell(0, "moe check --random 90 --against wrong"), "against wrong:0 on 90 cases");
}

START_TEST(recorded_cases_run) {
    (void)shell(0, "moe check --small --op route,combine,plan_chunks,experts,layer --record cases");
    (void)shell(0, "moe check 'layer accumulate=1' --record cases");
    ck_assert_str_eq(shell(0, "ls cases | cut -d- -f1 | uniq | xargs"),
                     "chunks experts layer permute route\n");
    ck_assert_ptr_null(strstr(shell(0, "moe run cases/*"), "no answers"));
}

Suite *check_suite(void) {
    Suite *suite = suite_create("check");
    add_in_folder(suite, damage_is_found_and_described, COUNT_OF(damages));
    add_in_folder(suite, every_kernel_runs_and_each_repro_works, 1);
    add_in_folder(suite, a_crash_names_its_case, 1);
    add_in_folder(suite, an_unreached_kernel_fails, 1);
    add_in_folder(suite, rows_that_a_plan_leaves_alone_are_not_judged, 1);
    add_in_folder(suite, random_cases_follow_the_seed, 1);
    add_in_folder(suite, recorded_cases_run, 1);
    return suite;
}

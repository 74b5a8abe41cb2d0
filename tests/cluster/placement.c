#include "harness/support.h"

#include "suites.h"

#include <math.h>
#include <moe/parallel.h>

enum { EXPERTS = 64, RANKS = 4 };

static void expect_counts(const double *loads, const double *speeds, const int32_t *room,
                          const int right[RANKS]) {
    int32_t placement[EXPERTS];
    int counts[RANKS] = {0};
    ck_assert_int_eq(moe_place(EXPERTS, loads, RANKS, speeds, room, placement), MOE_OK);
    for (int expert = 0; expert < EXPERTS; expert++)
        counts[placement[expert]]++;
    ck_assert_mem_eq(counts, right, sizeof counts);
}

START_TEST(equal_loads_follow_the_speeds) {
    const double idle[EXPERTS] = {0};
    expect_counts(NULL, (double[]){1, 1, 1, 1}, NULL, (int[]){16, 16, 16, 16});
    expect_counts(NULL, (double[]){0, 5, 2, 1}, NULL, (int[]){0, 40, 16, 8});
    expect_counts(idle, (double[]){4, 2, 1, 1}, NULL, (int[]){32, 16, 8, 8});
    expect_counts(NULL, (double[]){9, 1, 1, 1}, (int32_t[]){24, 64, 0, 64}, (int[]){24, 20, 0, 20});
}

START_TEST(a_heavy_expert_gets_the_fastest_rank_to_itself) {
    double loads[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++)
        loads[expert] = expert == 7 ? 50 : 1;
    expect_counts(loads, (double[]){1, 1, 2, 1}, NULL, (int[]){21, 21, 1, 21});
}

START_TEST(ranks_finish_together) {
    rng random = rng_for((uint64_t)_i, "loads");
    double loads[EXPERTS];
    double speeds[RANKS];
    double busy[RANKS] = {0};
    double ideal[2] = {0};
    int32_t placement[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++)
        ideal[0] += loads[expert] = exp(rng_normal(&random) * 0.7);
    for (int r = 0; r < RANKS; r++)
        ideal[1] += speeds[r] = 1 + 7 * rng_uniform(&random);
    ck_assert_int_eq(moe_place(EXPERTS, loads, RANKS, speeds, NULL, placement), MOE_OK);
    for (int expert = 0; expert < EXPERTS; expert++)
        busy[placement[expert]] += loads[expert] / speeds[placement[expert]];
    for (int r = 0; r < RANKS; r++)
        ck_assert_double_le(busy[r], 1.02 * ideal[0] / ideal[1]);
}

START_TEST(impossible_placements) {
    const struct {
        double loads[2], speeds[2];
        int32_t room[2];
        const char *words;
    } cases[] = {{{1, NAN}, {1, 1}, {2, 2}, "loads[1] is nan"},
                 {{1, 1}, {-1, 1}, {2, 2}, "speeds[0] is -1"},
                 {{1, 1}, {1, 1}, {2, -1}, "room[1] is -1"},
                 {{1, 1}, {0, 1}, {2, 1}, "room for 1 of 2 experts"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t placement[2] = {7, 7};
        ck_assert_int_eq(moe_place(2, cases[i].loads, 2, cases[i].speeds, cases[i].room, placement),
                         MOE_INVALID);
        ck_assert_ptr_nonnull(strstr(moe_last_error(), cases[i].words));
        ck_assert_int_eq(placement[0], 7);
    }
}

void add_placement_tests(TCase *tests) {
    tcase_add_test(tests, equal_loads_follow_the_speeds);
    tcase_add_test(tests, a_heavy_expert_gets_the_fastest_rank_to_itself);
    tcase_add_loop_test(tests, ranks_finish_together, 0, 10);
    tcase_add_test(tests, impossible_placements);
}

/* The layer across ranks gives the plain layer's results, and sends what it must and no more. */
#include "problem.h"
#include "suites.h"

static bool coin(rng *random, int sides) { return rng_below(random, sides) == 0; }

static void solve_once(problem *task) {
    problem_open(task);
    problem_solve(task);
    problem_close(task);
}

static void solve_random_problem(uint64_t seed) {
    rng random = rng_for(seed, "options");
    problem task = {.seed = seed};
    task.cluster.count = 1 + (int32_t)rng_below(&random, MAX_RANKS);
    task.experts = 1 + (int32_t)rng_below(&random, MAX_EXPERTS);
    task.top_k = 1 + (int32_t)rng_below(&random, smaller(task.experts, 5));
    task.chunks = (int32_t)rng_below(&random, MAX_RANKS + 1);
    task.routed_by = (enum routed_by)rng_below(&random, 3);
    bool *const options[] = {&task.cluster.device_memory,
                             &task.wide_ids,
                             &task.biases,
                             &task.unweighted,
                             &task.inference,
                             &task.no_dx,
                             &task.accumulate};
    for (size_t i = 0; i < COUNT_OF(options); i++)
        *options[i] = coin(&random, 3);
    task.cluster.own_allocator = !coin(&random, 4);
    for (int32_t r = 0; r < task.cluster.count; r++)
        task.tokens[r] = coin(&random, 4) ? 0 : (int32_t)rng_below(&random, 10);
    for (int32_t expert = 0; expert < task.experts; expert++)
        task.placement[expert] = (int32_t)rng_below(&random, task.cluster.count);
    solve_once(&task);
}

enum { BATCHES = 8, BATCH = 50 };

START_TEST(random_problems) {
    for (int i = 0; i < BATCH; i++)
        solve_random_problem((uint64_t)_i * BATCH + i);
}

START_TEST(no_tokens_anywhere) {
    solve_once(&(problem){{.count = 3},
                          .experts = 4,
                          .top_k = 2,
                          .placement = {0, 1, 1, 0},
                          .routed_by = _i,
                          .biases = true});
}

START_TEST(every_slot_on_one_expert) {
    problem task = {{4, .own_allocator = true}, {40, 50, 0, 30},     .experts = 4, .top_k = 3,
                    .placement = {2, 0, 1, 3},  .routed_by = BY_IDS, .id_pool = 1};
    solve_once(&task);
    ck_assert_int_eq(task.cluster.ranks[2].traffic.tokens_received, 120);
    ck_assert_int_eq(task.cluster.ranks[2].traffic.slots_received, 360);
}

START_TEST(a_token_travels_once) {
    enum { TOKENS = 10, TOP_K = 8, ROW = HIDDEN * sizeof(float), ROUTING = TOP_K * 8 };
    problem task = {{.count = 2},
                    {TOKENS, 0},
                    .experts = 4,
                    .top_k = TOP_K,
                    .placement = {1, 1, 1, 1},
                    .routed_by = BY_IDS,
                    .id_pool = 4,
                    .inference = true};
    rank *ranks = task.cluster.ranks;
    problem_open(&task);
    problem_solve(&task);
    ck_assert_int_eq(ranks[0].traffic.tokens_sent, TOKENS);
    ck_assert_int_eq(ranks[0].traffic.slots_sent, TOKENS * TOP_K);
    ck_assert_int_eq(ranks[0].traffic.bytes_sent, TOKENS * (ROW + ROUTING));
    ck_assert_int_eq(ranks[1].traffic.bytes_sent, TOKENS * ROW);
    /* The two also agree with each other, which costs both the same. */
    ck_assert_int_eq(ranks[0].bytes_carried - ranks[1].bytes_carried, TOKENS * ROUTING);
    problem_close(&task);
}

/* One cluster serves layers that differ, in turn, from the blocks that its pool has kept. */
START_TEST(layers_share_a_cluster) {
    problem first = {
        {.count = 3}, {6, 2, 5}, .experts = 5, .top_k = 2, .placement = {0, 1, 2, 0, 1}};
    problem second = {
        {.count = 3}, {30, 0, 41}, .experts = 5, .top_k = 4, .placement = {2, 2, 1, 0, 1},
        .seed = 1};
    problem_open(&first);
    problem_open(&second);
    moe_cluster *unused[3];
    for (int r = 0; r < 3; r++) {
        unused[r] = second.cluster.ranks[r].cluster;
        second.cluster.ranks[r].cluster = first.cluster.ranks[r].cluster;
    }
    for (int round = 0; round < 4; round++)
        problem_solve(round % 2 ? &second : &first);
    for (int r = 0; r < 3; r++)
        second.cluster.ranks[r].cluster = unused[r];
    problem_close(&second);
    problem_close(&first);
}

void add_layer_tests(TCase *tests) {
    tcase_add_loop_test(tests, random_problems, 0, BATCHES);
    tcase_add_loop_test(tests, no_tokens_anywhere, BY_ROUTER, BY_RAGGED_IDS + 1);
    tcase_add_test(tests, every_slot_on_one_expert);
    tcase_add_test(tests, a_token_travels_once);
    tcase_add_test(tests, layers_share_a_cluster);
}

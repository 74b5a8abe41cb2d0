/* One rank's mistake is every rank's error, and the cluster works afterwards. */
#include "problem.h"
#include "suites.h"

static problem usual(enum routed_by routed_by, bool device_memory) {
    return (problem){{3, device_memory, .own_allocator = true},
                     {4, 6, 5},
                     .experts = 4,
                     .top_k = 2,
                     .placement = {0, 1, 2, 0},
                     .routed_by = routed_by,
                     .id_pool = 4,
                     .wide_ids = true};
}

static void expect_everywhere(const job *all, moe_status status, const char *words) {
    for (int32_t r = 0; r < all->count; r++) {
        ck_assert_msg(strstr(all->ranks[r].message.chars, words),
                      "rank %d says '%s', expected '%s'", r, all->ranks[r].message.chars, words);
        ck_assert_str_eq(all->ranks[r].message.chars, all->ranks[0].message.chars);
        ck_assert_int_eq(all->ranks[r].status, status);
        ck_assert_int_eq(all->ranks[r].blocks, 0);
    }
}

static const int32_t swapped[] = {2, 1, 0, 0}, beyond[] = {0, 1, 3, 0}, greedy[] = {1, 1, 2, 0};

/* Spoils one thing on a rank, and returns the words that the message must have. */
static const char *spoil(rank *one, int which, moe_status *status) {
    moe_parallel_args *args = &one->args;
    switch (which) {
    case 0:
        args->out.shape[1]--;
        return "rank 1: out has shape";
    case 1:
        args->x.mem.handle = NULL;
        return "rank 1: x has elements, but its memory is null";
    case 2:
        args->size = 8;
        return "rank 1: args.size is 8";
    case 3:
        args->placement = swapped;
        return "the ranks disagree on the placement";
    case 4:
        args->placement = beyond;
        return "rank 1: placement[2] is 3, expected a rank from 0 to 2";
    case 5:
        args->placement = greedy;
        return "rank 1: params.w1 has 1 experts, but the placement gives this rank 2";
    case 6:
        args->x.shape[1] = args->out.shape[1] = args->params.w1.shape[2] =
            args->params.w2.shape[1] = 4;
        return "disagree on H: rank 0 has 5, and rank 1 has 4";
    case 7:
        args->activation.limit = 7;
        return "disagree on limit";
    case 8:
        args->chunks = 2;
        return "disagree on chunks";
    case 9:
        one->grad.dout = (moe_tensor){0};
        return "disagree on the call";
    case 10:
        one->grad.dx = (moe_tensor){0};
        return "disagree on whether dx is wanted";
    case 11:
        one->grad.dout.shape[0]--;
        return "rank 1: dout has shape";
    case 12:
        args->counts.shape[0]++;
        return "counts";
    case 13:
        args->ids = fresh(args->ids, 0x1p32); /* its low word is a good id */
        *status = MOE_INDEX_FAULT;
        return "rank 1: index fault";
    case 14:
        args->weights =
            fresh(dense_like((moe_tensor){
                      .dtype = MOE_F32, .rank = 3 - args->ids.rank, {moe_elements(&args->ids), 1}}),
                  1);
        return "rank 1: weights has";
    default: /* each of the five blocks of a training step */
        one->takes_left = which - 14;
        *status = MOE_OUT_OF_MEMORY;
        return "rank 1: the allocator is empty";
    }
}

enum { MISTAKES = 20 };

START_TEST(a_mistake_on_one_rank) {
    problem task = usual(_i / MISTAKES ? BY_RAGGED_IDS : BY_IDS, _i % 2);
    problem_open(&task);
    const rank good = task.cluster.ranks[1];
    moe_status status = MOE_INVALID;
    const char *words = spoil(&task.cluster.ranks[1], _i % MISTAKES, &status);
    job_run(&task.cluster, train);
    expect_everywhere(&task.cluster, status, words);
    task.cluster.ranks[1] = good;
    problem_solve(&task);
    problem_close(&task);
}

START_TEST(tokens_out_of_order) {
    problem task = usual(BY_RAGGED_IDS, false);
    problem_open(&task);
    store_value(&task.cluster.ranks[2].args.tokens, 0, 0, 4);
    job_run(&task.cluster, train);
    expect_everywhere(&task.cluster, MOE_INDEX_FAULT,
                      "rank 2: tokens[1] is out of range or out of order");
    problem_close(&task);
}

static moe_status last_rank_refuses(rank *self) {
    return self->number == 2 ? moe_cluster_refuse(self->cluster, "no data") : train(self);
}

/* The ranks make two passes, and do not all take the same one back. */
static moe_status mix_up_passes(rank *self) {
    moe_pass *passes[2];
    for (int i = 0; i < 2; i++)
        (void)moe_parallel_forward(self->cluster, &self->args, NULL, &passes[i]);
    const moe_status status = moe_parallel_backward(self->cluster, &self->args, &self->grad, NULL,
                                                    passes[self->number % 2]);
    for (int i = 0; i < 2; i++)
        moe_pass_free(passes[i]);
    return status;
}

static moe_status change_args_between(rank *self) {
    moe_pass *pass = NULL;
    moe_parallel_args args = self->args;
    (void)moe_parallel_forward(self->cluster, &args, NULL, &pass);
    args.routing.renormalize = 1;
    const moe_status status = moe_parallel_backward(self->cluster, &args, &self->grad, NULL, pass);
    moe_pass_free(pass);
    return status;
}

static moe_status backward_without_a_pass(rank *self) {
    return moe_parallel_backward(self->cluster, &self->args, &self->grad, NULL, NULL);
}

static const struct {
    moe_status (*work)(rank *self);
    const char *words;
} misuses[] = {{last_rank_refuses, "rank 2: no data"},
               {mix_up_passes, "disagree on which pass this is"},
               {change_args_between, "args differ from the forward call's in renormalize"},
               {backward_without_a_pass, "pass is null"}};

START_TEST(calls_that_do_not_match) {
    problem task = usual(BY_ROUTER, false);
    problem_open(&task);
    job_run(&task.cluster, misuses[_i].work);
    expect_everywhere(&task.cluster, MOE_INVALID, misuses[_i].words);
    problem_solve(&task);
    problem_close(&task);
}

/* A step has two rounds of agreement and two of rows forward, and one and two backward. */
START_TEST(a_rank_is_lost) {
    problem task = usual(BY_ROUTER, _i % 2);
    problem_open(&task);
    task.cluster.ranks[1].exchanges_left = _i;
    job_run(&task.cluster, train);
    expect_everywhere(&task.cluster, MOE_DEVICE_ERROR, "the connection broke");
    job_run(&task.cluster, train);
    expect_everywhere(&task.cluster, MOE_DEVICE_ERROR, "an earlier call lost a device or a rank");
    problem_close(&task);
}

static moe_status never(void *state, const moe_exchange *messages, moe_error *error) {
    (void)state, (void)messages, (void)error;
    ck_abort_msg("a single rank has nobody to talk to");
}

static void expect_refusal(moe_status got, moe_status status, const char *words) {
    ck_assert_int_eq(got, status);
    ck_assert_msg(strstr(moe_last_error(), words), "got '%s'", moe_last_error());
}

START_TEST(bad_transports) {
    moe_device *device = NULL;
    moe_cluster *cluster = NULL;
    moe_transport made;
    moe_transport alone = {.size = sizeof alone, .ranks = 1, .exchange = never};
    ck_assert_int_eq(moe_open("cpu", NULL, &device), MOE_OK);
    expect_refusal(moe_transport_open("pigeon", NULL, &made), MOE_UNAVAILABLE,
                   "moe_transport_pigeon.so");
    expect_refusal(moe_transport_connect("../x", &alone, device, &made), MOE_INVALID,
                   "no transport name");
    expect_refusal(moe_cluster_open(device, NULL, NULL, &cluster), MOE_INVALID,
                   "transport is null");
    expect_refusal(moe_cluster_open(NULL, &alone, NULL, &cluster), MOE_INVALID, "device is null");
    alone.backend = "cuda";
    expect_refusal(moe_cluster_open(device, &alone, NULL, &cluster), MOE_INVALID,
                   "carries cuda memory, but the device is cpu");
    alone.rank = 1;
    expect_refusal(moe_cluster_open(device, &alone, NULL, &cluster), MOE_INVALID, "rank 1 of 1");
    ck_assert_ptr_null(cluster);
    moe_close(device);
}

void add_fault_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_mistake_on_one_rank, 0, 2 * MISTAKES);
    tcase_add_test(tests, tokens_out_of_order);
    tcase_add_loop_test(tests, calls_that_do_not_match, 0, (int)COUNT_OF(misuses));
    tcase_add_loop_test(tests, a_rank_is_lost, 1, 8);
    tcase_add_test(tests, bad_transports);
}

/* The mpi transport on two ranks. MPI starts once in a process, so CK_RUN_CASE picks one test. */
#include "../support/runner.h"

#include <moe/moe.h>
#include <moe/transport.h>
#include <mpi.h>
#include <pthread.h>
#include <string.h>

static moe_error error;

static moe_transport opened(void) {
    moe_transport transport;
    ck_assert_msg(moe_transport_open("mpi", NULL, &transport) == MOE_OK, "%s", moe_last_error());
    return transport;
}

static moe_status send_to_1(const moe_transport *over, int32_t *values, size_t count) {
    const moe_message message = {1, values, count * sizeof *values};
    return over->exchange(over->state, &(moe_exchange){&message, .send_count = 1}, &error);
}

/* Rank 0 sends a number to rank 1. */
static void expect_delivery(const moe_transport *over) {
    int32_t value = over->rank ? 0 : 7;
    const moe_exchange receive = {.receives = &(moe_message){0, &value, sizeof value},
                                  .receive_count = 1};
    ck_assert_int_eq(over->rank ? over->exchange(over->state, &receive, &error)
                                : send_to_1(over, &value, 1),
                     MOE_OK);
    ck_assert_int_eq(value, 7);
}

/* The first of two messages is too long for its receiver, and the second is not sent. */
START_TEST(a_failure_names_its_cause_and_leaves_no_receive_behind) {
    moe_transport transport = opened();
    int32_t values[2] = {0};
    if (transport.rank == 0) {
        ck_assert_int_eq(send_to_1(&transport, values, 2), MOE_OK);
    } else {
        const moe_message both[] = {{0, &values[0], sizeof *values},
                                    {0, &values[1], sizeof *values}};
        const moe_exchange list = {.receives = both, .receive_count = 2};
        char cause[MPI_MAX_ERROR_STRING];
        MPI_Error_string(MPI_ERR_TRUNCATE, cause, &(int){0});
        ck_assert_int_eq(transport.exchange(transport.state, &list, &error), MOE_DEVICE_ERROR);
        ck_assert_msg(strstr(error.message, cause), "%s", error.message);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (transport.rank ==
        0) /* a spare, so that a stolen message fails the test and does not hang it */
        expect_delivery(&transport);
    expect_delivery(&transport);
    ck_assert_int_eq(values[1], 0);
    if (transport.rank == 1)
        expect_delivery(&transport);
    moe_transport_close(&transport);
}

START_TEST(mpi_runs_until_the_last_transport_closes) {
    moe_transport first = opened();
    moe_transport second = opened();
    int finalized = 0;
    moe_transport_close(&first);
    MPI_Finalized(&finalized);
    ck_assert(!finalized);
    expect_delivery(&second);
    moe_transport_close(&second);
    MPI_Finalized(&finalized);
    ck_assert(finalized);
}

static void *refused_here(void *transport) {
    const moe_transport *over = transport;
    moe_transport another;
    const bool refused = over->exchange(over->state, &(moe_exchange){0}, &error) == MOE_INVALID &&
                         moe_transport_open("mpi", NULL, &another) == MOE_INVALID;
    return refused ? transport : NULL;
}

START_TEST(a_thread_that_mpi_does_not_allow_is_refused) {
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0});
    moe_transport transport = opened();
    pthread_t thread;
    void *refused = NULL;
    ck_assert_int_eq(pthread_create(&thread, NULL, refused_here, &transport), 0);
    pthread_join(thread, &refused);
    ck_assert(refused && strstr(error.message, "MPI_THREAD_SERIALIZED"));
    expect_delivery(&transport);
    moe_transport_close(&transport);
    ck_assert_int_eq(MPI_Finalize(), MPI_SUCCESS);
}

static void add_alone(Suite *suite, const char *name, const TTest *test) {
    TCase *tests = tcase_create(name);
    tcase_add_test(tests, test);
    suite_add_tcase(suite, tests);
}

int main(void) {
    Suite *suite = suite_create("mpi");
    add_alone(suite, "failures", a_failure_names_its_cause_and_leaves_no_receive_behind);
    add_alone(suite, "lifetime", mpi_runs_until_the_last_transport_closes);
    add_alone(suite, "threads", a_thread_that_mpi_does_not_allow_is_refused);
    return run_all((Suite *const[]){suite, NULL}, CK_NOFORK);
}

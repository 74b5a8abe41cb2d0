/* The nccl transport on a communicator that the caller made, and still owns afterwards. */
#include "../support/runner.h"

#include <check.h>
#include <moe/parallel.h>
#include <nccl.h>

enum { SKIPPED = 77 };

static moe_device *device;

START_TEST(takes_the_callers_communicator) {
    ncclComm_t communicator = NULL;
    moe_transport transport;
    moe_cluster *cluster = NULL;
    int ranks = 0;
    ck_assert_int_eq(moe_transport_open("nccl", &communicator, &transport), MOE_INVALID);
    ck_assert_int_eq(ncclCommInitAll(&communicator, 1, NULL), ncclSuccess);
    ck_assert_int_eq(moe_transport_open("nccl", &communicator, &transport), MOE_OK);
    ck_assert_int_eq(transport.rank, 0);
    ck_assert_int_eq(transport.ranks, 1);
    ck_assert_str_eq(transport.backend, "cuda");
    ck_assert_int_eq(moe_cluster_open(device, &transport, NULL, &cluster), MOE_OK);
    moe_cluster_close(cluster);
    moe_transport_close(&transport);
    ck_assert_int_eq(ncclCommCount(communicator, &ranks), ncclSuccess);
    ck_assert_int_eq(ranks, 1);
    ck_assert_int_eq(ncclCommDestroy(communicator), ncclSuccess);
}

int main(void) {
    if (moe_open("cuda", NULL, &device) != MOE_OK)
        return SKIPPED;
    Suite *suite = suite_create("nccl");
    TCase *tests = tcase_create("nccl");
    tcase_add_test(tests, takes_the_callers_communicator);
    suite_add_tcase(suite, tests);
    return run_all((Suite *const[]){suite, NULL}, CK_NOFORK); /* CUDA does not survive a fork */
}

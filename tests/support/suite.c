#include "suite.h"

#include "runner.h"

#include <stdio.h>

/* The exit status that CTest counts as a skip, for backends that need a GPU. */
enum { NO_DEVICE = 77 };

/* A test that failed has left its tensors, and perhaps a fault. */
static void start_afresh(void) {
    moe_sync(device, NULL);
    reset_kernels();
    reset_tensors();
}

void add_tagged_test(Suite *suite, const TTest *test, int count, const char *tags) {
    TCase *test_case = tcase_create(test->name);
    tcase_set_tags(test_case, tags);
    tcase_add_checked_fixture(test_case, start_afresh, NULL);
    tcase_add_loop_test(test_case, test, 0, count);
    suite_add_tcase(suite, test_case);
}

int run_suites(Suite *const *suites) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (moe_open(NULL, NULL, &device) != MOE_OK) {
        fprintf(stderr, "%s\n", moe_last_error());
        return NO_DEVICE;
    }
    printf("Testing %s on %s\n", moe_describe(device).backend, moe_describe(device).name);

    const int status = run_all(suites, CK_NOFORK); /* GPU drivers do not survive a fork */
    print_kernel_counts();
    reset_tensors();
    moe_close(device);
    return status;
}

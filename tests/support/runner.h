/* How every test program ends. */
#ifndef MOE_TEST_RUNNER_H
#define MOE_TEST_RUNNER_H

#include <check.h>
#include <stdlib.h>

/* Runs the suites up to a NULL, and returns the exit status. Running no test is a failure. */
static inline int run_all(Suite *const *suites, enum fork_status forking) {
    SRunner *runner = srunner_create(NULL);
    for (; *suites; suites++)
        srunner_add_suite(runner, *suites);
    srunner_set_fork_status(runner, forking);
    srunner_run_all(runner, CK_ENV);
    const int passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

#endif

/* Tests of the moe command and of the harness behind it. */
#include "shell.h"

#include <stdlib.h>

Suite *arguments_suite(void);
Suite *generation_suite(void);
Suite *safetensors_suite(void);
Suite *run_suite(void);
Suite *check_suite(void);
Suite *bench_suite(void);

int main(void) {
    setenv("PATH", COMMAND_FOLDER ":/usr/bin:/bin", 1);
    setenv("MOE_PLUGIN_PATH", SCRATCH, 1);
    setenv("MOE_BACKEND", "cpu", 1);
    Suite *const suites[] = {arguments_suite(),
                             generation_suite(),
                             safetensors_suite(),
                             run_suite(),
                             check_suite(),
                             bench_suite(),
                             NULL};
    SRunner *runner = srunner_create(NULL);
    for (size_t i = 0; suites[i]; i++)
        srunner_add_suite(runner, suites[i]);
    srunner_set_fork_status(runner, CK_NOFORK); /* OpenMP does not survive a fork */
    srunner_run_all(runner, CK_ENV);
    const bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

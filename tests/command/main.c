/* Tests of the moe command and of the harness behind it. */
#include "shell.h"

#include "../support/runner.h"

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
    return run_all(suites, CK_NOFORK); /* OpenMP does not survive a fork */
}

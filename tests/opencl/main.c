/* What is particular to the opencl backend. Each test has a process of its own, because the ICD
 * loader and the driver read their settings once. */
#include "driver.h"

#include "../support/runner.h"

#include <stdlib.h>

int main(void) {
    enum { SECONDS_FOR_A_COLD_BUILD = 600 };
    TCase *const cases[] = {opening_tests(), cache_tests(), adoption_tests()};
    Suite *suite = suite_create("opencl");
    for (size_t i = 0; i < sizeof cases / sizeof(TCase *); i++) {
        tcase_set_timeout(cases[i], SECONDS_FOR_A_COLD_BUILD);
        suite_add_tcase(suite, cases[i]);
    }
    unsetenv("MOE_OPENCL_FAMILY");
    return run_all((Suite *const[]){suite, NULL}, CK_FORK);
}

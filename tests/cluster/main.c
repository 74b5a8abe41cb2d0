#include "suites.h"

#include "../support/runner.h"

int main(void) {
    Suite *suite = suite_create("cluster");
    TCase *tests = tcase_create("cluster");
    tcase_set_timeout(tests, 120);
    add_layer_tests(tests);
    add_fault_tests(tests);
    add_placement_tests(tests);
    suite_add_tcase(suite, tests);
    return run_all((Suite *const[]){suite, NULL}, CK_FORK_GETENV);
}

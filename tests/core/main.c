/* What does not depend on the backend. MOE_BACKEND must be cpu. */
#include "suite.h"

Suite *validation_suite(void);
Suite *loader_suite(void);
Suite *rounding_suite(void);
Suite *dlpack_suite(void);

int main(void) {
    Suite *const suites[] = {validation_suite(), loader_suite(), rounding_suite(), dlpack_suite(),
                             NULL};
    return run_suites(suites);
}

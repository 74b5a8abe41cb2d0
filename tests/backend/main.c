/* What every backend must get right, on every one of its kernels. MOE_BACKEND names the backend. */
#include "suite.h"

Suite *routing_suite(void);
Suite *plans_suite(void);
Suite *movement_suite(void);
Suite *products_suite(void);
Suite *activations_suite(void);
Suite *experts_suite(void);
Suite *recipes_suite(void);
Suite *in_place_suite(void);
Suite *addresses_suite(void);
Suite *streams_suite(void);

int main(void) {
    Suite *const suites[] = {routing_suite(),
                             plans_suite(),
                             movement_suite(),
                             products_suite(),
                             activations_suite(),
                             experts_suite(),
                             recipes_suite(),
                             in_place_suite(),
                             addresses_suite(),
                             streams_suite(),
                             NULL};
    return run_suites(suites);
}

#ifndef TEST_CLUSTER_SUITES_H
#define TEST_CLUSTER_SUITES_H

#include <check.h>

void add_layer_tests(TCase *tests);
void add_fault_tests(TCase *tests);
void add_placement_tests(TCase *tests);

#endif

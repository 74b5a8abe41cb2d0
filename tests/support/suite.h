/* What a file of tests includes. Each file defines a Check suite, and its program's main.c lists
 * them. */
#ifndef MOE_TEST_SUITE_H
#define MOE_TEST_SUITE_H

#include "expect.h"
#include "kernels.h"
#include "tensors.h"

#include <check.h>

/* A test that loops over these reaches both the general kernels and the tensor-core ones. */
typedef struct form {
    int32_t dtype;
    int64_t width;
} form;

static const form forms[] = {{MOE_F32, 5}, {MOE_BF16, 128}, {MOE_F16, 72}};

/* Adds a test that runs `count` times, with _i counting, as a case of its own name. */
void add_tagged_test(Suite *suite, const TTest *test, int count, const char *tags);

static inline void add_loop(Suite *suite, const TTest *test, int count) {
    add_tagged_test(suite, test, count, NULL);
}

static inline void add_test(Suite *suite, const TTest *test) { add_loop(suite, test, 1); }

/* Opens MOE_BACKEND, runs the suites up to a NULL, and returns the exit status. */
int run_suites(Suite *const *suites);

#endif

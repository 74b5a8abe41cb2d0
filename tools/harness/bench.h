/* Verifies a case of any size, and then times it. */
#ifndef HARNESS_BENCH_H
#define HARNESS_BENCH_H

#include "target.h"

typedef struct bench_options {
    const char *kernel; /* a pin, or NULL */
    double window;      /* in seconds */
    bool verify, time_steps;
} bench_options;

typedef struct bench_result {
    double seconds;
    double flops; /* of the products, over the rows that experts own */
    double bytes; /* each operand once; of the weights, only the experts that have rows */
    double skew;  /* the busiest expert's slots over the mean */
    int64_t workspace_bytes;
    int64_t kept_bytes; /* by a forward call for its backward, or 0 */
    steps found;
    double step_seconds[MAX_STEPS];
} bench_result;

enum bench_outcome { BENCH_TIMED, BENCH_WRONG, BENCH_DECLINED, BENCH_FAILED };

/* Leaves a message unless the case was timed. */
enum bench_outcome bench_case(moe_device *device, const test_case *spec,
                              const bench_options *options, bench_result *result);

#endif

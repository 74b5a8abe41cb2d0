/* Times calls on the device's own clock. */
#ifndef HARNESS_TIMING_H
#define HARNESS_TIMING_H

#include "resident.h"
#include "target.h"

/* Runs `count` calls that differ only in their data, in turn, for `window` seconds after a warm-up,
 * and gives the median time of a call. With `step_seconds`, it also times each kernel. */
bool time_calls(const resident *calls, int count, const moe_exec *exec, double window,
                double *seconds, double step_seconds[MAX_STEPS]);

#endif

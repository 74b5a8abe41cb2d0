/* Reads the relative loads of experts from a file. */
#ifndef HARNESS_LOADS_H
#define HARNESS_LOADS_H

#include "support.h"

/* The file is a list of whole numbers, or JSON with such lists at any depth. Of those that have one
 * number for each expert, it takes the first whose path contains `selector`, and appends that path,
 * such as "/models/OLMoE/counts/c4/0", to `source`. */
bool read_loads(const char *path, const char *selector, int32_t experts, double *loads,
                text *source);

#endif

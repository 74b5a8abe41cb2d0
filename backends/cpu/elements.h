/* Reading and writing tensors of any dtype. `at` counts elements from the tensor's start. */
#ifndef MOE_CPU_ELEMENTS_H
#define MOE_CPU_ELEMENTS_H

#include "span.h"

#include <moe/tensor.h>

double load(const moe_tensor *tensor, int64_t at);
/* Rounds once, to nearest and ties to even. */
void store(const moe_tensor *tensor, int64_t at, double value);

int64_t load_int(const moe_tensor *tensor, int64_t at);
void store_int(const moe_tensor *tensor, int64_t at, int64_t value);
/* These two leave an absent tensor alone. */
void store_int_if_present(const moe_tensor *tensor, int64_t at, int64_t value);
void fill_int(const moe_tensor *tensor, int64_t value);

/* Some columns of a row, into values that lie `step` apart. Row -1, and any row of an absent
 * matrix, reads as zeros. */
void load_run(const moe_tensor *matrix, int64_t row, span columns, double *values, int64_t step);
/* Adds a multiple of at most a tile of them to as many sums. */
void add_run(const moe_tensor *matrix, int64_t row, span columns, double weight, double *sums);
void store_run(const moe_tensor *matrix, int64_t row, span columns, const double *values);
void zero_row(const moe_tensor *matrix, int64_t row);

static inline int64_t cell(const moe_tensor *matrix, int64_t row, int64_t column) {
    return row * matrix->stride[0] + column * matrix->stride[1];
}

static inline double load_or(const moe_tensor *tensor, int64_t at, double absent) {
    return moe_present(tensor) ? load(tensor, at) : absent;
}

/* One expert's matrix out of [L,out,in]. */
moe_tensor expert_matrix(const moe_tensor *weights, int64_t expert);

#endif

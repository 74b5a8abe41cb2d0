/* Tensors in host memory. One of any rank is read as rows: its last axis gives the columns, and a
 * vector has a row for each element. */
#ifndef HARNESS_HOST_H
#define HARNESS_HOST_H

#include "support.h"

static inline bool is_float(int32_t dtype) {
    return dtype == MOE_F32 || dtype == MOE_F16 || dtype == MOE_BF16;
}

static inline int64_t columns_of(const moe_tensor *tensor) {
    return tensor->rank > 1 ? tensor->shape[tensor->rank - 1] : 1;
}

static inline int64_t rows_of(const moe_tensor *tensor) {
    return tensor->shape[0] * (tensor->rank == 3 ? tensor->shape[1] : 1);
}

/* The distance of an element from the first, in bytes. */
static inline int64_t byte_offset(const moe_tensor *tensor, int64_t row, int64_t column) {
    const int64_t *stride = tensor->stride;
    const int64_t at = tensor->rank < 3
                           ? row * stride[0] + column * stride[1]
                           : row / tensor->shape[1] * stride[0] +
                                 row % tensor->shape[1] * stride[1] + column * stride[2];
    return at * moe_dtype_bytes(tensor->dtype);
}

static inline char *element_at(const moe_tensor *tensor, int64_t row, int64_t column) {
    return (char *)moe_address(tensor->mem) + byte_offset(tensor, row, column);
}

/* A run along the first axis. */
static inline moe_tensor part_of(moe_tensor tensor, int64_t first, int64_t count) {
    tensor.mem.offset += (uint64_t)(first * tensor.stride[0] * moe_dtype_bytes(tensor.dtype));
    tensor.shape[0] = count;
    return tensor;
}

/* From the first element to the end of the last. */
int64_t extent_bytes(const moe_tensor *tensor);

/* The tensor with its last two axes in the order in which they lie in memory. */
moe_tensor as_stored(moe_tensor tensor);

/* A contiguous tensor of this shape and dtype, with no memory. */
moe_tensor dense_like(moe_tensor tensor);

/* Gives a tensor zeroed memory, whose handle the caller frees. */
moe_tensor with_memory(moe_tensor tensor);

double load_value(const moe_tensor *tensor, int64_t row, int64_t column);
/* A run of the elements of a contiguous tensor. */
void load_values(const moe_tensor *tensor, int64_t first, int64_t count, double *values);
/* Rounds to the nearest value, and ties to the even one. */
void store_value(const moe_tensor *tensor, int64_t row, int64_t column, double value);

/* Between tensors of one shape and any strides. Values are converted if the dtypes differ. */
void copy_tensor(const moe_tensor *to, const moe_tensor *from);

void fill_normal(const moe_tensor *tensor, rng *random, float deviation);

/* Appends "[3,4]". */
void append_shape(text *to, const moe_tensor *tensor);

/* Runs a call on host memory, with this thread's own cpu device. Index faults are dropped. */
bool run_on_host(const moe_op *op);

#endif

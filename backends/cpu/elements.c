#include "elements.h"

#include <math.h>
#include <string.h>

/* A 16-bit float format. */
typedef struct format {
    int fraction_bits;
    int min_exponent; /* of a normal number */
    uint16_t infinity;
} format;

static const format f16 = {10, -14, 0x7c00};
static const format bf16 = {7, -126, 0x7f80};

enum { SIGN = 0x8000, MAGNITUDE = 0x7fff };

static double widen_bf16(uint16_t bits) {
    const uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

static double widen_f16(uint16_t bits) {
    const int exponent = (bits & MAGNITUDE) >> 10;
    const int64_t fraction = bits & 0x3ff;
    const double sign = -(bits & SIGN);
    if (exponent == 0x1f)
        return fraction ? NAN : copysign(INFINITY, sign);
    const int64_t steps = exponent ? (0x400 + fraction) << (exponent - 1) : fraction;
    return copysign((double)steps * 0x1p-24, sign);
}

/* As ilogb and ldexp, whose calls would take most of a store's time. */
typedef union double_bits {
    double value;
    uint64_t bits;
} double_bits;

static int exponent_of(double magnitude) {
    return (int)((double_bits){magnitude}.bits >> 52) - 1023;
}

static double power_of_two(int exponent) {
    return (double_bits){.bits = (uint64_t)(exponent + 1023) << 52}.value;
}

/* Counts the format's steps at the value's exponent. A count that rounds up to the next power of
 * two carries into the exponent field by itself. */
static uint16_t narrow(double value, format to) {
    if (isnan(value))
        return MAGNITUDE;
    const int sign = signbit(value) ? SIGN : 0;
    if (isinf(value))
        return (uint16_t)(sign | to.infinity);
    const int own = exponent_of(fabs(value));
    const int exponent = own > to.min_exponent ? own : to.min_exponent;
    const int steps = (int)rint(fabs(value) * power_of_two(to.fraction_bits - exponent));
    const int bits = ((exponent - to.min_exponent) << to.fraction_bits) + steps;
    return (uint16_t)(sign | (bits < to.infinity ? bits : to.infinity));
}

double load(const moe_tensor *tensor, int64_t at) {
    const void *data = moe_address(tensor->mem);
    if (tensor->dtype == MOE_F32)
        return ((const float *)data)[at];
    const uint16_t bits = ((const uint16_t *)data)[at];
    return tensor->dtype == MOE_F16 ? widen_f16(bits) : widen_bf16(bits);
}

void store(const moe_tensor *tensor, int64_t at, double value) {
    void *data = moe_address(tensor->mem);
    if (tensor->dtype == MOE_F32)
        ((float *)data)[at] = (float)value;
    else
        ((uint16_t *)data)[at] = narrow(value, tensor->dtype == MOE_F16 ? f16 : bf16);
}

int64_t load_int(const moe_tensor *tensor, int64_t at) {
    const void *data = moe_address(tensor->mem);
    return tensor->dtype == MOE_I64 ? ((const int64_t *)data)[at] : ((const int32_t *)data)[at];
}

void store_int(const moe_tensor *tensor, int64_t at, int64_t value) {
    void *data = moe_address(tensor->mem);
    if (tensor->dtype == MOE_I64)
        ((int64_t *)data)[at] = value;
    else
        ((int32_t *)data)[at] = (int32_t)value;
}

void store_int_if_present(const moe_tensor *tensor, int64_t at, int64_t value) {
    if (moe_present(tensor))
        store_int(tensor, at, value);
}

void fill_int(const moe_tensor *tensor, int64_t value) {
    const int64_t count = moe_elements(tensor);
    for (int64_t at = 0; at < count; at++)
        store_int(tensor, at, value);
}

void load_run(const moe_tensor *matrix, int64_t row, span columns, double *values, int64_t step) {
    const moe_tensor copy = *matrix; /* so that the compiler makes a loop for each dtype */
    const bool zeros = row < 0 || !moe_present(matrix);
    for (int64_t i = 0; i < length_of(columns); i++)
        values[i * step] = zeros ? 0 : load(&copy, cell(&copy, row, columns.begin + i));
}

void add_run(const moe_tensor *matrix, int64_t row, span columns, double weight, double *sums) {
    double values[TILE];
    load_run(matrix, row, columns, values, 1);
    for (int64_t i = 0; i < length_of(columns); i++)
        sums[i] += weight * values[i];
}

void store_run(const moe_tensor *matrix, int64_t row, span columns, const double *values) {
    for (int64_t i = 0; i < length_of(columns); i++)
        store(matrix, cell(matrix, row, columns.begin + i), values[i]);
}

void zero_row(const moe_tensor *matrix, int64_t row) {
    for (int64_t column = 0; column < matrix->shape[1]; column++)
        store(matrix, cell(matrix, row, column), 0);
}

moe_tensor expert_matrix(const moe_tensor *weights, int64_t expert) {
    moe_tensor matrix =
        moe_matrix(weights->mem, weights->dtype, weights->shape[1], weights->shape[2]);
    matrix.mem.offset += expert * weights->stride[0] * moe_dtype_bytes(weights->dtype);
    matrix.stride[0] = weights->stride[1];
    matrix.stride[1] = weights->stride[2];
    return matrix;
}

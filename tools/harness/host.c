#include "host.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

int64_t extent_bytes(const moe_tensor *tensor) {
    if (moe_elements(tensor) == 0)
        return 0;
    return byte_offset(tensor, rows_of(tensor) - 1, columns_of(tensor) - 1) +
           moe_dtype_bytes(tensor->dtype);
}

static bool has_gaps_in_rows(const moe_tensor *tensor) {
    return columns_of(tensor) > 1 && tensor->stride[tensor->rank - 1] != 1;
}

moe_tensor as_stored(moe_tensor tensor) {
    return has_gaps_in_rows(&tensor) ? moe_transposed(tensor) : tensor;
}

moe_tensor dense_like(moe_tensor tensor) {
    moe_tensor dense = {.dtype = tensor.dtype, .rank = tensor.rank};
    int64_t stride = 1;
    for (int axis = tensor.rank - 1; axis >= 0; axis--) {
        dense.shape[axis] = tensor.shape[axis];
        dense.stride[axis] = stride;
        stride *= larger(tensor.shape[axis], 1);
    }
    return dense;
}

moe_tensor with_memory(moe_tensor tensor) {
    tensor.mem = moe_pointer(allocate((size_t)extent_bytes(&tensor), 1));
    return tensor;
}

typedef union float_bits {
    float value;
    uint32_t bits;
} float_bits;

/* Moving the exponent by 112 turns the bits of an f16, subnormal or not, into those of an f32. */
static float from_f16(uint16_t half) {
    const uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    const float_bits wide = {.bits =
                                 (half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : magnitude};
    return wide.value * (half & 0x8000 ? -0x1p112F : 0x1p112F);
}

static uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static uint16_t to_f16(float value) {
    const uint32_t sign = signbit(value) ? 0x8000 : 0;
    const float_bits magnitude = {fabsf(value)};
    if (!(magnitude.value < 65520))
        return (uint16_t)(sign | (isnan(value) ? 0x7e00 : 0x7c00));
    if (magnitude.value < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)lrintf(magnitude.value * 0x1p24F));
    return (uint16_t)(sign | round_off(magnitude.bits - (112U << 23), 13));
}

static uint16_t to_bf16(float value) {
    const float_bits wide = {value};
    return isnan(value) ? 0x7fc0 : (uint16_t)round_off(wide.bits, 16);
}

static inline double value_at(int32_t dtype, const void *at) {
    switch (dtype) {
    case MOE_F32:
        return *(const float *)at;
    case MOE_F16:
        return from_f16(*(const uint16_t *)at);
    case MOE_BF16:
        return (float_bits){.bits = (uint32_t)(*(const uint16_t *)at) << 16}.value;
    case MOE_I32:
        return *(const int32_t *)at;
    case MOE_I64:
        return (double)*(const int64_t *)at;
    default:
        return *(const uint8_t *)at;
    }
}

double load_value(const moe_tensor *tensor, int64_t row, int64_t column) {
    return value_at(tensor->dtype, element_at(tensor, row, column));
}

void load_values(const moe_tensor *tensor, int64_t first, int64_t count, double *values) {
    const int32_t dtype = tensor->dtype;
    const int64_t bytes = moe_dtype_bytes(dtype);
    const char *at = (const char *)moe_address(tensor->mem) + first * bytes;
    for (int64_t i = 0; i < count; i++)
        values[i] = value_at(dtype, at + i * bytes);
}

void store_value(const moe_tensor *tensor, int64_t row, int64_t column, double value) {
    void *at = element_at(tensor, row, column);
    switch (tensor->dtype) {
    case MOE_F32:
        *(float *)at = (float)value;
        break;
    case MOE_F16:
        *(uint16_t *)at = to_f16((float)value);
        break;
    case MOE_BF16:
        *(uint16_t *)at = to_bf16((float)value);
        break;
    case MOE_I32:
        *(int32_t *)at = (int32_t)value;
        break;
    case MOE_I64:
        *(int64_t *)at = (int64_t)value;
        break;
    default:
        *(uint8_t *)at = (uint8_t)(int64_t)value;
    }
}

void copy_tensor(const moe_tensor *to, const moe_tensor *from) {
    if (moe_elements(to) == 0)
        return;
    const bool swap = has_gaps_in_rows(to) && has_gaps_in_rows(from);
    const moe_tensor target = swap ? moe_transposed(*to) : *to;
    const moe_tensor source = swap ? moe_transposed(*from) : *from;
    const int64_t columns = columns_of(&target);
    const int64_t run = has_gaps_in_rows(&target) || has_gaps_in_rows(&source) ? 1 : columns;
    for (int64_t row = 0; row < rows_of(&target); row++) {
        if (to->dtype != from->dtype)
            for (int64_t column = 0; column < columns; column++)
                store_value(&target, row, column, load_value(&source, row, column));
        else
            for (int64_t column = 0; column < columns; column += run)
                memcpy(element_at(&target, row, column), element_at(&source, row, column),
                       (size_t)(run * moe_dtype_bytes(to->dtype)));
    }
}

void fill_normal(const moe_tensor *tensor, rng *random, float deviation) {
    const moe_tensor lying = as_stored(*tensor);
    for (int64_t row = 0; row < rows_of(&lying); row++)
        for (int64_t column = 0; column < columns_of(&lying); column++)
            store_value(&lying, row, column, rng_normal(random) * deviation);
}

void append_shape(text *to, const moe_tensor *tensor) {
    append(to, "[");
    for (int axis = 0; axis < tensor->rank; axis++)
        append(to, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
    append(to, "]");
}

bool run_on_host(const moe_op *op) {
    static _Thread_local moe_device *cpu;
    moe_choice choice;
    if ((!cpu && !succeeded(moe_open("cpu", NULL, &cpu))) ||
        !succeeded(moe_query(cpu, op, NULL, &choice)))
        return false;
    const moe_exec exec = {.workspace = moe_pointer(allocate(choice.workspace_bytes, 1)),
                           .workspace_bytes = choice.workspace_bytes};
    const bool ran = succeeded(moe_run(cpu, op, &exec));
    (void)moe_sync(cpu, NULL);
    free(exec.workspace.handle);
    return ran;
}

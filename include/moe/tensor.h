/* Memory and tensors: how libmoe is told where the data lies. */
#ifndef MOE_TENSOR_H
#define MOE_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Device memory: a pointer (cpu, cuda, hip) or a cl_mem (opencl), plus an offset in bytes. */
typedef struct moe_mem {
    void *handle;
    uint64_t offset;
} moe_mem;

typedef enum moe_dtype {
    MOE_NONE, /* marks an absent tensor */
    MOE_F32,
    MOE_F16,
    MOE_BF16,
    MOE_I32,
    MOE_I64,
    MOE_U8, /* any one-byte type, FP8 included; such rows are only copied */
    MOE_DTYPE_COUNT
} moe_dtype;

/* A view of device memory. Strides count elements and are never negative. Only element alignment
 * is needed. A zeroed tensor is absent. */
typedef struct moe_tensor {
    moe_mem mem;
    int32_t dtype; /* a moe_dtype */
    int32_t rank;  /* 1 to 3 */
    int64_t shape[3];
    int64_t stride[3];
} moe_tensor;

static inline moe_mem moe_pointer(void *pointer) {
    const moe_mem mem = {pointer, 0};
    return mem;
}

/* The address of memory on a backend that uses pointers. */
static inline void *moe_address(moe_mem mem) {
    return (void *)((uintptr_t)mem.handle + mem.offset); /* NOLINT(performance-no-int-to-ptr) */
}

/* Contiguous tensors of rank 1, 2 and 3. */
static inline moe_tensor moe_vector(moe_mem mem, int32_t dtype, int64_t length) {
    const moe_tensor tensor = {mem, dtype, 1, {length, 0, 0}, {1, 0, 0}};
    return tensor;
}

static inline moe_tensor moe_matrix(moe_mem mem, int32_t dtype, int64_t rows, int64_t columns) {
    const moe_tensor tensor = {mem, dtype, 2, {rows, columns, 0}, {columns, 1, 0}};
    return tensor;
}

static inline moe_tensor moe_matrices(moe_mem mem, int32_t dtype, int64_t count, int64_t rows,
                                      int64_t columns) {
    const moe_tensor tensor = {mem, dtype, 3, {count, rows, columns}, {rows * columns, columns, 1}};
    return tensor;
}

/* The same memory with its last two axes swapped. An absent tensor stays absent. */
static inline moe_tensor moe_transposed(moe_tensor tensor) {
    moe_tensor swapped = tensor;
    if (tensor.rank == 2 || tensor.rank == 3) {
        const int last = tensor.rank - 1;
        swapped.shape[last] = tensor.shape[last - 1];
        swapped.shape[last - 1] = tensor.shape[last];
        swapped.stride[last] = tensor.stride[last - 1];
        swapped.stride[last - 1] = tensor.stride[last];
    }
    return swapped;
}

static inline bool moe_present(const moe_tensor *tensor) { return tensor->dtype != MOE_NONE; }

/* 0 for an absent tensor. */
static inline int64_t moe_elements(const moe_tensor *tensor) {
    int64_t count = moe_present(tensor) ? 1 : 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

static inline int moe_dtype_bytes(int32_t dtype) {
    static const int bytes[MOE_DTYPE_COUNT] = {0, 4, 2, 2, 4, 8, 1};
    return dtype >= 0 && dtype < MOE_DTYPE_COUNT ? bytes[dtype] : 0;
}

static inline const char *moe_dtype_name(int32_t dtype) {
    static const char *const names[MOE_DTYPE_COUNT] = {"none", "f32", "f16", "bf16",
                                                       "i32",  "i64", "u8"};
    return dtype >= 0 && dtype < MOE_DTYPE_COUNT ? names[dtype] : "unknown";
}

#endif

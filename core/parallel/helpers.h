/* Early returns, and views of tensors. */
#ifndef MOE_CORE_PARALLEL_HELPERS_H
#define MOE_CORE_PARALLEL_HELPERS_H

#include "../error.h"
#include "../recipes/recipes.h"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const moe_status tried = (call);                                                           \
        if (tried != MOE_OK)                                                                       \
            return tried;                                                                          \
    } while (0)

#define EXPECT(condition, ...)                                                                     \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return fail(MOE_INVALID, __VA_ARGS__), MOE_INVALID;                                    \
    } while (0)

static inline moe_status no_host_memory(void) {
    fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return MOE_OUT_OF_MEMORY;
}

static inline bool zero_from(const void *bytes, size_t begin, size_t end) {
    for (size_t at = begin; at < end; at++)
        if (((const char *)bytes)[at])
            return false;
    return true;
}

/* Contiguous scalars as [n], or as [n,1]. */
static inline moe_tensor flat(moe_tensor tensor) {
    return moe_vector(tensor.mem, tensor.dtype, moe_elements(&tensor));
}

static inline moe_tensor column(moe_tensor tensor) {
    return moe_matrix(tensor.mem, tensor.dtype, moe_elements(&tensor), 1);
}

/* A run along the first axis. An absent tensor stays absent. */
static inline moe_tensor part_of(moe_tensor tensor, int64_t first, int64_t count) {
    if (moe_present(&tensor)) {
        tensor.mem.offset += (uint64_t)(first * tensor.stride[0] * moe_dtype_bytes(tensor.dtype));
        tensor.shape[0] = count;
    }
    return tensor;
}

/* 0 to length-1: a reordering of no chunks. */
static inline moe_tensor identity_map(moe_walk *walk, int64_t length) {
    const moe_tensor none = moe_vector((moe_mem){0}, MOE_I32, 0);
    const moe_tensor map = walk_vector(walk, MOE_I32, length);
    STEP(walk, plan_chunks, MOE_OP_PLAN_CHUNKS, .sizes = none, .order = none, .destination = map,
         .source = walk_vector(walk, MOE_I32, length));
    return map;
}

#endif

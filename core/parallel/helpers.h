/* What the files of a cluster share with the rest of core, and two helpers of their own. */
#ifndef MOE_CORE_PARALLEL_HELPERS_H
#define MOE_CORE_PARALLEL_HELPERS_H

#include "../error.h"
#include "../recipes/recipes.h"
#include "../validate.h"

static inline moe_status no_host_memory(void) {
    fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return MOE_OUT_OF_MEMORY;
}

/* A run along the first axis. An absent tensor stays absent. */
static inline moe_tensor part_of(moe_tensor tensor, int64_t first, int64_t count) {
    if (moe_present(&tensor)) {
        tensor.mem.offset += (uint64_t)(first * tensor.stride[0] * moe_dtype_bytes(tensor.dtype));
        tensor.shape[0] = count;
    }
    return tensor;
}

#endif

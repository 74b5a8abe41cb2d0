/* Enqueuing kernels, and dividing their scratch. */
#ifndef MOE_OPENCL_LAUNCH_H
#define MOE_OPENCL_LAUNCH_H

#include "device.h"

enum { MAX_TENSORS = 10, PIECE = 8 };

/* A kernel's parameters are the number of units and the fault counter, then these. */
typedef struct opencl_call {
    const char *kernel;
    int64_t units;
    const moe_tensor *tensors[MAX_TENSORS]; /* each with contiguous rows */
    const void *options;
    size_t options_bytes;
} opencl_call;

/* Both do nothing for no units. */
moe_status enqueue(const moe_launch *launch, const opencl_call *call);
moe_status enqueue_from(opencl_family family, const moe_launch *launch, const opencl_call *call);

static inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* The units in which every work-item takes one of `count` things. */
static inline int64_t units_for(const opencl_device *device, int64_t count) {
    return ceil_div(count, device->programs[main_family(device)].lanes);
}

/* Takes an i32 or f32 matrix off the front of the scratch. From null memory, the offset that is
 * left is the size that `accepts` asks for. */
static inline moe_tensor take_scratch(moe_mem *scratch, int32_t dtype, int64_t rows,
                                      int64_t columns) {
    const moe_tensor matrix = moe_matrix(*scratch, dtype, rows, columns);
    scratch->offset += rows * columns * sizeof(int32_t);
    return matrix;
}

/* The `accepts` of a kernel that takes every call and needs no scratch. */
int64_t no_scratch(void *device, const moe_op *op);

/* segments.c: checks offsets into a table in the scratch; see kernels/segments.cl. */
typedef struct opencl_tiling {
    int32_t rows, tile_rows, skip_unowned;
} opencl_tiling;

int64_t segments_bytes(const moe_tensor *offsets);
moe_status find_segments(const moe_launch *launch, const moe_tensor *offsets, opencl_tiling tiling,
                         moe_tensor *segments);
/* For kernels without tiles. It leaves the segments absent if the offsets are. */
moe_status find_owned_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t rows,
                           moe_tensor *segments);

extern const moe_kernel opencl_route, opencl_route_grad, opencl_plan, opencl_plan_chunks,
    opencl_plan_sorted, opencl_gather, opencl_combine, opencl_combine_wgrad, opencl_act,
    opencl_act_grad;
extern const moe_kernel opencl_matmul[FAMILY_COUNT], opencl_matmul_wgrad[FAMILY_COUNT];

#endif

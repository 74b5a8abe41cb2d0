/* Enqueuing kernels, and dividing their scratch. */
#ifndef MOE_OPENCL_LAUNCH_H
#define MOE_OPENCL_LAUNCH_H

#include "device.h"

enum { MAX_TENSORS = 11, PIECE = 8 };

/* A kernel's parameters are LAUNCH in kernels/team.cl, then these. */
typedef struct opencl_call {
    const char *kernel;
    int64_t units;
    const moe_tensor *tensors[MAX_TENSORS]; /* each with contiguous rows */
    const void *options;
    size_t options_bytes;
} opencl_call;

/* What the lanes of a team share out in one unit. */
typedef struct opencl_share {
    int64_t things;
    int per_lane; /* how many a lane should take, if there are units enough to fill the device */
    bool reduces; /* the lanes meet at barriers, so they must be in one work-group */
} opencl_share;

#define WHOLE_GROUP ((opencl_share){INT32_MAX, 1, true})

/* These do nothing for no units. The first two give each unit a work-group, and the third a team.
 */
moe_status enqueue(const moe_launch *launch, const opencl_call *call);
moe_status enqueue_from(opencl_family family, const moe_launch *launch, const opencl_call *call);
moe_status enqueue_teams(const moe_launch *launch, const opencl_call *call, opencl_share share);

static inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* For a unit that is a row. */
static inline opencl_share share_pieces(const moe_tensor *rows, bool reduces) {
    return (opencl_share){ceil_div(rows->shape[1], PIECE), 2, reduces};
}

/* The units in which every work-item takes one of `count` things. */
static inline int64_t units_for(const opencl_device *device, int64_t count) {
    return ceil_div(count, device->programs[main_family(device)].lanes);
}

/* Takes an aligned matrix off the front of the scratch. From null memory, the offset that is
 * left is the size that `accepts` asks for. */
static inline moe_tensor take_scratch(moe_mem *scratch, int32_t dtype, int64_t rows,
                                      int64_t columns) {
    const moe_tensor matrix = moe_matrix(*scratch, dtype, rows, columns);
    scratch->offset +=
        ceil_div(rows * columns * moe_dtype_bytes(dtype), sizeof(cl_uint4)) * sizeof(cl_uint4);
    return matrix;
}

/* The `accepts` of a kernel that takes every call and needs no scratch. */
int64_t no_scratch(void *device, const moe_op *op);

/* scan.c: running sums along the rows of an i32 matrix; see kernels/scan.cl. */
moe_tensor take_scan_totals(moe_mem *scratch, const moe_tensor *table);
moe_status scan_rows(const moe_launch *launch, const moe_tensor *table, const moe_tensor *totals);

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
extern const moe_kernel *const opencl_matmul[], *const opencl_matmul_wgrad[];

#endif

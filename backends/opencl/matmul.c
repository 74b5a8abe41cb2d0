#include "product.h"

static moe_tensor stored_weights(const moe_matmul_args *args) {
    return is_transposed(&args->w) ? moe_transposed(args->w) : args->w;
}

static int64_t accepts(opencl_family family, const opencl_device *device, const moe_op *op) {
    const moe_matmul_args *args = (const moe_matmul_args *)op;
    const moe_tensor w = stored_weights(args);
    return family_reads(device, family, &args->x, &w) ? segments_bytes(&args->offsets)
                                                      : MOE_DECLINE;
}

/* For the worst routing: every segment that has a row may end in a partial tile. */
static int64_t row_tiles(const moe_matmul_args *args, int tile) {
    const int64_t rows = args->out.shape[0];
    const int64_t segments = moe_present(&args->offsets) ? args->w.shape[0] + 2 : 1;
    return (rows + (segments < rows ? segments : rows) * (tile - 1)) / tile;
}

static moe_status run(opencl_family family, const moe_launch *launch, const moe_op *op) {
    const moe_matmul_args *args = (const moe_matmul_args *)op;
    const int tile = ((const opencl_device *)launch->device)->programs[family].tile;
    const opencl_tiling tiling = {(int32_t)args->out.shape[0], tile, args->skip_unowned};
    const moe_tensor w = stored_weights(args);
    moe_tensor segments;
    const opencl_call call = {is_transposed(&args->w) ? "matmul_transposed" : "matmul_plain",
                              row_tiles(args, tile) * ceil_div(args->out.shape[1], tile),
                              {&args->x, &args->index, &segments, &w, &args->bias, &args->out},
                              NULL,
                              0};
    const moe_status status = find_segments(launch, &args->offsets, tiling, &segments);
    return status ? status : enqueue_from(family, launch, &call);
}

PRODUCT_KERNELS(opencl_matmul, "matmul", moe_matmul_args);

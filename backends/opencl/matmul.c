#include "product.h"

/* The rows an expert, on average, up to which skinny beats mma and tiled. */
enum { SKINNY_ROWS_BESIDE_MMA = 3, SKINNY_ROWS_BESIDE_TILED = 24 };

typedef struct matmul_layout {
    int64_t units;
    moe_tensor out, partials;
    moe_mem end;
} matmul_layout;

static moe_tensor stored_weights(const moe_matmul_args *args) {
    return is_transposed(&args->w) ? moe_transposed(args->w) : args->w;
}

/* For the worst routing: every segment that has a row may end in a partial tile. */
static int64_t row_tiles(const moe_matmul_args *args, int tile_rows) {
    const int64_t rows = args->out.shape[0];
    const int64_t segments = moe_present(&args->offsets) ? args->w.shape[0] + 2 : 1;
    return (rows + smaller(segments, rows) * (tile_rows - 1)) / tile_rows;
}

static matmul_layout lay_out(opencl_family family, const opencl_device *device,
                             const moe_matmul_args *args, moe_mem scratch) {
    const opencl_program *program = &device->programs[family];
    const int64_t tiles =
        row_tiles(args, program->tile_rows) * ceil_div(args->out.shape[1], program->tile);
    const int64_t parts = count_parts(device, family, tiles, args->x.shape[1]);
    matmul_layout layout = {tiles * parts, with_axis(args->out, 0), .end = scratch};
    layout.end.offset += segments_bytes(&args->offsets);
    layout.partials = take_partials(&layout.end, &layout.out, parts);
    return layout;
}

/* shifted is always sooner, as skinny reads unaligned rows word by word. */
static int64_t most_skinny_rows(const opencl_device *device, const moe_tensor *x,
                                const moe_tensor *w) {
    if (family_reads(device, FAMILY_MMA, x, w))
        return w->shape[0] * SKINNY_ROWS_BESIDE_MMA;
    return family_reads(device, FAMILY_SHIFTED, x, w) ? 0 : w->shape[0] * SKINNY_ROWS_BESIDE_TILED;
}

static int64_t accepts(opencl_family family, const opencl_device *device, const moe_op *op) {
    const moe_matmul_args *args = (const moe_matmul_args *)op;
    const moe_tensor w = stored_weights(args);
    if (!family_reads(device, family, &args->x, &w) ||
        (family == FAMILY_SKINNY && args->out.shape[0] > most_skinny_rows(device, &args->x, &w)))
        return MOE_DECLINE;
    return (int64_t)lay_out(family, device, args, (moe_mem){0}).end.offset;
}

static moe_status run(opencl_family family, const moe_launch *launch, const moe_op *op) {
    const moe_matmul_args *args = (const moe_matmul_args *)op;
    const opencl_device *device = launch->device;
    const matmul_layout layout = lay_out(family, device, args, launch->scratch);
    const bool whole = layout.partials.shape[0] == 1; /* sum_parts reads every row */
    const opencl_tiling tiling = {(int32_t)args->out.shape[0], device->programs[family].tile_rows,
                                  args->skip_unowned && whole};
    const moe_tensor w = stored_weights(args);
    moe_tensor segments;
    const opencl_call call = {
        is_transposed(&args->w) ? "matmul_transposed" : "matmul_plain", layout.units,
        .tensors = {&args->x, &args->index, &segments, &w, &args->bias, &layout.partials}};
    moe_status status = find_segments(launch, &args->offsets, tiling, &segments);
    status = status ? status : enqueue_from(family, launch, &call);
    return status ? status : sum_parts(launch, &layout.partials, &layout.out, &segments, false);
}

PRODUCT_KERNEL(matmul, skinny, FAMILY_SKINNY);
PRODUCT_KERNEL(matmul, mma, FAMILY_MMA);
PRODUCT_KERNEL(matmul, shifted, FAMILY_SHIFTED);
PRODUCT_KERNEL(matmul, tiled, FAMILY_TILED);
PRODUCT_KERNEL(matmul, vector, FAMILY_VECTOR);

const moe_kernel *const opencl_matmul[] = {&skinny, &mma, &shifted, &tiled, &vector, NULL};

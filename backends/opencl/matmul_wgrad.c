#include "product.h"

/* Of the bias gradient. A long run makes teams narrow, so neighbours read the same cache lines. */
enum { ROWS_PER_LANE = 16 };

/* dw or dbias, as matrices with contiguous rows. */
typedef struct gradient {
    moe_tensor out, partials;
    int64_t units, part_rows;
} gradient;

typedef struct wgrad_layout {
    gradient dw, dbias;
    moe_mem end;
} wgrad_layout;

static int64_t row_count(const moe_matmul_wgrad_args *args) {
    return (moe_present(&args->g_index) ? args->g_index : args->g).shape[0];
}

static gradient divide(const opencl_device *device, opencl_family family, moe_tensor out,
                       int64_t units, int64_t rows, moe_mem *scratch) {
    const int64_t mean_rows = rows / larger(out.shape[0], 1);
    const int64_t parts = count_parts(device, family, units, mean_rows);
    return (gradient){out, take_partials(scratch, &out, parts), units * parts, mean_rows / parts};
}

static wgrad_layout lay_out(opencl_family family, const opencl_device *device,
                            const moe_matmul_wgrad_args *args, moe_mem scratch) {
    wgrad_layout layout = {.end = scratch};
    layout.end.offset += segments_bytes(&args->offsets);
    if (moe_present(&args->dw)) {
        const int tile = device->programs[family].tile;
        const moe_tensor dw = is_transposed(&args->dw) ? moe_transposed(args->dw) : args->dw;
        const int64_t tiles =
            dw.shape[0] * ceil_div(dw.shape[1], tile) * ceil_div(dw.shape[2], tile);
        layout.dw = divide(device, family, dw, tiles, row_count(args), &layout.end);
    }
    if (moe_present(&args->dbias)) {
        const int64_t pieces = args->dbias.shape[0] * ceil_div(args->dbias.shape[1], PIECE);
        layout.dbias = divide(device, main_family(device), with_axis(args->dbias, 1), pieces,
                              row_count(args), &layout.end);
    }
    return layout;
}

static int64_t accepts(opencl_family family, const opencl_device *device, const moe_op *op) {
    const moe_matmul_wgrad_args *args = (const moe_matmul_wgrad_args *)op;
    if (!family_reads(device, family, &args->g, &args->x))
        return MOE_DECLINE;
    return (int64_t)lay_out(family, device, args, (moe_mem){0}).end.offset;
}

/* Partial sums start from zero; it is sum_parts that accumulates then. */
static int32_t accumulates(const moe_matmul_wgrad_args *args, const gradient *sum) {
    return args->accumulate && sum->partials.shape[0] == sum->out.shape[0];
}

/* A transposed dw is the same sum with g and x swapped. */
static moe_status weight_gradient(opencl_family family, const moe_launch *launch,
                                  const moe_matmul_wgrad_args *args, const gradient *dw,
                                  const moe_tensor *segments) {
    const bool swap = is_transposed(&args->dw);
    const int32_t accumulate = accumulates(args, dw);
    const opencl_call call = {"matmul_wgrad",
                              dw->units,
                              {swap ? &args->x : &args->g, swap ? &args->x_index : &args->g_index,
                               swap ? &args->g : &args->x, swap ? &args->g_index : &args->x_index,
                               segments, &dw->partials},
                              &accumulate,
                              sizeof accumulate};
    const moe_status status = enqueue_from(family, launch, &call);
    return status ? status : sum_parts(launch, &dw->partials, &dw->out, segments, args->accumulate);
}

static moe_status bias_gradient(const moe_launch *launch, const moe_matmul_wgrad_args *args,
                                const gradient *dbias, const moe_tensor *segments) {
    const int32_t accumulate = accumulates(args, dbias);
    const opencl_call call = {"matmul_bias_grad",
                              dbias->units,
                              {&args->g, &args->g_index, &args->scale, segments, &dbias->partials},
                              &accumulate,
                              sizeof accumulate};
    const moe_status status = enqueue_teams(
        launch, &call, (opencl_share){dbias->part_rows, ROWS_PER_LANE, .reduces = true});
    return status ? status
                  : sum_parts(launch, &dbias->partials, &dbias->out, segments, args->accumulate);
}

static moe_status run(opencl_family family, const moe_launch *launch, const moe_op *op) {
    const moe_matmul_wgrad_args *args = (const moe_matmul_wgrad_args *)op;
    const wgrad_layout layout = lay_out(family, launch->device, args, launch->scratch);
    const opencl_tiling tiling = {(int32_t)row_count(args), 1, 0};
    moe_tensor segments;
    moe_status status = find_segments(launch, &args->offsets, tiling, &segments);
    if (status == MOE_OK && moe_present(&args->dw))
        status = weight_gradient(family, launch, args, &layout.dw, &segments);
    if (status == MOE_OK && moe_present(&args->dbias))
        status = bias_gradient(launch, args, &layout.dbias, &segments);
    return status;
}

PRODUCT_KERNEL(matmul_wgrad, mma, FAMILY_MMA);
PRODUCT_KERNEL(matmul_wgrad, shifted, FAMILY_SHIFTED);
PRODUCT_KERNEL(matmul_wgrad, tiled, FAMILY_TILED);
PRODUCT_KERNEL(matmul_wgrad, vector, FAMILY_VECTOR);

const moe_kernel *const opencl_matmul_wgrad[] = {&mma, &shifted, &tiled, &vector, NULL};

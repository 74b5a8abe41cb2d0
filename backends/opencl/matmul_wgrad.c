#include "product.h"

static int64_t accepts(opencl_family family, const opencl_device *device, const moe_op *op) {
    const moe_matmul_wgrad_args *args = (const moe_matmul_wgrad_args *)op;
    return family_reads(device, family, &args->g, &args->x) ? segments_bytes(&args->offsets)
                                                            : MOE_DECLINE;
}

/* A transposed dw is the same sum with g and x swapped. */
static moe_status weight_gradient(opencl_family family, const moe_launch *launch,
                                  const moe_matmul_wgrad_args *args, const moe_tensor *segments) {
    const int tile = ((const opencl_device *)launch->device)->programs[family].tile;
    const bool swap = is_transposed(&args->dw);
    const moe_tensor dw = swap ? moe_transposed(args->dw) : args->dw;
    const opencl_call call = {
        "matmul_wgrad",
        dw.shape[0] * ceil_div(dw.shape[1], tile) * ceil_div(dw.shape[2], tile),
        {swap ? &args->x : &args->g, swap ? &args->x_index : &args->g_index,
         swap ? &args->g : &args->x, swap ? &args->g_index : &args->x_index, segments, &dw},
        &args->accumulate,
        sizeof args->accumulate};
    return enqueue_from(family, launch, &call);
}

static moe_status bias_gradient(const moe_launch *launch, const moe_matmul_wgrad_args *args,
                                const moe_tensor *segments) {
    const opencl_call call = {"matmul_bias_grad",
                              args->dbias.shape[0] * ceil_div(args->dbias.shape[1], PIECE),
                              {&args->g, &args->g_index, &args->scale, segments, &args->dbias},
                              &args->accumulate,
                              sizeof args->accumulate};
    return enqueue(launch, &call);
}

static moe_status run(opencl_family family, const moe_launch *launch, const moe_op *op) {
    const moe_matmul_wgrad_args *args = (const moe_matmul_wgrad_args *)op;
    const int64_t rows = (moe_present(&args->g_index) ? args->g_index : args->g).shape[0];
    moe_tensor segments;
    moe_status status =
        find_segments(launch, &args->offsets, (opencl_tiling){(int32_t)rows, 1, 0}, &segments);
    if (status == MOE_OK && moe_present(&args->dw))
        status = weight_gradient(family, launch, args, &segments);
    if (status == MOE_OK && moe_present(&args->dbias))
        status = bias_gradient(launch, args, &segments);
    return status;
}

PRODUCT_KERNELS(opencl_matmul_wgrad, "matmul_wgrad", moe_matmul_wgrad_args);

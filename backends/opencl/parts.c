/* Cuts long sums into parts when a call has too few of them to fill the device. */
#include "product.h"

enum { PARTS_PER_LANE = 8 };

int64_t count_parts(const opencl_device *device, opencl_family family, int64_t units,
                    int64_t depth) {
    const opencl_program *program = &device->programs[family];
    const int64_t room = (int64_t)device->cores * program->groups_per_core;
    return larger(smaller(room / larger(units, 1), depth / program->shortest_part), 1);
}

moe_tensor take_partials(moe_mem *scratch, const moe_tensor *out, int64_t parts) {
    if (parts == 1)
        return *out;
    const int64_t matrices = out->shape[0] * parts;
    const int64_t pitch = ceil_div(out->shape[2], PIECE) * PIECE;
    const moe_mem mem = take_scratch(scratch, MOE_F32, matrices * out->shape[1], pitch).mem;
    moe_tensor partials = moe_matrices(mem, MOE_F32, matrices, out->shape[1], pitch);
    partials.shape[2] = out->shape[2];
    return partials;
}

moe_status sum_parts(const moe_launch *launch, const moe_tensor *partials, const moe_tensor *out,
                     const moe_tensor *segments, int32_t accumulate) {
    if (partials->shape[0] == out->shape[0])
        return MOE_OK;
    const opencl_call call = {"sum_parts",
                              out->shape[0] * out->shape[1] * ceil_div(out->shape[2], PIECE),
                              {partials, segments, out},
                              &accumulate,
                              sizeof accumulate};
    const int64_t parts = partials->shape[0] / out->shape[0];
    return enqueue_teams(launch, &call, (opencl_share){parts, PARTS_PER_LANE, .reduces = true});
}

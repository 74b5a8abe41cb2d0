#include "launch.h"

/* A column for each expert, one for the unowned rows on either side, and one for the end. */
static moe_tensor take_segments(moe_mem *scratch, const moe_tensor *offsets) {
    const int64_t experts = moe_present(offsets) ? offsets->shape[0] - 1 : 1;
    return take_scratch(scratch, MOE_I32, 2, experts + 3);
}

int64_t segments_bytes(const moe_tensor *offsets) {
    moe_mem scratch = {0};
    take_segments(&scratch, offsets);
    return (int64_t)scratch.offset;
}

moe_status find_segments(const moe_launch *launch, const moe_tensor *offsets, opencl_tiling tiling,
                         moe_tensor *segments) {
    moe_mem scratch = launch->scratch;
    *segments = take_segments(&scratch, offsets);
    return enqueue(launch,
                   &(opencl_call){"find_segments", 1, {offsets, segments}, &tiling, sizeof tiling});
}

moe_status find_owned_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t rows,
                           moe_tensor *segments) {
    *segments = (moe_tensor){0};
    if (!moe_present(offsets))
        return MOE_OK;
    return find_segments(launch, offsets, (opencl_tiling){(int32_t)rows, 1, 0}, segments);
}

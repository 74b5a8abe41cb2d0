/* One kernel: a gather that only copies rows. It declines the other forms of the call. */
#include "example.h"

#include <string.h>

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    const moe_gather_args *args = (const moe_gather_args *)op;
    const bool only_copies = !moe_present(&args->weights) && !moe_present(&args->slot_of_row) &&
                             !moe_present(&args->offsets) && !moe_present(&args->row_count);
    return only_copies ? 0 : MOE_DECLINE; /* 0 bytes of scratch */
}

/* Core has checked the shapes, but it cannot see the values of the index. */
static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_gather_args *args = (const moe_gather_args *)op;
    example_device *device = launch->device;
    const int32_t *index = moe_address(args->index.mem);
    const char *src = moe_address(args->src.mem);
    char *out = moe_address(args->out.mem);
    const int64_t size = moe_dtype_bytes(args->out.dtype);
    const int64_t row_bytes = args->out.shape[1] * size;

    for (int64_t row = 0; row < args->out.shape[0]; row++) {
        const int32_t token = moe_present(&args->index) ? index[row] : (int32_t)row;
        char *to = out + row * args->out.stride[0] * size;
        if (token >= 0 && token < args->src.shape[0]) {
            memcpy(to, src + token * args->src.stride[0] * size, row_bytes);
            continue;
        }
        memset(to, 0, row_bytes);
        if (token != -1)
            device->met_bad_index = true;
    }
    return MOE_OK;
}

const moe_kernel example_gather = {"example.copy", sizeof(moe_gather_args), accepts, run};

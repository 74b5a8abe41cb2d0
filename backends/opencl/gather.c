#include "launch.h"

enum {
    /* A row this wide gives every lane a piece, so it pays to read each token once. */
    WIDE_ROW = 512,
    /* Without the inverse map, tokens are read repeatedly. So narrow a band stays in the cache. */
    BAND_PIECES = 16
};

static bool is_even(const moe_tensor *rows) {
    return rows->dtype != MOE_U8 ||
           ((rows->mem.offset | rows->shape[1] | rows->stride[0]) & 1) == 0;
}

/* The same rows as 16-bit words. The kernels do not convert what they do not weigh. */
static moe_tensor as_words(moe_tensor rows) {
    rows.shape[1] = rows.shape[1] * moe_dtype_bytes(rows.dtype) / 2;
    rows.stride[0] = rows.stride[0] * moe_dtype_bytes(rows.dtype) / 2;
    rows.dtype = MOE_F16;
    return rows;
}

static int32_t count_slots(const moe_gather_args *args) {
    const moe_tensor *slots = moe_present(&args->weights) ? &args->weights : &args->row_of_slot;
    return moe_present(slots) ? (int32_t)moe_elements(slots) : INT32_MAX;
}

/* The rows as the kernels see them. */
static moe_tensor presented(const moe_gather_args *args, moe_tensor rows) {
    const bool words = !moe_present(&args->weights) && is_even(&args->src) && is_even(&args->out);
    return words ? as_words(rows) : rows;
}

/* Absent unless each token is to be read once, which takes enough of them to occupy the cores. */
static moe_tensor take_writers(const opencl_device *device, const moe_gather_args *args,
                               moe_mem *scratch) {
    const moe_tensor out = presented(args, args->out);
    if (!moe_elements(&args->row_of_slot) || out.dtype == MOE_U8 || out.shape[1] < WIDE_ROW ||
        args->src.shape[0] < device->cores)
        return (moe_tensor){0};
    return take_scratch(scratch, MOE_I32, 1, out.shape[0]);
}

static int64_t accepts(void *device, const moe_op *op) {
    const moe_gather_args *args = (const moe_gather_args *)op;
    moe_mem scratch = {0};
    take_writers(device, args, &scratch);
    return as_words(args->out).shape[1] <= INT32_MAX ? (int64_t)scratch.offset : MOE_DECLINE;
}

static moe_status enqueue_as(const moe_launch *launch, opencl_call call, const char *kernel,
                             int64_t units) {
    call.kernel = kernel;
    call.units = units;
    return enqueue(launch, &call);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_gather_args *args = (const moe_gather_args *)op;
    const moe_tensor src = presented(args, args->src);
    const moe_tensor out = presented(args, args->out);
    moe_mem scratch = launch->scratch;
    const moe_tensor writers = take_writers(launch->device, args, &scratch);
    const int64_t row_pieces = ceil_div(out.shape[1], PIECE);
    const bool banded = row_pieces > BAND_PIECES && out.shape[0] >= 2 * src.shape[0];
    const struct {
        int32_t slot_count, band_pieces;
    } gathering = {count_slots(args), banded ? BAND_PIECES : (int32_t)row_pieces};
    const opencl_call call = {"gather_bytes", out.shape[0],
                              .tensors = {&src, &args->index, &args->weights, &args->slot_of_row,
                                          &args->row_of_slot, &args->slot_offsets, &out,
                                          &args->offsets, &args->row_count, &writers},
                              .options = &gathering, .options_bytes = sizeof gathering};

    if (out.dtype == MOE_U8)
        return enqueue_teams(launch, &call, (opencl_share){out.shape[1], IN_FLIGHT, false});
    if (moe_present(&writers)) {
        const moe_status status = enqueue_as(launch, call, "gather_tokens", src.shape[0]);
        return status ? status
                      : enqueue_as(launch, call, "gather_missed",
                                   units_for(launch->device, out.shape[0]));
    }
    if (main_family(launch->device) == FAMILY_VECTOR)
        return enqueue_as(launch, call, "gather_rows", out.shape[0]);
    const int64_t band_units =
        units_for(launch->device, ceil_div(out.shape[0] * gathering.band_pieces, IN_FLIGHT));
    const int64_t bands = banded ? ceil_div(row_pieces, BAND_PIECES) : 1;
    return enqueue_as(launch, call, "gather_rows", bands * band_units);
}

const moe_kernel opencl_gather = {"team.gather", sizeof(moe_gather_args), accepts, run};

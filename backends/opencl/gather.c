#include "launch.h"

/* Rows this wide give every lane a piece, so it pays to read each token once. */
enum { WIDE_ROW = 512 };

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

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return as_words(((const moe_gather_args *)op)->out).shape[1] <= INT32_MAX ? 0 : MOE_DECLINE;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_gather_args *args = (const moe_gather_args *)op;
    const bool words = !moe_present(&args->weights) && is_even(&args->src) && is_even(&args->out);
    const moe_tensor src = words ? as_words(args->src) : args->src;
    const moe_tensor out = words ? as_words(args->out) : args->out;
    const int32_t slot_count = count_slots(args);
    const int64_t pieces = out.shape[0] * ceil_div(out.shape[1], PIECE);
    opencl_call call = {"gather_rows",
                        units_for(launch->device, ceil_div(pieces, IN_FLIGHT)),
                        {&src, &args->index, &args->weights, &args->slot_of_row, &out},
                        &slot_count,
                        sizeof slot_count};
    if (out.dtype == MOE_U8) {
        call.kernel = "gather_bytes";
        call.units = out.shape[0];
    } else if (moe_elements(&args->row_of_slot) && moe_elements(&src) && out.shape[1] >= WIDE_ROW) {
        call.kernel = "gather_tokens";
        call.units = src.shape[0];
        call.tensors[5] = &args->row_of_slot;
        call.tensors[6] = &args->slot_offsets;
    }
    return enqueue(launch, &call);
}

const moe_kernel opencl_gather = {"team.gather", sizeof(moe_gather_args), accepts, run};

/* Which second calls a launch of the GEMM can take on. */
#include "row_factors.cuh"

namespace {

/* As the first product of a chain. */
bool can_lead(const moe_matmul_act_args &up) {
    return !teams_activate(up) && !is_shifted(up.x, up.index);
}

/* As the second. */
bool can_follow(const moe_matmul_args &down) {
    return moe_present(&down.offsets) && down.skip_unowned && is_16_bit(down.out) &&
           chunked(down.out) && !is_shifted(down.x, down.index);
}

/* Whether that is sooner than its `own` kernel, given that it needs no launch. What the streamed
 * product gains on the GEMM at aligned widths, a chain gains too. */
bool should_follow(const void *device, const moe_matmul_args &down, const moe_kernel *own) {
    if (own != &sm90_tiled_matmul.suited && own != &sm90_stream_matmul.suited)
        return own == &sm90_matmul;
    const RowFactors rows = RowFactors::of(device, down);
    return rows.acceptable() && rows.cut.microseconds - GemmTime::LAUNCH - GemmTime::SCHEDULE <
                                    sm90_tiled_microseconds(device, &down);
}

/* In the spare time of a weight gradient's epilogue. */
bool can_ride(const moe_combine_args &combine, int32_t dtype) {
    return combine.src.dtype == dtype && combine.out.shape[1] % CHUNK == 0 &&
           moe_elements(&combine.out) / CHUNK <= INT32_MAX &&
           rows_aligned(combine.src, VECTOR_BYTES) && rows_aligned(combine.add, VECTOR_BYTES) &&
           rows_aligned(combine.out, VECTOR_BYTES);
}

} // namespace

bool sm90_carries(void *device, const moe_kernel *kernel, const moe_op *op, const moe_kernel *own,
                  const moe_op *rider) {
    if (kernel == &sm90_matmul_act)
        return can_lead(args_of<moe_matmul_act_args>(op)) &&
               can_follow(args_of<moe_matmul_args>(rider)) &&
               should_follow(device, args_of<moe_matmul_args>(rider), own);
    return kernel == &sm90_matmul_wgrad && rider->code == MOE_OP_COMBINE &&
           can_ride(args_of<moe_combine_args>(rider), args_of<moe_matmul_wgrad_args>(op).g.dtype);
}

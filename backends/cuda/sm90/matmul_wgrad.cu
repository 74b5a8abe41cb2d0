/* The weight gradient on the GEMM. */
#include "weight_gradient.cuh"

namespace {

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    if (!moe_present(&args.dw) || moe_present(&args.dbias))
        return MOE_DECLINE;
    const WeightGradient gradient(device, args);
    return gradient.shape.is_taken_as_it_lies(gradient.cut)
               ? scratch_bytes_of(gradient.shape, gradient.cut, args.dw.shape[0])
               : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    const WeightGradient gradient(launch->device, args);
    MapMaker maps(launch);
    Chain chain = {{gradient.describe(maps)}, 1};
    chain.row_runs = gradient.shape.runs_of_k(gradient.cut);
    chain.schedule = schedule_in(launch, gradient.cut.scheduled);
    if (launch->rider) {
        const auto &combine = args_of<moe_combine_args>(launch->rider);
        chain.rider = combine_of<uint16_t>(combine, device_of(launch));
        chain.rider_tokens = int(combine.out.shape[0]);
    }
    return enqueue_into(launch, chain, maps, gradient.shape, gradient.cut, args.accumulate,
                        args.g.dtype);
}

} // namespace

const moe_kernel sm90_matmul_wgrad = {"sm90.gemm", sizeof(moe_matmul_wgrad_args), accepts, run};

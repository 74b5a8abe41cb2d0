/* The weight gradient on the GEMM. */
#include "weight_gradient.cuh"

namespace {

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    if (!moe_present(&args.dw) || moe_present(&args.dbias))
        return MOE_DECLINE;
    const WeightGradient gradient(device, args);
    const GemmShape &shape = gradient.shape;
    const GemmCut &cut = gradient.cut;
    if (!cut.is_possible() || cut.copies_a || shape.copied_b > 0)
        return MOE_DECLINE;
    return shape.has_runs(cut)
               ? cut_scratch_bytes(shape.runs_of_k(cut), shape.c.shape[1], shape.c.shape[2])
               : schedule_bytes(moe_present(&args.offsets), shape.work.experts);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    const WeightGradient gradient(launch->device, args);
    MapMaker maps(launch);
    Chain chain = {{gradient.describe(maps)}, 1};
    chain.runs = gradient.shape.runs_of_k(gradient.cut);
    chain.schedule = schedule_in(launch, gradient.cut.scheduled);
    if (launch->rider) {
        const auto &combine = args_of<moe_combine_args>(launch->rider);
        chain.rider = combine_of<uint16_t>(combine, device_of(launch));
        chain.rider_tokens = int(combine.out.shape[0]);
    }
    return enqueue_into(launch, chain, maps, gradient.shape.c, args.accumulate, args.g.dtype,
                        chain.runs);
}

} // namespace

const moe_kernel sm90_matmul_wgrad = {"sm90.gemm", sizeof(moe_matmul_wgrad_args), accepts, run};

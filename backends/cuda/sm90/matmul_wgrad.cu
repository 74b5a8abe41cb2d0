/* The weight gradient on the GEMM. */
#include "estimates/gradient_cuts.cuh"

namespace {

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    if (!is_hopper(device) || !moe_present(&args.dw) || moe_present(&args.dbias))
        return MOE_DECLINE;
    const WeightGradient gradient = WeightGradient::of(args);
    const moe_tensor stored = as_stored(args.dw);
    if (!gradient.a_in_place() || gradient.copied_elements() > 0 || !gradient.within_limits())
        return MOE_DECLINE;
    const Runs runs = GradientCuts(device, args, gradient).runs;
    return runs.limit > 1 ? cut_scratch_bytes(runs, stored.shape[1], stored.shape[2])
                          : schedule_bytes(moe_present(&args.offsets), stored.shape[0]);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    const WeightGradient gradient = WeightGradient::of(args);
    const moe_tensor stored = as_stored(gradient.c);
    const Runs runs = GradientCuts(launch->device, args, gradient).runs;
    Chain chain = {{gradient.cut(launch->device, runs)}, 1};
    Product &product = chain.links[0];

    MapMaker maps(launch);
    set_a(product, maps, gradient.a, gradient.index);
    product.b_map = maps.ragged(gradient.b);
    if (launch->rider) {
        const auto &combine = args_of<moe_combine_args>(launch->rider);
        chain.rider = combine_of<uint16_t>(combine, device_of(launch));
        chain.rider_tokens = int(combine.out.shape[0]);
    }
    return enqueue_into(launch, chain, maps, stored, args.accumulate, gradient.a.dtype,
                        {data_of<const int32_t>(args.offsets), int(stored.shape[0]), false, runs});
}

} // namespace

const moe_kernel sm90_matmul_wgrad = {"sm90.gemm", sizeof(moe_matmul_wgrad_args), accepts, run};

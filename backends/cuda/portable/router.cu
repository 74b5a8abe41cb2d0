/* route and plan in one block, for a few tokens whose logits are given. The ids pass from one to
 * the other in shared memory. */
#include "kernels.h"
#include "plan.cuh"
#include "route.cuh"

namespace {

/* With more turns than two for a warp, separate launches are done sooner. */
constexpr int MAX_TOKENS = 2 * PLAN_WARPS;

__global__ void __launch_bounds__(PLAN_THREADS) route_and_plan(RouteCall call, Plan plan) {
    __shared__ int32_t ids[MAX_TOKENS * WARP];
    await_earlier_kernels();
    for (int token = warp_id(); token < call.tokens; token += PLAN_WARPS) {
        const Route route = call.route(token);
        if (lane_id() < plan.top_k)
            ids[token * plan.top_k + lane_id()] = route.id;
    }
    __syncthreads();
    plan.ids = {ids, false};
    plan.tokens = {};
    plan.table = nullptr;
    plan.align = 1;
    plan.capacity = 0;
    plan_block(plan);
}

int64_t accepts(void *, const moe_op *op) {
    const auto &args = args_of<moe_router_args>(op);
    const bool fits = args.logits.shape[0] <= MAX_TOKENS && args.routing.top_k <= WARP &&
                      args.maps.offsets.shape[0] - 1 <= PLAN_WINDOW;
    return fits && !moe_present(&args.x) ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_router_args>(op);
    const moe_plan_args plan_args = {{}, 1, 0, args.ids, {}, args.expert_map, args.maps};
    const Plan plan = plan_of(plan_args, device_of(launch));
    return enqueue(launch, route_and_plan, 1, PLAN_THREADS, plan.shared_bytes(),
                   route_call_of(args, device_of(launch)), plan);
}

} // namespace

moe_kernel portable_router = {"portable.one_block", sizeof(moe_router_args), accepts, run};

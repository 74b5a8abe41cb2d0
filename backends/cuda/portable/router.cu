/* route and plan in one block, for a few tokens whose logits are given. The ids pass from one to
 * the other in shared memory. */
#include "kernels.h"
#include "plan.cuh"
#include "route_sorted.cuh"

namespace {

/* The two use the same dynamic shared memory in turn. */
template <class Sorted>
__global__ void __launch_bounds__(PLAN_THREADS, 1) route_and_plan(RouteCall call, Plan plan) {
    __shared__ int32_t shared_ids[PLAN_THREADS];
    const AnyInts ids = call.ids;
    call.ids = plan.source.ids = {shared_ids, false};
    await_earlier_kernels();
    if (warp_id() * Sorted::TOKENS < call.tokens) {
        const int token = int(threadIdx.x) / (WARP / Sorted::TOKENS);
        auto *memory = reinterpret_cast<typename Sorted::Memory *>(dynamic_shared());
        Sorted(call, memory[warp_id()], least(token, call.tokens - 1)).route(token < call.tokens);
    }
    __syncthreads();
    if (int(threadIdx.x) < plan.slots)
        ids.set(threadIdx.x, shared_ids[threadIdx.x]);

    /* The compiler drops the code for what these rule out. */
    plan.source.tokens = {};
    plan.source.owners = plan.source.local_experts;
    plan.offsets_copy = {};
    plan.table = nullptr;
    plan.align = 1;
    plan.capacity = 0;
    plan_block<1>(plan, [] {});
}

/* The warps that route, or 0 if one block cannot do it all. */
int routing_warps(const RouteCall &call) {
    const auto warps = [&](auto tag) {
        return ceil_div(most(int64_t(call.tokens), 1), decltype(tag)::type::TOKENS);
    };
    const int64_t count = with_sorted_router(call.router, warps, [] { return int64_t(0); });
    return count * WARP <= PLAN_THREADS ? int(count) : 0;
}

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_router_args>(op);
    const RouteCall call = route_call_of(args, device_of(device));
    const bool fits = routing_warps(call) > 0 && moe_elements(&args.ids) <= PLAN_THREADS &&
                      args.maps.offsets.shape[0] - 1 <= PLAN_WINDOW;
    return fits && !moe_present(&args.x) && sortable(args, call.router) ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_router_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const Plan plan =
        plan_of({{}, 1, 0, args.ids, {}, args.expert_map, args.maps, {}, 0}, device_of(launch));
    const int warps = routing_warps(call);
    const auto run_with = [&](auto tag) {
        using Sorted = typename decltype(tag)::type;
        return enqueue(launch, route_and_plan<Sorted>, 1, most(plan.threads(1), warps * WARP),
                       most(plan.shared_bytes(1), warps * sizeof(typename Sorted::Memory)), call,
                       plan);
    };
    return with_sorted_router(call.router, run_with, [] { return MOE_UNSUPPORTED; });
}

} // namespace

moe_kernel portable_router = {"portable.one_block", sizeof(moe_router_args), accepts, run};

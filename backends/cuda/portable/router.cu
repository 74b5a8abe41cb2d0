/* route and plan in one launch, for a few tokens whose logits are given. Each block of a cluster
 * routes a run of the tokens and then sorts their slots, whose ids it has kept in shared memory.
 *
 * A thread has at most one slot, and few keys. With more, launches on every processor are sooner.
 */
#include "kernels.h"
#include "plans/block.cuh"
#include "routing/sieve.cuh"

namespace {

__global__ void __launch_bounds__(PLAN_THREADS, 1)
    route_and_plan(RouteCall call, SieveLayout layout, Plan plan, int block_tokens) {
    __shared__ int32_t shared_ids[PLAN_THREADS];
    const AnyInts ids = call.ids;
    call.ids = plan.source.ids = {shared_ids - plan.first_slot(), false};
    join_cluster(plan);
    await_earlier_kernels();

    /* This becomes the tile's memory afterwards. */
    auto &memory = reinterpret_cast<WarpRanking::Memory *>(dynamic_shared())[warp_id()];
    const WarpRanking ranking(memory, layout.team, call.router.routing.top_k);
    const int begin = int(blockIdx.x) * block_tokens,
              end = least(begin + block_tokens, call.tokens);
    const int token = begin + int(threadIdx.x >> layout.team.lane_shift);
    if (begin + (warp_id() * WARP >> layout.team.lane_shift) < end)
        SmallSieve(call, layout, ranking, least(token, end - 1)).route(token < end);
    __syncthreads();
    if (const uint32_t slot = plan.first_slot() + threadIdx.x; slot < plan.end_slot())
        ids.set(slot, shared_ids[threadIdx.x]);

    /* The compiler drops the code for what these rule out. */
    plan.source.tokens = {};
    plan.source.owners = plan.source.local_experts;
    plan.offsets_copy = {};
    plan.table = nullptr;
    plan.align = 1;
    plan.capacity = 0;
    plan_block<1>(plan);
}

struct Job {
    RouteCall call;
    SieveLayout layout;
    Plan plan;
    int64_t tokens, lanes, slots; /* of a block */

    Job(const moe_router_args &args, const gpu_device &device)
        : call(route_call_of(args, device)),
          layout(SieveLayout::narrow(args, call.router, gpu_cluster_limit(device) * PLAN_THREADS)),
          plan(plan_of({{}, 1, 0, 0, args.ids, {}, args.expert_map, args.maps, {}}, device)) {
        const int64_t all_lanes = int64_t(call.tokens) << layout.team.lane_shift;
        plan.cluster = most(all_lanes, plan.slots) <= PLAN_THREADS ? 1 : gpu_cluster_limit(device);
        tokens = ceil_div(int64_t(call.tokens), plan.cluster);
        lanes = tokens << layout.team.lane_shift;
        slots = tokens * args.routing.top_k;
    }
};

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_router_args>(op);
    const Job job(args, device_of(device));
    const bool fits = job.layout.fits(job.call.router) && job.layout.held <= SIEVE_FEW_HELD &&
                      most(job.lanes, job.slots) <= PLAN_THREADS &&
                      job.plan.source.local_experts <= PLAN_WINDOW;
    return fits && !moe_present(&args.x) && !args.routing.replay ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    Job job(args_of<moe_router_args>(op), device_of(launch));
    Plan &plan = job.plan;
    const int warps = ceil_div(int(job.lanes), WARP);
    plan.slots_per_block = int(job.slots);
    plan.inbox_offset = int(most(plan.tile_bytes(1), warps * sizeof(WarpRanking::Memory)));
    return enqueue(launch, route_and_plan, Grid(plan.cluster, plan.cluster),
                   most(plan.threads(1), warps * WARP), plan.inbox_offset + plan.inbox_bytes(),
                   job.call, job.layout, plan, int(job.tokens));
}

} // namespace

moe_kernel portable_router = {"portable.one_launch", sizeof(moe_router_args), accepts, run};

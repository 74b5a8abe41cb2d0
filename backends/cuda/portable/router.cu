/* route and plan in one launch, for logits that are given. Each block of a cluster routes a run of
 * the tokens and then sorts their slots, whose ids it has kept in shared memory. */
#include "kernels.h"
#include "plan.cuh"
#include "route_sieve.cuh"

namespace {

/* A block routes its tokens in turns, and sorts their slots in steps. Past these limits, or with
 * many keys that take arithmetic, a cluster loses more time on the device than it saves the host.
 */
constexpr int MAX_TURNS = 2, MAX_STEPS = 2;

struct Share {
    SieveLayout layout;
    int tokens;     /* of a block */
    int ids_offset; /* in the dynamic shared memory */
};

template <class Sieve>
__global__ void __launch_bounds__(PLAN_THREADS, 1)
    route_and_plan(RouteCall call, Plan plan, Share share) {
    const AnyInts ids = call.ids;
    auto *shared_ids = reinterpret_cast<int32_t *>(dynamic_shared() + share.ids_offset);
    call.ids = plan.source.ids = {shared_ids - plan.first_slot(), false};
    join_cluster(plan);
    await_earlier_kernels();

    /* This becomes the tile's memory afterwards. */
    SieveMemory &memory = reinterpret_cast<SieveMemory *>(dynamic_shared())[warp_id()];
    const int shift = share.layout.lane_shift, begin = int(blockIdx.x) * share.tokens;
    const int end = least(begin + share.tokens, call.tokens);
#pragma unroll 1
    for (int first = begin + (warp_id() * WARP >> shift); first < end;
         first += int(blockDim.x) >> shift) {
        const int token = first + (lane_id() >> shift);
        Sieve(call, share.layout, memory, least(token, end - 1)).route(token < end);
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t slot = plan.first_slot() + threadIdx.x; slot < plan.end_slot();
         slot += blockDim.x)
        ids.set(slot, int(call.ids.get(slot)));

    /* The compiler drops the code for what these rule out. */
    plan.source.tokens = {};
    plan.source.owners = plan.source.local_experts;
    plan.offsets_copy = {};
    plan.table = nullptr;
    plan.align = 1;
    plan.capacity = 0;
    if (plan.slots_per_block <= PLAN_THREADS)
        plan_block<1>(plan);
    else
        plan_block<MAX_STEPS>(plan);
}

struct Job {
    RouteCall call;
    Plan plan;
    Share share;

    Job(const moe_router_args &args, const gpu_device &device)
        : call(route_call_of(args, device)),
          plan(plan_of({{}, 1, 0, args.ids, {}, args.expert_map, args.maps, {}, 0}, device)) {
        const int limit = gpu_cluster_limit(device);
        share.layout = SieveLayout::of(args, call.router, limit * PLAN_THREADS);
        const int64_t lanes = int64_t(call.tokens) << share.layout.lane_shift;
        plan.cluster = lanes <= PLAN_THREADS ? 1 : limit;
        share.tokens = int(ceil_div(int64_t(call.tokens), plan.cluster));
    }

    int64_t lanes() const { return int64_t(share.tokens) << share.layout.lane_shift; }

    moe_status run(const moe_launch *launch) {
        plan.slots_per_block = share.tokens * call.router.routing.top_k;
        const int steps = plan.slots_per_block <= PLAN_THREADS ? 1 : MAX_STEPS;
        const int warps = ceil_div(least(int(lanes()), PLAN_THREADS), WARP);
        plan.inbox_offset = int(most(plan.tile_bytes(steps), warps * sizeof(SieveMemory)));
        share.ids_offset = plan.inbox_offset + int(plan.inbox_bytes());
        return enqueue(launch,
                       share.layout.held <= SIEVE_MIN_HELD ? route_and_plan<SmallSieve>
                                                           : route_and_plan<PlainSieve>,
                       Grid(plan.cluster, plan.cluster), most(plan.threads(steps), warps * WARP),
                       share.ids_offset + plan.slots_per_block * sizeof(int32_t), call, plan,
                       share);
    }
};

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_router_args>(op);
    const Job job(args, device_of(device));
    const SieveLayout &layout = job.share.layout;
    const bool fits =
        layout.fits(job.call.router) &&
        layout.held <= (job.call.router.ranks_logits() ? SIEVE_MAX_HELD : SIEVE_MIN_HELD) &&
        job.lanes() <= MAX_TURNS * PLAN_THREADS &&
        int64_t(job.share.tokens) * args.routing.top_k <= MAX_STEPS * PLAN_THREADS &&
        job.plan.source.local_experts <= PLAN_WINDOW;
    return fits && !moe_present(&args.x) && !args.routing.replay ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    return Job(args_of<moe_router_args>(op), device_of(launch)).run(launch);
}

} // namespace

moe_kernel portable_router = {"portable.one_launch", sizeof(moe_router_args), accepts, run};

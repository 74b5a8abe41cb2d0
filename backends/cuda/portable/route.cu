/* Logits to ids and weights through the sieve, which leaves to routing/merge.cu the calls that are
 * sooner done there; or by a warp a token, which takes any call. */
#include "kernels.h"
#include "routing/merge.cuh"
#include "routing/sieve.cuh"

namespace {

constexpr int SIEVE_WARPS = 4, SIEVE_THREADS = SIEVE_WARPS * WARP;

template <class Sieve>
__global__ void __launch_bounds__(Sieve::THREADS, 1)
    route_by_sieve(RouteCall call, int32_t *slot_numbers, SieveLayout layout) {
    __shared__ WarpRanking::Memory memory[SIEVE_WARPS];
    const WarpRanking ranking(memory[warp_id()], layout.team, call.router.routing.top_k,
                              layout.by_buckets);
    await_earlier_kernels();
    const uint32_t token = (blockIdx.x * SIEVE_THREADS + threadIdx.x) >> layout.team.lane_shift;
    const bool exists = token < uint32_t(call.tokens);
    Sieve(call, layout, ranking, exists ? int(token) : 0).route(exists);
    call.number_slots(slot_numbers);
}

template <bool PLAIN>
using WideSieve = Sieve<SIEVE_HELD, PLAIN, true, BlockRanking>;

template <class Sieve>
__global__ void __launch_bounds__(Sieve::THREADS, 1)
    route_by_wide_sieve(RouteCall call, int32_t *slot_numbers, SieveLayout layout) {
    const BlockRanking ranking(layout, call.router.routing);
    await_earlier_kernels();
    Sieve(call, layout, ranking, int(blockIdx.x >> layout.team.block_shift)).route(true);
    call.number_slots(slot_numbers);
}

__global__ void __launch_bounds__(TILE_THREADS, 3)
    route_by_warp(RouteCall call, int32_t *slot_numbers, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_row([&](int token, bool exists) {
        if (exists)
            route_token<false>(call.router, TokenLogits{call.logits, token}, call.ids, call.weights,
                               token * call.router.routing.top_k);
    });
    call.number_slots(slot_numbers);
}

/* A lane pays for all the keys that it could hold. */
auto kernel_for(const SieveLayout &layout, const Router &router) {
    constexpr int HALF = SIEVE_HELD / 2, THREE_QUARTERS = SIEVE_HELD * 3 / 4;
    const int held = layout.held;
    if (layout.team.wide())
        return router.ranks_logits() ? route_by_wide_sieve<WideSieve<true>>
                                     : route_by_wide_sieve<WideSieve<false>>;
    if (held <= SIEVE_FEW_HELD)
        return route_by_sieve<SmallSieve>;
    if (!router.ranks_logits())
        return held <= THREE_QUARTERS ? route_by_sieve<Sieve<THREE_QUARTERS, false>>
                                      : route_by_sieve<Sieve<SIEVE_HELD, false>>;
    return held <= HALF              ? route_by_sieve<Sieve<HALF, true>>
           : held <= SIEVE_HELD      ? route_by_sieve<Sieve<SIEVE_HELD, true>>
           : held <= SIEVE_MOST_HELD ? route_by_sieve<Sieve<SIEVE_MOST_HELD, true>>
                                     : route_by_sieve<Sieve<SIEVE_HELD, true, true>>;
}

/* The sieve pays for each slot, and merging for each expert: less if its words hold whole keys. A
 * lane of the sieve also has fixed costs that need several keys to pay for, though they count only
 * once the processors are full. Nor does a block pay that is there only for many groups. */
bool merging_is_sooner(const RouteCall &call, const SieveLayout &sieve, const MergeLayout &merge,
                       const gpu_device &device) {
    constexpr int FULL_THREADS = 768, FULL_SLOTS = 1400, LONGEST_ROW = 4096;
    const Router &router = call.router;
    const int lanes = sieve.team.lanes(), top_k = router.routing.top_k;
    const bool busy = int64_t(call.tokens) * top_k > device.processors * FULL_SLOTS;
    const int experts_a_slot = ceil_div(router.experts, top_k);
    if (sieve.team.wide()) {
        const bool is_short = busy ? experts_a_slot <= (merge.exact ? 8 : 4)
                                   : router.experts <= (merge.exact ? 1024 : 384);
        return router.experts <= LONGEST_ROW &&
               (router.routing.groups > WARP || (top_k > SIEVE_SLOTS * WARP && is_short));
    }
    if (busy && !router.drops_groups() && experts_a_slot <= (merge.exact ? 6 : 4))
        return true;
    /* The keys of a lane that do not pay for its fixed costs. */
    const int few = top_k > MOST_KEPT / 2 || router.drops_groups() ? 7 : 12;
    return router.experts <= few * lanes &&
           int64_t(call.tokens) * lanes > device.processors * FULL_THREADS;
}

int64_t accepts_by_sieve(void *handle, const moe_op *op) {
    constexpr size_t STATIC_BYTES = 1024;
    const gpu_device &device = device_of(handle);
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device);
    const SieveLayout layout = SieveLayout::best(args, call.router, device);
    const MergeLayout merge = MergeLayout::of(args, call.router, device);
    if (merging_is_sooner(call, layout, merge, device) && merge.fits(call, device))
        return MOE_DECLINE;
    const bool fits =
        layout.fits(call.router) &&
        call.tokens <= INT32_MAX >> (layout.team.lane_shift + layout.team.block_shift) &&
        BlockRanking::bytes(layout, call.router.routing) + STATIC_BYTES <=
            size_t(device.shared_bytes);
    return fits ? 0 : MOE_DECLINE;
}

moe_status run_by_sieve(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const SieveLayout layout = SieveLayout::best(args, call.router, device_of(launch));
    const Team team = layout.team;
    const int threads = team.wide() ? team.lanes() : SIEVE_THREADS;
    const auto blocks =
        unsigned(ceil_div(int64_t(call.tokens), threads / team.lanes()) * team.blocks());
    const size_t bytes = team.wide()         ? BlockRanking::bytes(layout, call.router.routing)
                         : layout.by_buckets ? SIEVE_WARPS * WarpRanking::BUCKET_BYTES
                                             : 0;
    return enqueue(launch, kernel_for(layout, call.router), Grid(blocks, team.blocks()), threads,
                   bytes, call, data_of<int32_t>(args.slot_numbers), layout);
}

moe_status run_by_warp(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const Tiling tiling(call.tokens, call.router.experts, 1, WARP);
    return enqueue(launch, route_by_warp, tiling.row_grid(), TILE_THREADS, 0, call,
                   data_of<int32_t>(args.slot_numbers), tiling);
}

} // namespace

moe_kernel portable_route_sieve = {"portable.sieve", sizeof(moe_route_args), accepts_by_sieve,
                                   run_by_sieve};
moe_kernel portable_route_warp = {"portable.warp", sizeof(moe_route_args), accepts_all,
                                  run_by_warp};

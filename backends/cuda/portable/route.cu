/* Logits to ids and weights: through the sieve where it applies, or by a warp a token. */
#include "kernels.h"
#include "route_sieve.cuh"

namespace {

constexpr int SIEVE_WARPS = 4, SIEVE_THREADS = SIEVE_WARPS * WARP;

/* For the whole grid. */
DEVICE void number_slots(const RouteCall &call, int32_t *numbers) {
    const uint32_t top_k = call.router.routing.top_k, slots = numbers ? call.tokens * top_k : 0;
#pragma unroll 1
    for (uint32_t slot = blockIdx.x * blockDim.x + threadIdx.x; slot < slots;
         slot += gridDim.x * blockDim.x)
        numbers[slot] = int(slot % top_k * call.tokens + slot / top_k);
}

template <class Sieve>
__global__ void __launch_bounds__(Sieve::THREADS, 1)
    route_by_sieve(RouteCall call, int32_t *slot_numbers, SieveLayout layout) {
    __shared__ SieveMemory memory[SIEVE_WARPS];
    await_earlier_kernels();
    const uint32_t token = (blockIdx.x * SIEVE_THREADS + threadIdx.x) >> layout.lane_shift;
    const bool exists = token < uint32_t(call.tokens);
    Sieve(call, layout, memory[warp_id()], exists ? int(token) : 0).route(exists);
    number_slots(call, slot_numbers);
}

__global__ void __launch_bounds__(TILE_THREADS, 3)
    route_by_warp(RouteCall call, int32_t *slot_numbers, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_row([&](int token, bool exists) {
        if (exists)
            call.route<true>(token);
    });
    number_slots(call, slot_numbers);
}

/* Few tokens are done soonest with a block on every processor. */
SieveLayout layout_of(const moe_route_args &args, const Router &router, const gpu_device &device) {
    return SieveLayout::of(args, router, int64_t(device.processors) * SIEVE_THREADS * 2);
}

int64_t accepts_by_sieve(void *device, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(device));
    const SieveLayout layout = layout_of(args, call.router, device_of(device));
    return layout.fits(call.router) && call.tokens <= INT32_MAX >> layout.lane_shift ? 0
                                                                                     : MOE_DECLINE;
}

moe_status run_by_sieve(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const SieveLayout layout = layout_of(args, call.router, device_of(launch));
    const auto blocks =
        unsigned(ceil_div(int64_t(call.tokens), SIEVE_THREADS >> layout.lane_shift));
    const auto kernel = layout.held <= SIEVE_MIN_HELD       ? route_by_sieve<SmallSieve>
                        : !call.router.ranks_logits()       ? route_by_sieve<GeneralSieve>
                        : layout.held <= SIEVE_MAX_HELD / 2 ? route_by_sieve<HalfSieve>
                                                            : route_by_sieve<PlainSieve>;
    return enqueue(launch, kernel, blocks, SIEVE_THREADS, 0, call,
                   data_of<int32_t>(args.slot_numbers), layout);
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

/* Logits to ids and weights: by sorting networks where they apply, or by a warp a token. */
#include "kernels.h"
#include "route_sorted.cuh"
#include "tiling.cuh"

namespace {

constexpr int SORTED_WARPS = 4, SORTED_THREADS = SORTED_WARPS * WARP;

/* For up to 1024 experts. */
using LargestRouter = SortedRouter<32, 32>;

/* For the whole grid. */
DEVICE void number_slots(const RouteCall &call, int32_t *numbers) {
    const uint32_t top_k = call.router.routing.top_k, slots = numbers ? call.tokens * top_k : 0;
#pragma unroll 1
    for (uint32_t slot = blockIdx.x * blockDim.x + threadIdx.x; slot < slots;
         slot += gridDim.x * blockDim.x)
        numbers[slot] = int(slot % top_k * call.tokens + slot / top_k);
}

template <class Sorted>
__global__ void __launch_bounds__(FILLING_THREADS * 16 / Sorted::KEYS, 1)
    route_sorted(RouteCall call, int32_t *slot_numbers) {
    __shared__ typename Sorted::Memory memory[SORTED_WARPS];
    await_earlier_kernels();
    const uint32_t token = (blockIdx.x * blockDim.x + threadIdx.x) / (WARP / Sorted::TOKENS);
    const bool exists = token < uint32_t(call.tokens);
    Sorted(call, memory[warp_id()], exists ? int(token) : 0).route(exists);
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

int64_t accepts_sorted(void *device, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(device));
    const bool fits = LargestRouter::fits(call.router) && call.tokens <= INT32_MAX / WARP;
    return fits && sortable(args, call.router) ? 0 : MOE_DECLINE;
}

moe_status run_sorted(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const auto run = [&](auto tag) {
        using Sorted = typename decltype(tag)::type;
        const unsigned blocks = ceil_div(call.tokens, SORTED_WARPS * Sorted::TOKENS);
        return enqueue(launch, route_sorted<Sorted>, blocks, SORTED_THREADS, 0, call,
                       data_of<int32_t>(args.slot_numbers));
    };
    return with_sorted_router(call.router, run, [&] { return run(Tag<LargestRouter>()); });
}

moe_status run_by_warp(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const RouteCall call = route_call_of(args, device_of(launch));
    const Tiling tiling(call.tokens, call.router.experts, 1, WARP, WARP);
    return enqueue(launch, route_by_warp, tiling.row_grid(), TILE_THREADS, 0, call,
                   data_of<int32_t>(args.slot_numbers), tiling);
}

} // namespace

moe_kernel portable_route_sorted = {"portable.sorted", sizeof(moe_route_args), accepts_sorted,
                                    run_sorted};
moe_kernel portable_route_warp = {"portable.warp", sizeof(moe_route_args), accepts_all,
                                  run_by_warp};

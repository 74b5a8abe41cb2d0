/* Logits to ids and weights, with a warp for each token. */
#include "kernels.h"
#include "route.cuh"
#include "tiling.cuh"

namespace {

__global__ void __launch_bounds__(TILE_THREADS, 4) route(RouteCall call, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_row([&](int token, bool exists) {
        if (exists)
            call.route(token);
    });
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const RouteCall call = route_call_of(args_of<moe_route_args>(op), device_of(launch));
    const Tiling tiling(call.tokens, call.router.experts, 1, WARP, WARP);
    return enqueue(launch, route, tiling.row_grid(), TILE_THREADS, 0, call, tiling);
}

} // namespace

moe_kernel portable_route_warp = {"portable.warp", sizeof(moe_route_args), accepts_all, run};

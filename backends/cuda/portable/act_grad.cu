/* The gradient of scale[r] * activation(h[r]). A row stays within one warp, which sums its dscale.
 * That result is f32 whatever the dtype, so the activation never takes its fast form. */
#include "activation.cuh"
#include "gates.cuh"
#include "kernels.h"
#include "slots.cuh"
#include "tiling.cuh"

namespace {

template <class T>
struct ActGrad {
    moe_activation activation;
    GateLayout layout;
    Rows<T> h, da, dh, scaled_a;
    const float *scale;
    float *dscale;
    OwnedRows owned;
    uint32_t *fault;
};

/* Returns these columns' part of dscale. */
template <class T, int N>
DEVICE float differentiate(const ActGrad<T> &call, int row, int64_t column, float scale) {
    Gates<T, N> gates = Gates<T, N>::load(call.h[row], column, call.layout);
    const auto da = Vector<T, N>::load(call.da[row] + column);
    float scaled_a[N], dscale = 0.0f;
    with_activation<false>(call.activation, [&](auto activation) {
#pragma unroll
        for (int j = 0; j < N; j++) {
            const auto gradient = activation.gradient(gates.g[j], gates.u[j], scale * da[j]);
            gates.g[j] = gradient.dg;
            gates.u[j] = gradient.du;
            scaled_a[j] = scale * gradient.a;
            dscale = fmaf(da[j], gradient.a, dscale);
        }
    });
    gates.store(call.dh[row], column, call.layout);
    if (call.scaled_a.data)
        Vector<T, N>::of(scaled_a).store(call.scaled_a[row] + column);
    return dscale;
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS) act_grad(ActGrad<T> call, Tiling tiling) {
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    tiling.for_each_row([&](int row, bool exists) {
        float dscale = 0.0f;
        if (exists && owned.holds(row)) {
            const float scale = call.scale ? call.scale[row] : 1.0f;
            for (int64_t vector = tiling.lane(); vector < tiling.vectors; vector += tiling.lanes())
                dscale += differentiate<T, N>(call, row, vector * N, scale);
        }
        dscale = warp_sum(dscale, tiling.lanes());
        if (exists && call.dscale && tiling.lane() == 0)
            call.dscale[row] = dscale;
    });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_act_grad_args &args) {
        const int64_t rows = args.da.shape[0], width = args.da.shape[1];
        const ActGrad<T> call = {args.activation,
                                 {args.activation.gate_layout, int(width)},
                                 rows_of<T>(args.h),
                                 rows_of<T>(args.da),
                                 rows_of<T>(args.dh),
                                 rows_of<T>(args.scaled_a),
                                 data_of<float>(args.scale),
                                 data_of<float>(args.dscale),
                                 owned_rows_of(args.offsets, rows),
                                 device_of(launch).fault};
        const Tiling tiling(rows, width / N, 1, 1, WARP);
        return enqueue(launch, act_grad<T, N>, tiling.row_grid(), TILE_THREADS, 0, call, tiling);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_act_grad_args>(op);
    const bool whole = in_vectors(args.da.shape[1], args.da, args.h, args.dh, args.scaled_a);
    return run_in_vectors<Job>(args.da.dtype, whole, launch, args);
}

} // namespace

moe_kernel portable_act_grad = {"portable.by_row", sizeof(moe_act_grad_args), accepts_all, run};

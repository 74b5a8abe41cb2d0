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

template <int N>
constexpr int COUNT = N > 1 ? 1 : 4;

/* Returns the piece's part of dscale. */
template <class T, int N>
DEVICE float differentiate(const ActGrad<T> &call, int row, Piece piece, float scale) {
    Gates<T, N> gates[COUNT<N>];
    Vector<T, N> da[COUNT<N>];
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++) {
        const int64_t column = piece[piece.has(i) ? i : 0] * N;
        gates[i] = Gates<T, N>::load(call.h[row], column, call.layout);
        da[i] = Vector<T, N>::load(call.da[row] + column);
    }
    float scaled_a[COUNT<N>][N], dscale = 0.0f;
    with_activation<false>(call.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++)
#pragma unroll
            for (int j = 0; j < N; j++) {
                const auto [a, dg, du] =
                    activation.gradient(gates[i].g[j], gates[i].u[j], scale * da[i][j]);
                gates[i].g[j] = dg;
                gates[i].u[j] = du;
                scaled_a[i][j] = scale * a;
                dscale = piece.has(i) ? fmaf(da[i][j], a, dscale) : dscale;
            }
    });
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++) {
        if (!piece.has(i))
            break;
        gates[i].store(call.dh[row], piece[i] * N, call.layout);
        if (call.scaled_a.data)
            Vector<T, N>::of(scaled_a[i]).store(call.scaled_a[row] + piece[i] * N);
    }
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
            const uint32_t lanes = tiling.lanes(), end = tiling.vectors;
            for (uint32_t first = tiling.lane(); first < end; first += COUNT<N> * lanes)
                dscale += differentiate<T, N>(call, row, Piece{first, lanes, end}, scale);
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
        const Tiling tiling(rows, width / N, COUNT<N>, 1, WARP);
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

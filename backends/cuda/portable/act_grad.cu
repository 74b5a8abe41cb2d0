/* The gradient of scale[r] * activation(h[r]). dscale is f32 whatever the dtype, so the activation
 * never takes its fast form. */
#include "activation.cuh"
#include "gates.cuh"
#include "kernels.h"
#include "row_sums.cuh"

namespace {

template <class T>
struct ActGrad {
    moe_activation activation;
    GateLayout layout;
    Rows<T> h, da, dh, scaled_a;
    const float *scale;
    OwnedRows owned;
    uint32_t *fault;
};

template <int N>
constexpr int COUNT = N > 1 ? 1 : 4;

/* Leaves the spots' terms of dscale in `terms`. */
template <class T, int N>
DEVICE void differentiate(const ActGrad<T> &call, int first_row, const Spot (&spots)[COUNT<N>],
                          float *terms) {
    Gates<T, N> gates[COUNT<N>];
    Vector<T, N> da[COUNT<N>];
    float scale[COUNT<N>], scaled_a[COUNT<N>][N], term[COUNT<N>] = {};
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++) {
        const int row = first_row + spots[i].row, column = spots[i].column * N;
        gates[i] = Gates<T, N>::load(call.h[row], column, call.layout);
        da[i] = Vector<T, N>::load(call.da[row] + column);
        scale[i] = call.scale ? call.scale[row] : 1.0f;
    }
    with_activation<false>(call.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++)
#pragma unroll
            for (int j = 0; j < N; j++) {
                const auto [a, dg, du] =
                    activation.gradient(gates[i].g[j], gates[i].u[j], scale[i] * da[i][j]);
                gates[i].g[j] = dg;
                gates[i].u[j] = du;
                scaled_a[i][j] = scale[i] * a;
                term[i] = fmaf(da[i][j], a, term[i]);
            }
    });
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++) {
        if (!spots[i].exists)
            break;
        const int row = first_row + spots[i].row, column = spots[i].column * N;
        gates[i].store(call.dh[row], column, call.layout);
        if (call.scaled_a.data)
            Vector<T, N>::of(scaled_a[i]).store(call.scaled_a[row] + column);
        terms[spots[i].index] = term[i];
    }
}

template <class T, int N>
__global__ void __launch_bounds__(FILLING_THREADS, 1)
    act_grad(ActGrad<T> call, Patches patches, RowSums dscale) {
    auto *terms = reinterpret_cast<float *>(dynamic_shared());
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    patches.for_each([&](Patch whole) {
        const Patch patch = whole.within(owned);
        patch.for_each_batch<COUNT<N>>(
            [&](const auto &spots) { differentiate<T, N>(call, patch.first_row, spots, terms); });
        dscale.write(whole, patch, terms);
    });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_act_grad_args &args) {
        const ActGrad<T> call = {args.activation,
                                 {args.activation.gate_layout, int(args.da.shape[1])},
                                 rows_of<T>(args.h),
                                 rows_of<T>(args.da),
                                 rows_of<T>(args.dh),
                                 rows_of<T>(args.scaled_a),
                                 data_of<float>(args.scale),
                                 owned_rows_of(args.offsets, args.da.shape[0]),
                                 device_of(launch).fault};
        const Patches patches(args.da.shape[0], args.da.shape[1] / N,
                              {COUNT<N>, PATCH_MAX_VECTORS, moe_present(&args.dscale)},
                              device_of(launch));
        return RowSums::run(launch, patches, data_of<float>(args.dscale), [&](RowSums dscale) {
            return enqueue(launch, act_grad<T, N>, patches.grid(), TILE_THREADS,
                           RowSums::shared_bytes(patches), call, patches, dscale);
        });
    }
};

int64_t accepts(void *, const moe_op *op) {
    const auto &args = args_of<moe_act_grad_args>(op);
    return moe_present(&args.dscale) ? RowSums::scratch_bytes(args.da.shape[0], args.da.shape[1])
                                     : 0;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_act_grad_args>(op);
    const bool whole = in_vectors(args.da.shape[1], args.da, args.h, args.dh, args.scaled_a);
    return run_in_vectors<Job>(args.da.dtype, whole, launch, args);
}

} // namespace

moe_kernel portable_act_grad = {"portable.by_row", sizeof(moe_act_grad_args), accepts, run};

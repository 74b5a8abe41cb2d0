/* a = activation(h), on the rows that experts own. */
#include "activation.cuh"
#include "gates.cuh"
#include "kernels.h"
#include "patches.cuh"

namespace {

template <int N>
constexpr int COUNT = N > 1 ? 2 : 8;

template <class T>
struct Act {
    moe_activation activation;
    GateLayout layout;
    Rows<T> h, a;
    OwnedRows owned;
    uint32_t *fault;
};

template <class T, int N>
DEVICE void activate(const Act<T> &call, int first_row, const Spot (&spots)[COUNT<N>]) {
    const Rows<T> h = call.h.from(first_row), a = call.a.from(first_row);
    Gates<T, N> gates[COUNT<N>];
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++)
        gates[i] = Gates<T, N>::load(h[spots[i].row], spots[i].column * N, call.layout);
    float values[COUNT<N>][N];
    with_activation<sizeof(T) == 2>(call.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++)
#pragma unroll
            for (int j = 0; j < N; j++)
                values[i][j] = activation.value(gates[i].g[j], gates[i].u[j]);
    });
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++)
        if (T *to = a[spots[i].row] + spots[i].column * N; spots[i].exists)
            Vector<T, N>::of(values[i]).store(to);
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS) act(Act<T> call, Patches patches) {
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    patches.for_each([&](Patch whole) {
        const Patch patch = whole.within(owned);
        patch.for_each_batch<COUNT<N>>(
            [&](const auto &spots) { activate<T, N>(call, patch.first_row, spots); });
    });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_act_args &args) {
        const int64_t rows = args.a.shape[0], width = args.a.shape[1];
        const Act<T> call = {
            args.activation,    {args.activation.gate_layout, int(width)}, rows_of<T>(args.h),
            rows_of<T>(args.a), owned_rows_of(args.offsets, rows),         device_of(launch).fault};
        const Patches patches(rows, width / N, {COUNT<N>}, device_of(launch));
        return enqueue(launch, act<T, N>, patches.grid(), TILE_THREADS, 0, call, patches);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_act_args>(op);
    return run_in_vectors<Job>(args.a.dtype, in_vectors(args.a.shape[1], args.a, args.h), launch,
                               args);
}

} // namespace

moe_kernel portable_act = {"portable.by_row", sizeof(moe_act_args), accepts_all, run};

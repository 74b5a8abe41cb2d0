/* a = activation(h), on the rows that experts own. */
#include "activation.cuh"
#include "gate_rows.cuh"
#include "kernels.h"
#include "patches.cuh"

namespace {

template <int N>
constexpr int COUNT = N > 1 ? 2 : 8;

template <class T>
struct Act {
    moe_activation activation;
    int width;
    Rows<T> h, a;
    OwnedRows owned;
    uint32_t *fault;
};

template <class T, int N>
DEVICE void activate(const Act<T> &call, const Patch &patch) {
    const GateRows<T, N> h(call.h, patch, call.activation.gate_layout, call.width);
    const PatchRows<T> a = patch.rows_of(call.a, N);
    patch.for_each_batch<COUNT<N>>([&](const auto &spots) {
        Gates<N> gates[COUNT<N>];
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++)
            gates[i] = h.load(spots[i]);
        with_activation<sizeof(T) == 2>(call.activation, [&](auto activation) {
#pragma unroll
            for (auto &[g, u] : gates)
#pragma unroll
                for (int j = 0; j < N; j++)
                    g[j] = activation.value(g[j], u[j]);
        });
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++)
            if (T *to = a.at(spots[i].row, spots[i].column * N); spots[i].exists)
                Vector<T, N>::of(gates[i].g).store(to);
    });
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS, (N > 1 ? 4 : 5)) act(Act<T> call, Patches patches) {
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    patches.for_each([&](Patch whole) { activate<T, N>(call, whole.within(owned)); });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_act_args &args) {
        const int64_t rows = args.a.shape[0], width = args.a.shape[1];
        const Act<T> call = {args.activation,
                             int(width),
                             rows_of<T>(args.h),
                             rows_of<T>(args.a),
                             owned_rows_of(args.offsets, rows),
                             device_of(launch).fault};
        const Patches patches(rows, width / N, {COUNT<N>, rows_within_reach(args.h, args.a)},
                              device_of(launch));
        return enqueue(launch, act<T, N>, patches.grid(), patches.threads, 0, call, patches);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_act_args>(op);
    return run_in_vectors<Job>(args.a.dtype, in_vectors(args.a.shape[1], args.a, args.h), launch,
                               args);
}

} // namespace

moe_kernel portable_act = {"portable.by_row", sizeof(moe_act_args), accepts_all, run};

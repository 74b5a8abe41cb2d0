/* a = activation(h), on the rows that experts own. */
#include "activation.cuh"
#include "gates.cuh"
#include "kernels.h"
#include "patches.cuh"

namespace {

/* Single elements are bound by their instructions, so four share an address. */
template <class T, int N>
using OutputsOf = OutputsFor<T, N, 4>;

constexpr int COUNT = 2; /* spots that a thread has in flight */

template <class T>
struct Act {
    moe_activation activation;
    int width;
    Rows<T> h, a;
    OwnedRows owned;
    uint32_t *fault;
};

template <class T, class Outputs>
DEVICE void activate(const Act<T> &call, const Patch &patch) {
    const PatchRows<T> h = patch.rows_of(call.h, 0), a = patch.rows_of(call.a, 0);
    const auto outputs = [&](Spot spot) {
        return Outputs::of_row(call.activation.gate_layout, call.width,
                               patch.first_column + spot.column);
    };
    patch.for_each_batch<COUNT>([&](const auto &spots) {
        Gates<Outputs::N> gates[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const Outputs own = outputs(spots[i]);
            gates[i] = own.gates_of(own.read_h(h.at(spots[i].row, 0)));
        }
        with_activation<sizeof(T) == 2>(call.activation, [&](auto activation) {
#pragma unroll
            for (auto &[g, u] : gates)
#pragma unroll
                for (int j = 0; j < Outputs::N; j++)
                    g[j] = activation.value(g[j], u[j]);
        });
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (spots[i].exists)
                outputs(spots[i]).write_a(a.at(spots[i].row, 0), gates[i].g);
    });
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS, (N > 1 ? 4 : 5)) act(Act<T> call, Patches patches) {
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    patches.for_each([&](Patch whole) { activate<T, OutputsOf<T, N>>(call, whole.within(owned)); });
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
        const Patches patches(rows, ceil_div(width, OutputsOf<T, N>::N),
                              {COUNT, rows_within_reach(args.h, args.a)}, device_of(launch));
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

/* a = activation(h), on the rows that experts own. */
#include "activation.cuh"
#include "gates.cuh"
#include "kernels.h"
#include "slots.cuh"
#include "tiling.cuh"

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
DEVICE void activate_piece(const Act<T> &call, int row, Piece piece) {
    Gates<T, N> gates[COUNT<N>];
#pragma unroll
    for (int i = 0; i < COUNT<N>; i++)
        gates[i] = Gates<T, N>::load(call.h[row], piece[piece.has(i) ? i : 0] * N, call.layout);
    with_activation<sizeof(T) == 2>(call.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < COUNT<N>; i++) {
            float a[N];
#pragma unroll
            for (int j = 0; j < N; j++)
                a[j] = activation.value(gates[i].g[j], gates[i].u[j]);
            if (piece.has(i))
                Vector<T, N>::of(a).store(call.a[row] + piece[i] * N);
        }
    });
}

template <class T, int N>
__global__ void __launch_bounds__(TILE_THREADS) act(Act<T> call, Tiling tiling) {
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    tiling.for_each_piece([&](int row, Piece piece) {
        if (owned.holds(row) && piece.has(0))
            activate_piece<T, N>(call, row, piece);
    });
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_act_args &args) {
        const int64_t rows = args.a.shape[0], width = args.a.shape[1];
        const Act<T> call = {
            args.activation,    {args.activation.gate_layout, int(width)}, rows_of<T>(args.h),
            rows_of<T>(args.a), owned_rows_of(args.offsets, rows),         device_of(launch).fault};
        const Tiling tiling(rows, width / N, COUNT<N>);
        return enqueue(launch, act<T, N>, tiling.grid(), TILE_THREADS, 0, call, tiling);
    }
};

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_act_args>(op);
    return run_in_vectors<Job>(args.a.dtype, in_vectors(args.a.shape[1], args.a, args.h), launch,
                               args);
}

} // namespace

moe_kernel portable_act = {"portable.by_row", sizeof(moe_act_args), accepts_all, run};

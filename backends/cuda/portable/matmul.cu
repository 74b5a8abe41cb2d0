/* out[r] = w[e] x[r] + bias[e]: in tiles on either main loop, or as dot products if a row has one
 * output. */
#include "kernels.h"
#include "products/fma_kernels.cuh"
#include "products/padding.cuh"
#include "products/shifting_loader.cuh"
#include "products/store.cuh"
#include "products/tensor_loop.cuh"
#include "warp.cuh"

namespace {

using Args = moe_matmul_args;

/* ---- Tiles ---- */

void pad_rows(Args &args, Padding &padding) {
    if (!loads_in_vectors(args.x))
        padding.widen(args.x);
}

void pad(Args &args, Padding &padding) {
    pad_rows(args, padding);
    if (!loads_in_vectors(as_stored(args.w)) && repays_copy(args.w, args.x, args.index))
        padding.widen(args.w);
}

void pad_for_shifting(Args &args, Padding &padding) {
    pad_rows(args, padding);
    if (!loads_by_shifting(as_stored(args.w)))
        padding.align(args.w);
}

/* ---- Dot products: a warp for each row ---- */

constexpr int DOT_WARPS = 8;

template <class T, int N>
DEVICE float lane_dot(const T *x, const T *w, int depth) {
    float sum = 0.0f;
#pragma unroll 4
    for (int64_t at = lane_id() * N; at < depth; at += WARP * N) {
        const auto left = x ? Vector<T, N>::load(x + at) : Vector<T, N>{};
        const auto right = Vector<T, N>::load(w + at);
#pragma unroll
        for (int i = 0; i < N; i++)
            sum = fmaf(left[i], right[i], sum);
    }
    return sum;
}

template <class T>
__global__ void __launch_bounds__(DOT_WARPS *WARP) dot_rows(RowProduct product, AnyFloats out) {
    await_earlier_kernels();
    const Run run = product.runs[int(block_number())];
    if (warp_id() >= run.rows.count)
        return;
    const int row = run.rows.begin + warp_id();
    float sum = 0.0f;
    if (run.expert >= 0) {
        const Matrices &rows = product.x;
        const int source =
            product.index ? checked_index(product.index[row], rows.rows, product.fault) : row;
        const T *x = source < 0
                         ? nullptr
                         : static_cast<const T *>(rows.first.data) + source * rows.first.stride;
        const T *w = static_cast<const T *>(product.w[run.expert].data);
        sum = warp_sum(rows.vectors && product.w.vectors
                           ? lane_dot<T, VECTOR_LENGTH<T>>(x, w, rows.columns)
                           : lane_dot<T, 1>(x, w, rows.columns));
        if (product.bias.data)
            sum += product.bias.get(run.expert, 0);
    }
    if (lane_id() == 0)
        out.set(row, 0, sum);
}

int64_t dot_accepts(void *, const moe_op *op) {
    const RowOperands operands = Store::operands_of(args_of<Args>(op));
    return operands.w.shape[1] == 1 && !is_transposed(operands.w)
               ? operands.runs(DOT_WARPS).table_bytes()
               : MOE_DECLINE;
}

moe_status dot_run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    RowProduct product = Store::operands_of(args).product(device_of(launch), DOT_WARPS);
    if (const moe_status status = product.runs.tabulate(launch))
        return status;
    return with_float_type(args.x.dtype, [&](auto tag) {
        return enqueue(launch, dot_rows<typename decltype(tag)::type>, grid_of(product.runs.limit),
                       DOT_WARPS * WARP, 0, product, floats_of(args.out));
    });
}

} // namespace

moe_kernel portable_matmul_dot = {"portable.dot", sizeof(Args), dot_accepts, dot_run};
moe_kernel portable_matmul_tensor =
    Padded<RowKernel<TensorLoops<VectorLoader>, Store>, pad>::named("portable.tensor");
moe_kernel portable_matmul_fma = FmaRowKernel<Store, &Args::x>::named("portable.fma");
moe_kernel portable_matmul_general =
    Padded<RowKernel<TensorLoops<ShiftingLoader>, Store>, pad_for_shifting>::named(
        "portable.general");

/* out[r] = w[e] x[r] + bias[e]: in tiles on either main loop, or as dot products if a row has one
 * output. */
#include "kernels.h"
#include "products/row_product.cuh"
#include "products/scalar_loop.cuh"
#include "products/store.cuh"
#include "warp.cuh"

namespace {

RowOperands operands_of(const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    return {args.x, args.index, args.offsets, args.w, !args.skip_unowned};
}

/* ---- Tiles ---- */

struct AddBias {
    int width, piece;
    Matrices out;
    AnyFloats bias;

    DEVICE Edge weight_edge(Span outputs) const { return Edge::of(outputs); }

    template <class Loop>
    DEVICE void finish(Run run, Span outputs) const {
        Store{out.first, out.vectors, run.rows, outputs, false, bias, run.expert}.run<Loop>();
    }
};

AddBias epilogue_of(const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    return {int(args.out.shape[1]), TILE, matrices_of(args.out), floats_of(args.bias)};
}

int64_t general_accepts(void *, const moe_op *op) { return operands_of(op).runs().table_bytes(); }

moe_status general_run(const moe_launch *launch, const moe_op *op) {
    return operands_of(op).multiply<ScalarLoop<false, false>, ScalarLoop<false, true>>(
        launch, epilogue_of(op));
}

int64_t tensor_accepts(void *device, const moe_op *op) {
    return operands_of(op).suit_tensor_loop() ? general_accepts(device, op) : MOE_DECLINE;
}

moe_status tensor_run(const moe_launch *launch, const moe_op *op) {
    return operands_of(op).multiply_on_tensor_loop(launch, epilogue_of(op));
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
__global__ void __launch_bounds__(DOT_WARPS *WARP)
    dot_rows(RowProduct product, AnyFloats bias, AnyFloats out) {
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
        if (bias.data)
            sum += bias.get(run.expert, 0);
    }
    if (lane_id() == 0)
        out.set(row, 0, sum);
}

int64_t dot_accepts(void *device, const moe_op *op) {
    const moe_tensor &w = args_of<moe_matmul_args>(op).w;
    return w.shape[1] == 1 && !is_transposed(w) ? general_accepts(device, op) : MOE_DECLINE;
}

moe_status dot_run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    RowProduct product;
    if (const moe_status status = operands_of(op).prepare(launch, DOT_WARPS, product))
        return status;
    return with_float_type(args.x.dtype, [&](auto tag) {
        return enqueue(launch, dot_rows<typename decltype(tag)::type>, grid_of(product.runs.limit),
                       DOT_WARPS * WARP, 0, product, floats_of(args.bias), floats_of(args.out));
    });
}

} // namespace

moe_kernel portable_matmul_dot = {"portable.dot", sizeof(moe_matmul_args), dot_accepts, dot_run};
moe_kernel portable_matmul_tensor = {"portable.tensor", sizeof(moe_matmul_args), tensor_accepts,
                                     tensor_run};
moe_kernel portable_matmul_general = {"portable.general", sizeof(moe_matmul_args), general_accepts,
                                      general_run};

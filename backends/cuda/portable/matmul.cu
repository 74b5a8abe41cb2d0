/* out[r] = w[e] x[r] + bias[e]: in tiles on either main loop, or as dot products if a row has one
 * output. Where the tiles are too few to fill the device, as in decoding, the depth is cut, and
 * add_partials sums the cuts. */
#include "kernels.h"
#include "products/fma_loop.cuh"
#include "products/padding.cuh"
#include "products/partials.cuh"
#include "products/row_product.cuh"
#include "products/shifting_loader.cuh"
#include "products/store.cuh"
#include "warp.cuh"

namespace {

using Args = moe_matmul_args;

RowOperands operands_of(const moe_op *op) {
    const auto &args = args_of<Args>(op);
    return {args.x, args.index, args.offsets, args.w, !args.skip_unowned};
}

/* ---- Tiles ---- */

/* A shorter cut would spend more on its partials and their launch than it saves. */
constexpr int SHORTEST_CUT_BYTES = 4 * LINE_BYTES;

struct AddBias {
    int width, piece;
    Matrices out; /* one for each cut */
    AnyFloats bias;

    DEVICE Edge weight_edge(Range outputs) const { return Edge::of(outputs); }

    template <class Loop>
    DEVICE void finish(Run run, Range outputs) const {
        const int biased = blockIdx.z == 0 ? run.expert : -1;
        Store{out[blockIdx.z], out.vectors, run.rows, outputs, false, bias, biased}.run<Loop>();
    }
};

RowOperands cut_to_fill(const gpu_device &device, const moe_op *op) {
    RowOperands operands = operands_of(op);
    const moe_tensor &w = operands.w;
    const int64_t tiles = operands.runs().limit * ceil_div(w.shape[1], TILE);
    const int64_t most_cuts = w.shape[2] * moe_dtype_bytes(w.dtype) / SHORTEST_CUT_BYTES;
    operands.cuts = int(most(least(MATRIX_BLOCKS * device.processors / tiles, most_cuts), 1));
    operands.with_unowned |= operands.cuts > 1; /* every row's partials are read */
    return operands;
}

template <template <class, bool> class Loader>
moe_status run_tiles(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    const RowOperands operands = cut_to_fill(device_of(launch), op);
    const int cuts = operands.cut_count();
    float *const partials = operands.runs().after_tables(launch);
    const moe_tensor out = cuts == 1 ? args.out
                                     : moe_matrices(moe_pointer(partials), MOE_F32, cuts,
                                                    args.out.shape[0], args.out.shape[1]);
    const int piece = is_transposed(args.w) ? Loader<float, true>::LONGEST_EDGE : TILE;
    const AddBias epilogue = {int(args.out.shape[1]), piece, matrices_of(out),
                              floats_of(args.bias)};
    const moe_status status =
        args.x.dtype == MOE_F32
            ? operands.multiply<FmaLoop<false, false, Loader>, FmaLoop<false, true, Loader>>(
                  launch, epilogue)
            : operands.multiply_on_tensor_loop<Loader>(launch, epilogue);
    if (status != MOE_OK || cuts == 1)
        return status;
    return add_partials(launch, partials, runs_of(moe_tensor{}, cuts, 1, false),
                        matrices_of(args.out), false);
}

int64_t general_accepts(void *device, const moe_op *op) {
    const RowOperands operands = cut_to_fill(device_of(device), op);
    const int cuts = operands.cut_count();
    const int64_t partials = cuts > 1 ? cuts * moe_elements(&args_of<Args>(op).out) : 0;
    return operands.runs().table_bytes() + partials * int64_t(sizeof(float));
}

template <bool F32>
int64_t aligned_accepts(void *device, const moe_op *op) {
    const moe_tensor w = as_stored(args_of<Args>(op).w);
    return (w.dtype == MOE_F32) == F32 && loads_in_vectors(w) ? general_accepts(device, op)
                                                              : MOE_DECLINE;
}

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

int64_t dot_accepts(void *, const moe_op *op) {
    const moe_tensor &w = args_of<Args>(op).w;
    return w.shape[1] == 1 && !is_transposed(w) ? operands_of(op).runs().table_bytes()
                                                : MOE_DECLINE;
}

moe_status dot_run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    RowProduct product;
    if (const moe_status status = operands_of(op).prepare(launch, DOT_WARPS, product))
        return status;
    return with_float_type(args.x.dtype, [&](auto tag) {
        return enqueue(launch, dot_rows<typename decltype(tag)::type>, grid_of(product.runs.limit),
                       DOT_WARPS * WARP, 0, product, floats_of(args.bias), floats_of(args.out));
    });
}

} // namespace

moe_kernel portable_matmul_dot = {"portable.dot", sizeof(Args), dot_accepts, dot_run};
moe_kernel portable_matmul_tensor =
    Padded<Args, pad, aligned_accepts<false>, run_tiles<VectorLoader>>::named("portable.tensor");
moe_kernel portable_matmul_fma =
    Padded<Args, pad, aligned_accepts<true>, run_tiles<VectorLoader>>::named("portable.fma");
moe_kernel portable_matmul_general =
    Padded<Args, pad_for_shifting, general_accepts, run_tiles<ShiftingLoader>>::named(
        "portable.general");

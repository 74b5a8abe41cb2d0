/* dw[e] = the sum of g[r] x[r]^T over an expert's rows; products/bias_gradient.cu gives dbias.
 *
 * A block takes one tile of one expert, with the rows as its depth. A transposed dw is the same
 * product with g and x swapped. Where the tiles are too few to fill the device, as for a router,
 * the rows are divided into runs, and add_partials sums each expert's. */
#include <initializer_list>

#include "kernels.h"
#include "products/bias_gradient.cuh"
#include "products/fma_loop.cuh"
#include "products/padding.cuh"
#include "products/partials.cuh"
#include "products/store.cuh"
#include "products/tensor_loop.cuh"

namespace {

using Args = moe_matmul_wgrad_args;

/* A shorter run would spend more on its partials than on its product. */
constexpr int SHORTEST_RUN = 256;

/* In f32 a run this long pays little for its partials, so runs are cut to fill the device several
 * times, which leaves less of it idle while the last ones finish. */
constexpr int CHEAP_F32_RUN = 512, F32_ROUNDS = 4;

struct Factor {
    Matrices rows;
    const int32_t *index;

    DEVICE Operand operand(Range columns, uint32_t *fault) const {
        return {rows.first, index, rows.rows, rows.columns, fault, Edge::of(columns)};
    }
};

/* How a call is divided among blocks. */
struct Division {
    Runs runs;
    bool split; /* a matrix of partials for each run, or else one of dw for each expert */
    int matrices, row_tiles, column_tiles;
};

template <class Loop>
__global__ void __launch_bounds__(Loop::THREADS, Loop::BLOCKS)
    multiply_columns(Factor left, Factor right, Division division, Matrices out, bool accumulate,
                     uint32_t *fault) {
    await_earlier_kernels();
    const unsigned tiles = unsigned(division.row_tiles) * division.column_tiles;
    const int matrix = int(block_number() / tiles);
    if (matrix >= division.matrices)
        return;
    const Range depth = division.split ? division.runs[matrix].rows : division.runs.rows_of(matrix);
    if (depth.count == 0 && (accumulate || division.split))
        return;
    const Place place =
        place_in_bands(block_number() % tiles, division.row_tiles, division.column_tiles);
    const Range rows = piece_of(out.rows, TILE, place.row);
    const Range columns = piece_of(out.columns, TILE, place.column);
    Loop::multiply(left.operand(rows, fault), right.operand(columns, fault), depth);
    Store{out[matrix], out.vectors, rows, columns, accumulate, {}, -1}.run<Loop>();
}

Division divide(const gpu_device &device, const Args &args) {
    const moe_tensor dw = as_stored(args.dw);
    const int64_t row_tiles = ceil_div(dw.shape[1], TILE),
                  column_tiles = ceil_div(dw.shape[2], TILE);
    const int64_t tiles = row_tiles * column_tiles, experts = dw.shape[0], rows = row_count(args);
    const int64_t places = MATRIX_BLOCKS * device.processors;
    /* The runs are all at work at once, though each expert ends in a short one. */
    int64_t length = ceil_div(rows, most(places / tiles - (experts - 1), 1));
    if (args.g.dtype == MOE_F32)
        length = least(length, most(ceil_div(rows * tiles, F32_ROUNDS * places), CHEAP_F32_RUN));
    length = most(length, SHORTEST_RUN);
    const bool split = rows > experts * length;
    const Runs runs = runs_of(args.offsets, rows, int(length), false);
    return {runs, split, split ? runs.limit : int(experts), int(row_tiles), int(column_tiles)};
}

template <class Loop>
moe_status enqueue_gradients(const moe_launch *launch, const Args &args) {
    Division division = divide(device_of(launch), args);
    if (const moe_status status = division.runs.tabulate(launch))
        return status;
    const Factor g = {matrices_of(args.g), data_of<int32_t>(args.g_index)};
    const Factor x = {matrices_of(args.x), data_of<int32_t>(args.x_index)};
    const bool swap = is_transposed(args.dw);
    const Matrices dw = matrices_of(as_stored(args.dw));
    float *const partials = division.runs.after_tables(launch);
    const Matrices out = division.split
                             ? matrices_of(moe_matrices(moe_pointer(partials), MOE_F32,
                                                        division.matrices, dw.rows, dw.columns))
                             : dw;
    moe_status status =
        enqueue(launch, multiply_columns<Loop>,
                grid_of(int64_t(division.matrices) * division.row_tiles * division.column_tiles),
                Loop::THREADS, RING_BYTES, swap ? x : g, swap ? g : x, division, out,
                args.accumulate && !division.split, device_of(launch).fault);
    if (status == MOE_OK && division.split)
        status = add_partials(launch, partials, division.runs, dw, args.accumulate);
    return status ? status : enqueue_bias_gradient(launch, args);
}

template <bool F32>
int64_t tiles_accept(void *device, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    if (moe_elements(&args.dw) == 0 || (args.g.dtype == MOE_F32) != F32)
        return MOE_DECLINE;
    const Division division = divide(device_of(device), args);
    const int64_t partials =
        division.split ? division.matrices * args.dw.shape[1] * args.dw.shape[2] : 0;
    return most(division.runs.table_bytes() + partials * int64_t(sizeof(float)),
                bias_gradient_scratch(args));
}

void pad(Args &args, Padding &padding) {
    for (moe_tensor *factor : {&args.g, &args.x})
        if (moe_present(factor) && !loads_in_vectors(*factor))
            padding.widen(*factor);
}

moe_status fma_run(const moe_launch *launch, const moe_op *op) {
    return enqueue_gradients<FmaLoop<true, true, VectorLoader>>(launch, args_of<Args>(op));
}

moe_status tensor_run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    return with_half_type(args.g.dtype, [&](auto tag) {
        return enqueue_gradients<
            TensorLoop<typename decltype(tag)::type, true, true, VectorLoader>>(launch, args);
    });
}

int64_t bias_accepts(void *, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    return moe_elements(&args.dw) == 0 ? bias_gradient_scratch(args) : MOE_DECLINE;
}

moe_status bias_run(const moe_launch *launch, const moe_op *op) {
    return enqueue_bias_gradient(launch, args_of<Args>(op));
}

} // namespace

moe_kernel portable_matmul_wgrad_bias = {"portable.bias", sizeof(Args), bias_accepts, bias_run};
moe_kernel portable_matmul_wgrad_tensor =
    Padded<Args, pad, tiles_accept<false>, tensor_run>::named("portable.tensor");
moe_kernel portable_matmul_wgrad_fma =
    Padded<Args, pad, tiles_accept<true>, fma_run>::named("portable.fma");

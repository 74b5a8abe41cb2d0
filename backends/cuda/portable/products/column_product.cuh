/* dw[e] = the sum of g[r] x[r]^T over an expert's rows; bias_gradient.cu gives dbias.
 *
 * A block takes tiles of one expert, with the rows as their depth. A transposed dw is the same
 * product with g and x swapped. Where the tiles are too few to fill the device, as for a router,
 * the rows are divided into runs, and add_partials sums each expert's. */
#ifndef MOE_PORTABLE_PRODUCTS_COLUMN_PRODUCT_CUH
#define MOE_PORTABLE_PRODUCTS_COLUMN_PRODUCT_CUH

#include "bias_gradient.cuh"
#include "partials.cuh"
#include "write_rows.cuh"

struct Factor {
    Matrices rows;
    const int32_t *index;

    DEVICE Operand operand(Range columns, uint32_t *fault) const {
        return {rows.first, index, rows.rows, rows.columns, fault, Edge::of(columns), true};
    }
};

/* How a call is divided among blocks. */
struct Division {
    Runs runs;
    bool split; /* a matrix of partials for each run, or else one of dw for each expert */
    TilePieces pieces;
    int height, matrices, row_tiles, column_tiles, span, spans, shared_bytes;
};

template <class Loop>
__global__ void __launch_bounds__(Loop::THREADS, Loop::BLOCKS)
    multiply_columns(Factor left, Factor right, Division division, Matrices out, bool accumulate,
                     uint32_t *fault) {
    await_earlier_kernels();
    const int matrix = int(block_number() / division.spans);
    if (matrix >= division.matrices)
        return;
    const Range depth = division.split ? division.runs.find(matrix, fault).rows
                                       : division.runs.find_rows(matrix, fault);
    if (depth.count == 0) {
        if (!accumulate && !division.split)
            write_zeros<Loop::THREADS>(out[matrix], out.rows, out.columns,
                                       block_number() % division.spans, division.spans);
        return;
    }
    const auto place_of = [&](int number) {
        return place_in_bands(number, division.row_tiles, division.column_tiles);
    };
    const Range span = piece_of(division.row_tiles * division.column_tiles, division.span,
                                int(block_number() % division.spans));
    multiply_span<Loop>(
        span,
        [&](int number) {
            const Place place = place_of(number);
            return Factors{left.operand(piece_of(out.rows, division.height, place.row), fault),
                           right.operand(division.pieces[place.column].columns, fault), depth};
        },
        [&](int number) {
            const Place place = place_of(number);
            write_sums_as<Loop::THREADS, typename Loop::Element>(
                out[matrix], piece_of(out.rows, division.height, place.row),
                division.pieces[place.column], accumulate);
        });
}

/* A family's largest tiles. The runs are all at work at once, though each expert ends in a short
 * one. */
template <class Loops>
struct LargestColumnTiles {
    static TileLimits of_columns(const gpu_device &device, const moe_tensor &dw, int64_t rows) {
        constexpr int SHORTEST_RUN = 256; /* or it spends more on its partials than its product */
        const int64_t tiles = ceil_div(dw.shape[1], Loops::HEIGHT) * ceil_div(dw.shape[2], TILE);
        const int64_t places = Loops::BLOCKS * device.processors;
        const int64_t length = ceil_div(rows, most(places / tiles - (dw.shape[0] - 1), 1));
        return {Loops::HEIGHT, TILE, int(most(length, SHORTEST_RUN)), Loops::SHARED_BYTES};
    }
};

/* The two functions of matmul_wgrad on a family of loops. */
template <class Loops, class Tiles = LargestColumnTiles<Loops>>
struct ColumnKernel {
    using Args = moe_matmul_wgrad_args;

    static Division divide(const gpu_device &device, const Args &args) {
        const moe_tensor dw = as_stored(args.dw);
        const int64_t experts = dw.shape[0], rows = row_count(args);
        const TileLimits limits = Tiles::of_columns(device, dw, rows);
        Division made = {};
        made.runs = runs_of(args.offsets, rows, limits.depth, false);
        made.split = rows > experts * limits.depth;
        made.pieces = {int(dw.shape[2]), limits.width,
                       made.split ? 0 : overlap_for(dw, rows / experts)};
        made.shared_bytes = limits.shared_bytes;
        made.height = limits.height;
        made.matrices = made.split ? made.runs.limit : int(experts);
        made.row_tiles = int(ceil_div(dw.shape[1], limits.height));
        made.column_tiles = made.pieces.count();
        const int64_t tiles = int64_t(made.row_tiles) * made.column_tiles;
        const int64_t places = Loops::BLOCKS * device.processors;
        made.span = Loops::LOOKS_AHEAD ? span_of(experts * tiles, places, rows / experts) : 1;
        made.spans = int(ceil_div(tiles, made.span));
        return made;
    }

    static int64_t accepts(void *device, const moe_op *op) {
        const auto &args = args_of<Args>(op);
        if (moe_elements(&args.dw) == 0 || !Loops::take(device, args.g.dtype) ||
            !Loops::can_read(args.g, args.x))
            return MOE_DECLINE;
        const Division division = divide(device_of(device), args);
        const int64_t partials =
            division.split ? division.matrices * args.dw.shape[1] * args.dw.shape[2] : 0;
        return most(division.runs.table_bytes() + partials * int64_t(sizeof(float)),
                    bias_gradient_scratch(args));
    }

    static moe_status run(const moe_launch *launch, const moe_op *op) {
        const auto &args = args_of<Args>(op);
        Division division = divide(device_of(launch), args);
        const int64_t blocks = int64_t(division.matrices) * division.spans;
        if (const moe_status status = division.runs.prepare(launch, blocks))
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
        moe_status status = Loops::template with_loop<true, true>(args.g.dtype, [&](auto loop) {
            return enqueue(launch, multiply_columns<typename decltype(loop)::type>, grid_of(blocks),
                           Loops::THREADS, division.shared_bytes, swap ? x : g, swap ? g : x,
                           division, out, args.accumulate && !division.split,
                           device_of(launch).fault);
        });
        if (status == MOE_OK && division.split)
            status = add_partials(launch, partials, division.runs, dw, args.accumulate);
        return status ? status : enqueue_bias_gradient(launch, args);
    }
};

#endif

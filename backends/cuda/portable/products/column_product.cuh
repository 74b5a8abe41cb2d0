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
    int matrices, row_tiles, column_tiles, span, spans;
};

template <class Loop>
__global__ void __launch_bounds__(Loop::THREADS, Loop::BLOCKS)
    multiply_columns(Factor left, Factor right, Division division, Matrices out, bool accumulate,
                     uint32_t *fault) {
    await_earlier_kernels();
    const int matrix = int(block_number() / division.spans);
    if (matrix >= division.matrices)
        return;
    const Range depth =
        division.split ? division.runs[matrix].rows : division.runs.find_rows(matrix, fault);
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
            return Factors{left.operand(piece_of(out.rows, Loop::HEIGHT, place.row), fault),
                           right.operand(division.pieces[place.column].columns, fault), depth};
        },
        [&](int number) {
            const Place place = place_of(number);
            write_sums_as<Loop::THREADS, typename Loop::Element>(
                out[matrix], piece_of(out.rows, Loop::HEIGHT, place.row),
                division.pieces[place.column], accumulate);
        });
}

/* The two functions of matmul_wgrad on a family of loops. */
template <class Loops>
struct ColumnKernel {
    using Args = moe_matmul_wgrad_args;

    /* A shorter run would spend more on its partials than on its product. */
    static constexpr int SHORTEST_RUN = 256;

    /* In f32 a run this long pays little for its partials, so runs are cut to fill the device
     * several times, which leaves less of it idle while the last ones finish. */
    static constexpr int CHEAP_F32_RUN = 512, F32_ROUNDS = 4;

    static Division divide(const gpu_device &device, const Args &args) {
        const moe_tensor dw = as_stored(args.dw);
        TilePieces pieces = {int(dw.shape[2]), TILE, 0};
        const int64_t row_tiles = ceil_div(dw.shape[1], Loops::HEIGHT);
        const int64_t tiles = row_tiles * pieces.count();
        const int64_t experts = dw.shape[0], rows = row_count(args);
        const int64_t places = Loops::BLOCKS * device.processors;
        /* The runs are all at work at once, though each expert ends in a short one. */
        int64_t length = ceil_div(rows, most(places / tiles - (experts - 1), 1));
        if (args.g.dtype == MOE_F32)
            length =
                least(length, most(ceil_div(rows * tiles, F32_ROUNDS * places), CHEAP_F32_RUN));
        length = most(length, SHORTEST_RUN);
        const bool split = rows > experts * length;
        const Runs runs = runs_of(args.offsets, rows, int(length), false);

        pieces.overlap = split ? 0 : overlap_for(dw, rows / experts);
        const int span = Loops::LOOKS_AHEAD ? span_of(experts * tiles, places, rows / experts) : 1;
        return {runs,           split,
                pieces,         split ? runs.limit : int(experts),
                int(row_tiles), pieces.count(),
                span,           int(ceil_div(row_tiles * pieces.count(), span))};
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
        if (division.split || !division.runs.can_walk())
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
        moe_status status = Loops::template with_loop<true, true>(args.g.dtype, [&](auto loop) {
            return enqueue(launch, multiply_columns<typename decltype(loop)::type>,
                           grid_of(int64_t(division.matrices) * division.spans), Loops::THREADS,
                           Loops::SHARED_BYTES, swap ? x : g, swap ? g : x, division, out,
                           args.accumulate && !division.split, device_of(launch).fault);
        });
        if (status == MOE_OK && division.split)
            status = add_partials(launch, partials, division.runs, dw, args.accumulate);
        return status ? status : enqueue_bias_gradient(launch, args);
    }
};

#endif

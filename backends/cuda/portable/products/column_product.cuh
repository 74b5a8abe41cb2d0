/* dw[e] = the sum of g[r] x[r]^T over an expert's rows; bias_gradient.cu gives dbias.
 *
 * A block takes a tile of one expert, with the rows as their depth. A transposed dw is the same
 * product with g and x swapped. Where the tiles are too few to fill the device, as for a router,
 * the rows are divided into runs, and add_partials sums those of an expert that has several. */
#ifndef MOE_PORTABLE_PRODUCTS_COLUMN_PRODUCT_CUH
#define MOE_PORTABLE_PRODUCTS_COLUMN_PRODUCT_CUH

#include "bias_gradient.cuh"
#include "partials.cuh"
#include "write_sums.cuh"

struct Factor {
    Matrices rows;
    const int32_t *index;

    DEVICE Operand operand(Range columns, uint32_t *fault) const {
        return {rows.first,        index, rows.rows, rows.columns, fault,
                Edge::of(columns), true,  rows.end};
    }
};

/* How a call is divided among blocks. */
struct Division {
    Runs runs;
    bool split; /* a matrix for each run, or else for each expert */
    TilePieces pieces;
    int height, matrices, shared_bytes, sharers;
};

template <class Loop>
__global__ void __launch_bounds__(Loop::THREADS, Loop::BLOCKS)
    multiply_columns(Factor left, Factor right, Division division, Bands bands, Divisor tiles,
                     typename Loop::Sharers sharers, Matrices dw, Matrices partials,
                     bool accumulate, uint32_t *fault) {
    const int matrix = int(tiles.quotient(sharers.tile()));
    const int number = int(sharers.tile() - matrix * tiles.value);
    const Place place = bands.place_of(number);
    await_earlier_kernels();
    if (matrix >= division.matrices)
        return;
    const Run run = division.split ? division.runs.find<true>(matrix, fault)
                                   : Run{matrix, division.runs.find_rows(matrix, fault)};
    if (run.rows.count == 0) {
        if (!accumulate && !division.split)
            write_zeros<Loop::THREADS>(dw[matrix], dw.rows, dw.columns,
                                       block_number() - matrix * sharers.blocks(tiles.value),
                                       sharers.blocks(tiles.value));
        return;
    }
    const int target = run.expert >= 0 ? run.expert : ~matrix; /* one register to keep */
    Range rows = piece_of(dw.rows, division.height, place.row);
    const Range columns = division.pieces[place.column];
    Loop::multiply(
        {left.operand(rows, fault), right.operand(columns, fault), sharers.depth(run.rows)});
    rows = sharers.template add<Loop::THREADS>(rows, Edge::of(columns));
    const AnyFloats out = target >= 0 ? dw[target] : partials[~target];
    if (accumulate && target >= 0)
        write_sums_as<Loop::THREADS, typename Loop::Element, true>(out, rows, columns);
    else
        write_sums_as<Loop::THREADS, typename Loop::Element>(out, rows, columns);
}

/* A family's largest tiles. The runs are all at work at once, though each expert ends in a short
 * one. */
template <class Loops>
struct LargestColumnTiles {
    static TileLimits of_columns(const gpu_device &device, const moe_matmul_wgrad_args &args) {
        const moe_tensor dw = as_stored(args.dw);
        const int64_t rows = row_count(args);
        constexpr int SHORTEST_RUN = 256; /* or it spends more on its partials than its product */
        const int64_t tiles = ceil_div(dw.shape[1], Loops::HEIGHT) * ceil_div(dw.shape[2], TILE);
        const int64_t places = Loops::BLOCKS * device.processors;
        const int64_t length =
            most(ceil_div(rows, most(places / tiles - (dw.shape[0] - 1), 1)), SHORTEST_RUN);
        return {Loops::HEIGHT, TILE, rows > dw.shape[0] * length ? int(length) : INT32_MAX,
                Loops::SHARED_BYTES};
    }
};

/* The kernel of matmul_wgrad on a family of loops. */
template <class Loops, class Tiles = LargestColumnTiles<Loops>>
struct ColumnKernel {
    using Args = moe_matmul_wgrad_args;

    static TileLimits tiles_of(const gpu_device &device, const Args &args) {
        return Tiles::of_columns(device, args);
    }

    static Division divide(const gpu_device &device, const Args &args) {
        const moe_tensor dw = as_stored(args.dw);
        const int64_t experts = dw.shape[0], rows = row_count(args);
        const TileLimits limits = tiles_of(device, args);
        Division made = {};
        made.runs = runs_of(args.offsets, rows, limits.depth, false);
        made.split = rows > limits.depth;
        made.pieces = {int(dw.shape[2]), limits.width};
        made.shared_bytes = limits.shared_bytes;
        made.height = limits.height;
        made.sharers = limits.sharers;
        made.matrices = made.split ? made.runs.limit : int(experts);
        return made;
    }

    static bool can_take(const void *device, const Args &args) {
        return moe_elements(&args.dw) > 0 && Loops::take(device, args.g.dtype) &&
               Loops::can_read(args.g, args.x);
    }

    static int64_t scratch_bytes(const void *device, const Args &args) {
        const Division division = divide(device_of(device), args);
        const int64_t partials =
            division.split ? division.matrices * args.dw.shape[1] * args.dw.shape[2] : 0;
        return most(division.runs.table_bytes() + partials * int64_t(sizeof(float)),
                    bias_gradient_scratch(args));
    }

    static int64_t accepts(void *device, const moe_op *op) {
        const auto &args = args_of<Args>(op);
        return can_take(device, args) ? scratch_bytes(device, args) : MOE_DECLINE;
    }

    static moe_status run(const moe_launch *launch, const moe_op *op) {
        const auto &args = args_of<Args>(op);
        Division division = divide(device_of(launch), args);
        const Matrices dw = matrices_of(as_stored(args.dw));
        const Bands bands(ceil_div(dw.rows, division.height), division.pieces.count());
        const int64_t tiles = int64_t(division.matrices) * bands.tiles();
        const typename Loops::Sharers sharers(division.sharers);
        const int64_t adders = division.split ? moe_elements(&args.dw) / ADDED_BY_BLOCK : 0;
        if (const moe_status status = division.runs.prepare(launch, sharers.blocks(tiles) + adders))
            return status;
        const Factor g = {matrices_of(args.g), data_of<int32_t>(args.g_index)};
        const Factor x = {matrices_of(args.x), data_of<int32_t>(args.x_index)};
        const bool swap = is_transposed(args.dw);
        float *const partials = division.runs.after_tables(launch);
        const Matrices of_runs = matrices_of(
            moe_matrices(moe_pointer(partials), MOE_F32, division.matrices, dw.rows, dw.columns));
        moe_status status =
            Loops::template with_loop<true, true>(args.g.dtype, division.height, [&](auto tag) {
                using Loop = typename decltype(tag)::type;
                return enqueue(launch, multiply_columns<Loop>, sharers.grid(tiles), Loop::THREADS,
                               division.shared_bytes, swap ? x : g, swap ? g : x, division, bands,
                               Divisor(bands.tiles()), sharers, dw, of_runs, bool(args.accumulate),
                               device_of(launch).fault);
            });
        if (status == MOE_OK && division.split)
            status = add_partials(launch, partials, dw.columns, division.runs, dw, args.accumulate);
        return status ? status : enqueue_bias_gradient(launch, args);
    }

    static constexpr moe_kernel named(const char *name) {
        return {name, sizeof(Args), accepts, run};
    }
};

#endif

/* w[e] x[r] + bias[e] for every row: what matmul, matmul_act and matmul_act_grad have in common.
 *
 * A tile is one run of rows by one piece of the outputs. Where the tiles are too few to fill the
 * device, as in decoding, the depth is cut: each block leaves its sums in the scratch, and a second
 * kernel adds them in order and runs the epilogue. */
#ifndef MOE_PORTABLE_PRODUCTS_ROW_PRODUCT_CUH
#define MOE_PORTABLE_PRODUCTS_ROW_PRODUCT_CUH

#include "tile.cuh"

struct RowProduct {
    Matrices x, w;
    bool transposed;
    const int32_t *index;
    AnyFloats bias;
    Runs runs;
    uint32_t *fault;
    int depth, cut_length, cuts;
    int piece_length, pieces, band, shared_bytes, sharers;
    float *partials; /* [cuts, pieces, R, TILE] */

    DEVICE float *partial(int cut, int piece, int row) const {
        return partials + (int64_t(cut * pieces + piece) * runs.rows + row) * TILE;
    }
};

/* The operands of a call, on the host. */
struct RowOperands {
    const moe_tensor &x, &index, &offsets, &w, &bias;
    bool with_unowned;

    int64_t rows() const { return row_count(x, index); }
    Runs runs(int length) const { return runs_of(offsets, rows(), length, with_unowned); }

    /* Uncut, and with its tables of runs yet to be made. */
    RowProduct product(const gpu_device &device, int run_length) const {
        RowProduct made = {};
        made.x = matrices_of(x);
        made.w = matrices_of(as_stored(w));
        made.transposed = is_transposed(w);
        made.index = data_of<int32_t>(index);
        made.bias = floats_of(bias);
        made.runs = runs(run_length);
        made.fault = device.fault;
        made.depth = made.cut_length = int(w.shape[2]);
        made.cuts = made.sharers = 1;
        return made;
    }
};

/* An epilogue is made from (its Args, the longest piece, its scratch), and has operands_of(args)
 * and finish<THREADS, T>(run, piece). It may replace any of these. */
struct PlainEpilogue {
    TilePieces pieces;

    /* The rows of w that a piece needs. */
    DEVICE Edge weight_edge(int number) const { return Edge::of(pieces[number]); }

    /* Whether a plain product, and then the rest in a kernel of its own, would take less time. */
    template <class Args>
    static bool is_sooner_apart(const Args &) {
        return false;
    }

    template <class Args>
    int64_t scratch_floats(const Args &) const {
        return 0;
    }

    /* Enqueues what follows the last tile. */
    template <class Args>
    moe_status conclude(const moe_launch *, const Args &) const {
        return MOE_OK;
    }
};

/* How many tiles of this width lie side by side. */
template <class Epilogue>
int pieces_of(const typename Epilogue::Args &args, int width) {
    return Epilogue(args, width, nullptr).pieces.count();
}

template <int THREADS>
DEVICE void add_bias(const AnyFloats &bias, Run run, Edge edge) {
    float added[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        added[i] = bias.get(run.expert, most(edge[lane_id() * 4 + i], 0));
    for_each_quad<THREADS>(run.rows.count, edge, [&](int row, int column) {
        const Quad sums = Quad::load(sum_at(row, column));
        Quad::of({sums[0] + added[0], sums[1] + added[1], sums[2] + added[2], sums[3] + added[3]})
            .store(sum_at(row, column));
    });
    __syncthreads();
}

template <class Loop, class Epilogue>
__global__ void __launch_bounds__(Loop::THREADS, Loop::BLOCKS)
    multiply_rows(RowProduct product, Epilogue epilogue, Bands bands,
                  typename Loop::Sharers sharers) {
    unsigned number = sharers.tile(), cut = 0;
    if (product.cuts > 1)
        cut = number % product.cuts, number /= product.cuts;
    const Place place = bands.place_of(number);
    await_earlier_kernels();
    if (number >= bands.tiles())
        return;
    Run run = product.runs.find(place.row, product.fault);
    if (run.rows.count == 0)
        return;

    /* Unowned rows are a product of no depth, which reads no index. */
    const bool owned = run.expert >= 0;
    const int piece = place.column;
    Loop::multiply(
        {{product.x.first, owned ? product.index : nullptr, product.x.rows, product.x.columns,
          product.fault, Edge::of(run.rows), false, product.x.end},
         {product.w[owned ? run.expert : 0], nullptr, product.w.rows, product.w.columns, nullptr,
          epilogue.weight_edge(piece), product.transposed, product.w.end},
         owned ? sharers.depth(piece_of(product.depth, product.cut_length, cut)) : Range{}});
    run.rows = sharers.template add<Loop::THREADS>(run.rows, epilogue.weight_edge(piece));
    if (product.bias.data && owned && cut == 0)
        add_bias<Loop::THREADS>(product.bias, run, epilogue.weight_edge(piece));
    if (product.cuts == 1)
        return epilogue.template finish<Loop::THREADS, typename Loop::Element>(run, piece);
    float *const to = product.partial(cut, piece, run.rows.begin);
    for_each_quad<Loop::THREADS>(
        run.rows.count, epilogue.weight_edge(piece), [&](int row, int column) {
            Quad::load(sum_at(row, column)).store(to + row * TILE + column);
        });
}

constexpr int CUT_THREADS = 256, CUT_ROWS = CUT_THREADS / WARP, CUTS_IN_FLIGHT = 12;
constexpr int MOST_CUTS = 32;
constexpr int MOST_CUT_RUNS = UINT16_MAX; /* as they lie along y in finish_cuts' grid */

/* Leaves the sums of a few rows' cuts in shared memory. */
DEVICE void add_cuts(const RowProduct &product, Range rows, int piece, Edge edge) {
    const int64_t apart = product.partial(1, 0, 0) - product.partials;
    for_each_quad<CUT_THREADS>(rows.count, edge, [&](int row, int column) {
        float sums[4] = {};
#pragma unroll 1
        for (int first = 0; first < product.cuts; first += CUTS_IN_FLIGHT) {
            const float *from = product.partial(first, piece, rows.begin + row) + column;
            Quad parts[CUTS_IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < CUTS_IN_FLIGHT; i++, from += apart)
                if (first + i < product.cuts)
                    parts[i] = Quad::load(from);
#pragma unroll
            for (int i = 0; i < 4 * CUTS_IN_FLIGHT; i++)
                sums[i % 4] += parts[i / 4][i % 4];
        }
        Quad::of(sums).store(sum_at(row, column));
    });
    __syncthreads();
}

/* The blocks along z share a tile, CUT_ROWS rows at a time. */
template <class T, class Epilogue>
__global__ void __launch_bounds__(CUT_THREADS) finish_cuts(RowProduct product, Epilogue epilogue) {
    /* It starts once multiply_rows has awaited all before it, so the offsets are final. */
    const Run run = product.runs.find(int(blockIdx.y), product.fault);
    await_earlier_kernels();
    const int piece = int(blockIdx.x);
#pragma unroll 1
    for (int top = int(blockIdx.z) * CUT_ROWS; top < run.rows.count;
         top += int(gridDim.z) * CUT_ROWS) {
        const Range rows = {run.rows.begin + top, least(run.rows.count - top, CUT_ROWS)};
        add_cuts(product, rows, piece, epilogue.weight_edge(piece));
        epilogue.template finish<CUT_THREADS, T>({run.expert, rows}, piece);
        __syncthreads();
    }
}

/* Enough blocks for a run of the mean length, and more only while all fit on the device: a block
 * with no rows takes nearly as long. */
inline dim3 grid_for_cuts(const gpu_device &device, const RowProduct &product) {
    constexpr int BLOCKS = 3; /* on a processor */
    const Runs &runs = product.runs;
    const int fitting = BLOCKS * device.processors / (runs.limit * product.pieces);
    const int rows = most(int(ceil_div(runs.rows, runs.likely())), fitting * CUT_ROWS);
    return dim3(product.pieces, runs.limit,
                ceil_div(least(rows, least(runs.rows, runs.length)), CUT_ROWS));
}

/* A family's largest tiles, with the cuts that end soonest. All their blocks are at work at once.
 */
template <class Loops>
struct LargestRowTiles {
    template <class Epilogue>
    static TileLimits of_rows(const gpu_device &device, const typename Epilogue::Args &args) {
        const RowOperands operands = Epilogue::operands_of(args);
        constexpr double LAUNCH_MICROSECONDS = 2, PARTIALS_A_MICROSECOND = 4e5;
        const int64_t rows = operands.rows(), depth = operands.w.shape[2];
        const int64_t runs = most(operands.runs(Loops::HEIGHT).likely(), 1);
        const int64_t places = Loops::BLOCKS * device.processors;
        TileLimits best = {Loops::HEIGHT,
                           is_transposed(operands.w) ? Loops::LONGEST_EDGE_ACROSS : TILE,
                           int(depth), Loops::SHARED_BYTES};
        const int64_t most_cuts =
            least(places / (runs * pieces_of<Epilogue>(args, best.width)), MOST_CUTS);
        double soonest = Loops::microseconds(rows / runs, depth);
        for (int64_t cuts = 2; cuts <= most_cuts; cuts++) {
            const int64_t length = ceil_div(depth, cuts * DEPTH_UNIT) * DEPTH_UNIT;
            const double time = Loops::microseconds(rows / runs, length) + LAUNCH_MICROSECONDS +
                                double(cuts * rows * operands.w.shape[1]) / PARTIALS_A_MICROSECOND;
            if (time < soonest)
                soonest = time, best.depth = int(length);
        }
        return best;
    }
};

/* The kernel of a row product on a family of loops. */
template <class Loops, class Epilogue, class Tiles = LargestRowTiles<Loops>>
struct RowKernel {
    using Args = typename Epilogue::Args;

    static TileLimits tiles_of(const gpu_device &device, const Args &args) {
        return Tiles::template of_rows<Epilogue>(device, args);
    }

    static RowProduct divide(const gpu_device &device, const Args &args) {
        const TileLimits limits = tiles_of(device, args);
        RowProduct product = Epilogue::operands_of(args).product(device, limits.height);
        product.piece_length = limits.width;
        product.pieces = pieces_of<Epilogue>(args, limits.width);
        const int64_t places = Loops::BLOCKS * device.processors;
        const int64_t tiles = product.runs.likely() * product.pieces;
        /* Few tiles go by rows, so that the blocks that find no run all come last. */
        product.band = tiles <= places ? 1 : BAND;
        product.shared_bytes = limits.shared_bytes;
        product.sharers = limits.sharers;
        if (tiles == 0)
            return product;
        if (product.runs.limit <= MOST_CUT_RUNS)
            product.cut_length = limits.depth;
        product.cuts = int(ceil_div(int64_t(product.depth), product.cut_length));
        return product;
    }

    static int64_t partial_floats(const RowProduct &product) {
        return product.cuts > 1 ? int64_t(product.cuts) * product.pieces * product.runs.rows * TILE
                                : 0;
    }

    static bool can_take(const void *device, const Args &args) {
        const RowOperands operands = Epilogue::operands_of(args);
        return Loops::take(device, operands.x.dtype) &&
               Loops::can_read(operands.x, as_stored(operands.w));
    }

    static int64_t scratch_bytes(const void *device, const Args &args) {
        const RowProduct product = divide(device_of(device), args);
        const Epilogue epilogue(args, product.piece_length, nullptr);
        return product.runs.table_bytes() +
               (partial_floats(product) + epilogue.scratch_floats(args)) * int64_t(sizeof(float));
    }

    static int64_t accepts(void *device, const moe_op *op) {
        const auto &args = args_of<Args>(op);
        return can_take(device, args) && !Epilogue::is_sooner_apart(args)
                   ? scratch_bytes(device, args)
                   : MOE_DECLINE;
    }

    static moe_status run(const moe_launch *launch, const moe_op *op) {
        const auto &args = args_of<Args>(op);
        RowProduct product = divide(device_of(launch), args);
        const int64_t tiles = int64_t(product.runs.limit) * product.pieces * product.cuts;
        const typename Loops::Sharers sharers(product.sharers);
        if (const moe_status status = product.runs.prepare(launch, sharers.blocks(tiles)))
            return status;
        product.partials = product.runs.after_tables(launch);
        const Epilogue epilogue(args, product.piece_length,
                                product.partials + partial_floats(product));

        const auto multiply = [&](auto tag) {
            using Loop = typename decltype(tag)::type;
            const moe_status status =
                enqueue(launch, multiply_rows<Loop, Epilogue>, sharers.grid(tiles), Loop::THREADS,
                        product.shared_bytes, product, epilogue,
                        Bands(product.runs.limit, product.pieces, product.band), sharers);
            if (status != MOE_OK || product.cuts == 1)
                return status;
            return enqueue(launch, finish_cuts<typename Loop::Element, Epilogue>,
                           grid_for_cuts(device_of(launch), product), CUT_THREADS,
                           CUT_ROWS * TILE * sizeof(float), product, epilogue);
        };
        const int32_t dtype = product.x.first.dtype;
        const moe_status status =
            product.transposed
                ? Loops::template with_loop<false, true>(dtype, product.runs.length, multiply)
                : Loops::template with_loop<false, false>(dtype, product.runs.length, multiply);
        return status != MOE_OK ? status : epilogue.conclude(launch, args);
    }

    static constexpr moe_kernel named(const char *name) {
        return {name, sizeof(Args), accepts, run};
    }
};

#endif

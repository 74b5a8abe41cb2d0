/* The main loop for 16-bit operands, on the matrix instructions that matrix.h supplies.
 *
 * While one step of 16 is multiplied, the fragments of the next are read and part of a later slice
 * is requested.
 *
 * A warp here is the lanes that multiply together: a whole wavefront on AMD. */
#ifndef MOE_PORTABLE_PRODUCTS_TENSOR_LOOP_CUH
#define MOE_PORTABLE_PRODUCTS_TENSOR_LOOP_CUH

#include "feed.cuh"

namespace tensor {

constexpr int STRIP = 16; /* the side of a fragment */
constexpr int STEPS = SLICE<bf16> / STRIP;

/* The warps form a grid, and take the tile's strips in turn along each edge. */
constexpr int WARP_ROWS = 2, WARP_COLUMNS = MATRIX_THREADS / MATRIX_LANES / WARP_ROWS;

/* Reads one step of a warp's strips: `first`, and every WARPSth after it. */
template <bool ACROSS, bool RIGHT, int WARPS, int COUNT>
DEVICE void load_strips(const unsigned char *operand, int first, int step,
                        Fragment (&fragments)[COUNT]) {
    constexpr int STRIP_BYTES = STRIP * LINE_BYTES, PAIR_BYTES = 2 * VECTOR_BYTES;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        /* The offset is arranged so that all but a few terms are constants of the instruction. */
        const int strip = i * WARPS;
        const auto at = [&](int line, int half) {
            const int own = vector_offset(line, half);
            return operand + (ACROSS ? (own ^ (first + strip % STEPS) * PAIR_BYTES) +
                                           (strip / STEPS * STEPS + step) * STRIP_BYTES
                                     : (own ^ step * PAIR_BYTES) + (first + strip) * STRIP_BYTES);
        };
        fragments[i] = load_fragment<ACROSS, RIGHT>(threadIdx.x % MATRIX_LANES, at);
    }
}

/* A warp's sums, in a corner of the tile. */
template <class T, bool LEFT_ACROSS, bool RIGHT_ACROSS, class Corner, int FRAGMENT_SETS>
class Warp {
    static constexpr int ROW_STRIPS = Corner::HEIGHT / (STRIP * WARP_ROWS);
    static constexpr int COLUMN_STRIPS = ceil_div(Corner::WIDTH, STRIP *WARP_COLUMNS);

    const int row = threadIdx.x / MATRIX_LANES / WARP_COLUMNS;
    const int column = threadIdx.x / MATRIX_LANES % WARP_COLUMNS;
    Fragment left[FRAGMENT_SETS][ROW_STRIPS], right[FRAGMENT_SETS][COLUMN_STRIPS];
    Accumulator blocks[ROW_STRIPS][COLUMN_STRIPS] = {};

  public:
    static constexpr bool READS_AHEAD = FRAGMENT_SETS > 1;

    DEVICE Warp() {}

    DEVICE void load(const unsigned char *stage, int step) {
        load_strips<LEFT_ACROSS, false, WARP_ROWS>(stage, row, step, left[step % FRAGMENT_SETS]);
        load_strips<RIGHT_ACROSS, true, WARP_COLUMNS>(stage + OPERAND_BYTES, column, step,
                                                      right[step % FRAGMENT_SETS]);
    }

    DEVICE void multiply(int step) {
#pragma unroll
        for (int i = 0; i < ROW_STRIPS; i++)
#pragma unroll
            for (int j = 0; j < COLUMN_STRIPS; j++)
                multiply_add<T>(blocks[i][j], left[step % FRAGMENT_SETS][i],
                                right[step % FRAGMENT_SETS][j]);
    }

    DEVICE void write_sums() const {
        const int lane = threadIdx.x % MATRIX_LANES;
#pragma unroll
        for (int j = 0; j < COLUMN_STRIPS; j++)
#pragma unroll
            for (int k = 0; k < STRIP * STRIP / MATRIX_LANES; k++) {
                float *const top =
                    sum_at(row * STRIP + sum_row(lane, k),
                           (column + j * WARP_COLUMNS) * STRIP + sum_column(lane, k));
#pragma unroll
                for (int i = 0; i < ROW_STRIPS; i++)
                    top[i * WARP_ROWS * STRIP * TILE] = blocks[i][j].sums[k];
            }
    }
};

/* Multiplies `depth` elements that `feed` brings, and writes the warp's sums. */
template <class Warp, class Feed>
DEVICE void consume(Feed &feed, int depth) {
    unsigned char *const ring = dynamic_shared();
    int current = 0, filling = RING_BYTES - STAGE_BYTES;
    Warp warp;
    warp.load(ring, 0);
    feed.start(ring + filling, 0);
#pragma unroll 1
    for (; depth > 0; depth -= SLICE<bf16>) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int next = (step + 1) % STEPS;
            if (!Warp::READS_AHEAD)
                warp.multiply(step);
            if (next == 0) {
                filling = current;
                current = next_stage(current);
                feed.finish(ring + current);
            }
            warp.load(ring + current, next);
            if (next < COPY_BURSTS)
                feed.start(ring + filling, next);
            if (Warp::READS_AHEAD)
                warp.multiply(step);
        }
    }
    feed.close();
    warp.write_sums();
    __syncthreads();
}

} // namespace tensor

template <class T, bool LEFT_ACROSS, bool RIGHT_ACROSS, template <class, bool> class RightLoader>
struct TensorLoop : FedLoop {
    using Element = T;

    DEVICE static void multiply(const Factors &factors) {
        const Operand &left = factors.left, &right = factors.right;
        const Range depth = factors.depth;
        using namespace tensor;
        using Right = RightLoader<T, RIGHT_ACROSS>;
        /* Fragments are read a step ahead, if there are registers for two sets. */
        constexpr int SETS = sizeof(Fragment) <= 16 && !Right::NEEDS_REGISTERS ? 2 : 1;
        Feed<VectorLoader<T, LEFT_ACROSS>, Right> feed = {{left, depth}, {right, depth}};
        feed.open();

        const int height = left.edge.whole().count, width = right.edge.whole().count;
        const auto consume = [&](auto corner) {
            tensor::consume<Warp<T, LEFT_ACROSS, RIGHT_ACROSS, decltype(corner), SETS>>(
                feed, depth.count);
        };
        /* A weight's gradient may be narrow either way. Of a product with rows, an expert's last
         * run is often short, and in decoding every run is. */
        if constexpr (LEFT_ACROSS)
            with_corner<Corner<64, 64>, Corner<32, TILE>, Corner<TILE, 32>, Corner<TILE, TILE>>(
                height, width, consume);
        else
            with_corner<Corner<32, TILE>, Corner<TILE, TILE>>(height, TILE, consume);
    }
};

template <template <class, bool> class RightLoader>
struct TensorLoops : FedLoops<RightLoader> {
    static bool take(const void *, int32_t dtype) { return dtype != MOE_F32; }
    static double microseconds(int64_t, int64_t depth) { return double(depth) / 150; }

    template <bool LEFT_ACROSS, bool RIGHT_ACROSS, class Body>
    static moe_status with_loop(int32_t dtype, int, Body body) {
        return dtype == MOE_BF16
                   ? body(Tag<TensorLoop<bf16, LEFT_ACROSS, RIGHT_ACROSS, RightLoader>>())
                   : body(Tag<TensorLoop<f16, LEFT_ACROSS, RIGHT_ACROSS, RightLoader>>());
    }
};

#endif

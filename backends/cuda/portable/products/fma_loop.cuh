/* The main loop for f32 operands, in f32 multiply-adds.
 *
 * A thread keeps up to 8 by 16 sums, and reads its operands four elements at a time. Where an edge
 * of the tile is short, as in decoding or for a router, all the threads share what there is, so
 * that the arithmetic takes less time than reading the other operand. */
#ifndef MOE_PORTABLE_PRODUCTS_FMA_LOOP_CUH
#define MOE_PORTABLE_PRODUCTS_FMA_LOOP_CUH

#include "feed.cuh"

namespace fused {

constexpr int FOUR = VECTOR_LENGTH<float>;
constexpr int ROW_LANES = 4, COLUMN_LANES = WARP / ROW_LANES;

/* A thread's COUNT positions along an edge, among the LANES * COUNT of its warp. */
template <bool ACROSS, int LANES, int COUNT>
struct Share {
    int first, lane; /* the warp's first position, and the thread's place among the LANES */

    DEVICE int operator[](int i) const {
        return first + (ACROSS ? (i / FOUR * LANES + lane) * FOUR + i % FOUR : i * LANES + lane);
    }

    /* Position i's element at the depth FOUR * step + k. Four such calls make one load. */
    DEVICE float read(const unsigned char *operand, int i, int step, int k) const {
        const int own = (*this)[0], further = Share{0, 0}[i];
        int offset;
        if (ACROSS) {
            const int deep = FOUR * step + k;
            offset = (vector_offset(own / SLICE<float> * SLICE<float>, own / FOUR % LINE_VECTORS) ^
                      (further / FOUR ^ deep) % LINE_VECTORS * VECTOR_BYTES) +
                     (further / SLICE<float> * SLICE<float> + deep) * LINE_BYTES;
        } else {
            offset = (vector_offset(own, 0) ^ (further % LINE_VECTORS ^ step) * VECTOR_BYTES) +
                     further * LINE_BYTES;
        }
        const auto *const four = reinterpret_cast<const float *>(operand + offset);
        return Vector<float, FOUR>::load(four)[ACROSS ? i % FOUR : k];
    }
};

/* A thread's part of a corner of the tile. Neighbouring lanes share their
 * columns, and the next but one their rows, which halves the cost of every load. */
template <bool LEFT_ACROSS, bool RIGHT_ACROSS, class Corner>
class Patch {
    static constexpr int HEIGHT = Corner::HEIGHT, WIDTH = Corner::WIDTH;
    static constexpr int SUMS = HEIGHT * WIDTH / MATRIX_THREADS;
    static constexpr int COLUMNS = SUMS >= 128 ? 16 : SUMS >= 64 ? 8 : 4, ROWS = SUMS / COLUMNS;
    static constexpr int WARP_COLUMNS = WIDTH / (COLUMN_LANES * COLUMNS);

    const Share<LEFT_ACROSS, ROW_LANES, ROWS> rows = {warp_id() / WARP_COLUMNS * ROW_LANES * ROWS,
                                                      lane_id() / 16 * 2 + lane_id() % 2};
    const Share<RIGHT_ACROSS, COLUMN_LANES, COLUMNS> columns = {
        warp_id() % WARP_COLUMNS * COLUMN_LANES * COLUMNS, lane_id() / 2 % COLUMN_LANES};
    float sums[ROWS][COLUMNS] = {};

  public:
    DEVICE Patch() {}

    DEVICE bool within(int height, int width) const {
        return rows.first < height && columns.first < width;
    }

    /* The order uses up each load of the right operand before the next. */
    DEVICE void multiply(const unsigned char *stage, int step) {
#pragma unroll
        for (int turn = 0; turn < FOUR * COLUMNS; turn++) {
            const int j = RIGHT_ACROSS ? turn % COLUMNS : turn / FOUR;
            const int k = RIGHT_ACROSS ? turn / COLUMNS : turn % FOUR;
            const float right = columns.read(stage + OPERAND_BYTES, j, step, k);
#pragma unroll
            for (int i = 0; i < ROWS; i++)
                sums[i][j] = fmaf(rows.read(stage, i, step, k), right, sums[i][j]);
        }
    }

    DEVICE void write_sums() const {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
#pragma unroll
            for (int j = 0; j < COLUMNS; j++)
                *sum_at(rows[i], columns[j]) = sums[i][j];
    }
};

/* Multiplies `depth` elements that `feed` brings, and writes the thread's sums. */
template <class Patch, class Feed>
DEVICE void consume(Feed &feed, int height, int width, int depth) {
    unsigned char *const ring = dynamic_shared();
    Patch patch;
    const int steps = patch.within(height, width) ? LINE_VECTORS : 0;
#pragma unroll 1
    for (int current = 0, filling = RING_BYTES - STAGE_BYTES; depth > 0; depth -= SLICE<float>) {
        feed.start(ring + filling);
#pragma unroll 1
        for (int step = 0, end = least(ceil_div(depth, FOUR), steps); step < end; step++)
            patch.multiply(ring + current, step);
        filling = current;
        current = next_stage(current);
        feed.finish(ring + current);
    }
    feed.close();
    patch.write_sums();
    __syncthreads();
}

} // namespace fused

template <bool LEFT_ACROSS, bool RIGHT_ACROSS, template <class, bool> class RightLoader>
struct FmaLoop : FedLoop {
    using Element = float;

    DEVICE static void multiply(const Factors &factors) {
        const Operand &left = factors.left, &right = factors.right;
        const Range depth = factors.depth;
        Feed<VectorLoader<float, LEFT_ACROSS>, RightLoader<float, RIGHT_ACROSS>> feed = {
            {left, depth}, {right, depth}};
        feed.open();
        const int height = left.edge.whole().count, width = right.edge.whole().count;
        const auto consume = [&](auto corner) {
            fused::consume<fused::Patch<LEFT_ACROSS, RIGHT_ACROSS, decltype(corner)>>(
                feed, height, width, depth.count);
        };
        /* Rows that run ACROSS are read in fours, which allows fewer heights. */
        if constexpr (LEFT_ACROSS)
            with_corner<Corner<64, 64>, Corner<32, TILE>, Corner<TILE, 32>, Corner<64, TILE>,
                        Corner<TILE, 64>, Corner<TILE, TILE>>(height, width, consume);
        else
            with_corner<Corner<16, TILE>, Corner<32, TILE>, Corner<TILE, 32>, Corner<48, TILE>,
                        Corner<64, TILE>, Corner<TILE, 64>, Corner<96, TILE>, Corner<TILE, TILE>>(
                height, width, consume);
    }
};

template <template <class, bool> class RightLoader>
struct FmaLoops : FedLoops<RightLoader> {
    static bool take(const void *, int32_t dtype) { return dtype == MOE_F32; }
    static double microseconds(int64_t height, int64_t depth) {
        return double(depth) * double(most<int64_t>(height, 16)) / 1400;
    }

    template <bool LEFT_ACROSS, bool RIGHT_ACROSS, class Body>
    static moe_status with_loop(int32_t, Body body) {
        return body(Tag<FmaLoop<LEFT_ACROSS, RIGHT_ACROSS, RightLoader>>());
    }
};

#endif

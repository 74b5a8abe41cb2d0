/* The main loop for 16-bit operands, on the matrix instructions that matrix.h supplies.
 *
 * The depth goes by in slices, through a ring of stages in shared memory. A stage holds TILE lines
 * of 64 elements for each operand, copied as they lie in global memory: positions by the depth, or,
 * for an operand stored ACROSS the depth, the depth by each half of the positions. The depth past
 * its end is zeros in both operands, so no neighbouring expert's value reaches a sum. While one
 * step of 16 is multiplied, the fragments of the next are read and part of a later slice is
 * requested.
 *
 * A warp here is the lanes that multiply together: a whole wavefront on AMD. */
#ifndef MOE_PORTABLE_PRODUCTS_TENSOR_LOOP_CUH
#define MOE_PORTABLE_PRODUCTS_TENSOR_LOOP_CUH

#include "matrix.h"
#include "tile.cuh"

namespace tensor {

constexpr int STRIP = 16; /* the side of a fragment */
constexpr int SLICE = HALF_TILE, STEPS = SLICE / STRIP;
constexpr int LINE_BYTES = 2 * SLICE, LINE_VECTORS = LINE_BYTES / VECTOR_BYTES;
constexpr int OPERAND_BYTES = TILE * LINE_BYTES, STAGE_BYTES = 2 * OPERAND_BYTES;

/* The warps form a grid, and take the tile's strips in turn along each edge. */
constexpr int WARP_ROWS = 2, WARP_COLUMNS = MATRIX_THREADS / MATRIX_LANES / WARP_ROWS;
constexpr int ROW_STRIPS = TILE / STRIP / WARP_ROWS, COLUMN_STRIPS = TILE / STRIP / WARP_COLUMNS;

/* Fragments are read a step ahead, unless they are too large for two sets of registers. */
constexpr int FRAGMENT_SETS = sizeof(Fragment) <= 16 ? 2 : 1;

/* Each line permutes its vectors, so that a column of them covers all banks. */
DEVICE int vector_offset(int line, int vector) {
    return line * LINE_BYTES + (vector ^ (line & (LINE_VECTORS - 1))) * VECTOR_BYTES;
}

/* Copies one operand's slices. A thread takes the same vector of every LINE_STEPth line. */
template <bool ACROSS>
class Loader {
    static constexpr int LINE_STEP = MATRIX_THREADS / LINE_VECTORS, COPIES = TILE / LINE_STEP;
    static constexpr int HALVES = ACROSS ? 2 : 1, ROWS = COPIES / HALVES;

    const Operand &operand;
    const int line = threadIdx.x / LINE_VECTORS, vector = threadIdx.x % LINE_VECTORS;
    Span rest;                /* the depth from this thread's first element or line on */
    const char *from[HALVES]; /* this thread's vector in stored row 0 */
    int rows[ROWS];           /* the stored rows of the next slice, unchecked */
    int later_rows[ROWS];     /* if ACROSS: those of the slice after, to hide the index's latency */
    uint32_t highest = 0;     /* of the index's entries + 1, so that the loop need not branch */
    Copy copies[COPIES];

    DEVICE void look_up_later_rows() {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const bool inside = i * LINE_STEP < rest.count;
            later_rows[i] = inside ? rest.begin + i * LINE_STEP : -1;
            if (inside && operand.index)
                later_rows[i] = (operand.index + rest.begin)[i * LINE_STEP];
        }
        rest = after(rest, SLICE);
    }

    DEVICE unsigned char *target(unsigned char *stage, int copy) const {
        const int lines_down = copy % HALVES * HALF_TILE + copy / HALVES * LINE_STEP;
        return stage + vector_offset(line, vector) + lines_down * LINE_BYTES;
    }

  public:
    DEVICE Loader(const Operand &operand, Span depth)
        : operand(operand), rest(after(depth, ACROSS ? line : vector * OCTET)) {
        const char *const data = static_cast<const char *>(operand.matrix.data);
        if constexpr (ACROSS) {
            /* A position past the edge repeats the first; nothing reads its sums. */
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                const int column = operand.edge[half * HALF_TILE + vector * OCTET];
                from[half] = data + 2 * int64_t(most(column, operand.edge.low.begin));
            }
            look_up_later_rows();
            advance();
        } else {
            from[0] = data + 2 * int64_t(rest.begin);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                rows[i] = operand.look_up(operand.edge[line + i * LINE_STEP]);
                highest = most(highest, uint32_t(rows[i]) + 1);
            }
        }
    }

    DEVICE void start(unsigned char *stage, int burst) {
        const uint32_t readable = ACROSS || rest.count > 0 ? operand.stored_rows : 0;
#pragma unroll
        for (int i = 0; i < COPIES / COPY_BURSTS; i++) {
            const int copy = burst * (COPIES / COPY_BURSTS) + i;
            const uint32_t row = rows[copy / HALVES];
            copies[copy].start(target(stage, copy), from[copy % HALVES], row,
                               uint32_t(2 * operand.matrix.stride), row < readable);
        }
    }

    DEVICE void finish(unsigned char *stage) const {
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++)
            copies[copy].finish(target(stage, copy));
    }

    /* Moves on to the next slice. */
    DEVICE void advance() {
        if constexpr (ACROSS) {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                rows[i] = later_rows[i];
                highest = most(highest, uint32_t(rows[i]) + 1);
            }
            look_up_later_rows();
        } else {
            from[0] += LINE_BYTES;
            rest.count -= SLICE;
        }
    }

    DEVICE void report_fault() const {
        if (operand.index && highest > uint32_t(operand.stored_rows))
            raise_fault(operand.fault);
    }
};

/* Both operands' way into the ring. */
template <bool LEFT_ACROSS, bool RIGHT_ACROSS>
struct Feed {
    Loader<LEFT_ACROSS> left;
    Loader<RIGHT_ACROSS> right;

    DEVICE void start(unsigned char *stage, int burst) {
        left.start(stage, burst);
        right.start(stage + OPERAND_BYTES, burst);
        if (burst == COPY_BURSTS - 1) {
            commit_copies();
            left.advance();
            right.advance();
        }
    }

    /* Returns once the oldest slice under way is in `stage`, for the whole block. */
    DEVICE void finish(unsigned char *stage) const {
        await_copies<COPY_STAGES - 2>();
        left.finish(stage);
        right.finish(stage + OPERAND_BYTES);
        __syncthreads();
    }
};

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

/* A warp's sums, for the first STRIPS of its strips of rows. */
template <class T, bool LEFT_ACROSS, bool RIGHT_ACROSS, int STRIPS>
class Warp {
    const int row = threadIdx.x / MATRIX_LANES / WARP_COLUMNS;
    const int column = threadIdx.x / MATRIX_LANES % WARP_COLUMNS;
    Fragment left[FRAGMENT_SETS][STRIPS], right[FRAGMENT_SETS][COLUMN_STRIPS];
    Accumulator blocks[STRIPS][COLUMN_STRIPS] = {};

  public:
    DEVICE Warp() {}

    DEVICE void load(const unsigned char *stage, int step) {
        load_strips<LEFT_ACROSS, false, WARP_ROWS>(stage, row, step, left[step % FRAGMENT_SETS]);
        load_strips<RIGHT_ACROSS, true, WARP_COLUMNS>(stage + OPERAND_BYTES, column, step,
                                                      right[step % FRAGMENT_SETS]);
    }

    DEVICE void multiply(int step) {
#pragma unroll
        for (int i = 0; i < STRIPS; i++)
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
                for (int i = 0; i < STRIPS; i++)
                    top[i * WARP_ROWS * STRIP * TILE] = blocks[i][j].sums[k];
            }
    }
};

/* Multiplies `depth` elements that `feed` brings, and writes the warp's sums. */
template <class Warp, class Feed>
DEVICE void consume(Feed &feed, int depth) {
    unsigned char *const ring = dynamic_shared();
    int current = 0, filling = (COPY_STAGES - 1) * STAGE_BYTES;
    Warp warp;
    warp.load(ring, 0);
    feed.start(ring + filling, 0);
#pragma unroll 1
    for (; depth > 0; depth -= SLICE) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int next = (step + 1) % STEPS;
            if (FRAGMENT_SETS == 1)
                warp.multiply(step);
            if (next == 0) {
                filling = current;
                current = current == (COPY_STAGES - 1) * STAGE_BYTES ? 0 : current + STAGE_BYTES;
                feed.finish(ring + current);
            }
            warp.load(ring + current, next);
            if (next < COPY_BURSTS)
                feed.start(ring + filling, next);
            if (FRAGMENT_SETS == 2)
                warp.multiply(step);
        }
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
    warp.write_sums();
    __syncthreads();
}

} // namespace tensor

template <class T, bool LEFT_ACROSS, bool RIGHT_ACROSS>
struct TensorLoop {
    using Element = T;
    static constexpr int THREADS = MATRIX_THREADS, BLOCKS = MATRIX_BLOCKS;
    static constexpr int SHARED_BYTES = most(COPY_STAGES * tensor::STAGE_BYTES, SUMS_BYTES);

    DEVICE static void multiply(const Operand &left, const Operand &right, Span depth) {
        using namespace tensor;
        Feed<LEFT_ACROSS, RIGHT_ACROSS> feed = {{left, depth}, {right, depth}};
#pragma unroll
        for (int stage = 0; stage < COPY_STAGES - 1; stage++)
#pragma unroll
            for (int burst = 0; burst < COPY_BURSTS; burst++)
                feed.start(dynamic_shared() + stage * STAGE_BYTES, burst);
        feed.finish(dynamic_shared());

        /* An expert's last run is often short, and in decoding every run is. */
        if (!LEFT_ACROSS && left.edge.low.count <= WARP_ROWS * STRIP)
            consume<Warp<T, LEFT_ACROSS, RIGHT_ACROSS, 1>>(feed, depth.count);
        else
            consume<Warp<T, LEFT_ACROSS, RIGHT_ACROSS, ROW_STRIPS>>(feed, depth.count);
        feed.left.report_fault();
        feed.right.report_fault();
    }
};

/* Whether the loop can read an operand, given with contiguous rows. */
inline bool tensor_loop_reads(const moe_tensor &operand) {
    return moe_dtype_bytes(operand.dtype) == 2 && in_vectors(operand) &&
           operand.stride[operand.rank - 2] <= INT32_MAX;
}

/* Calls body(Tag<T>()) with the type T of a 16-bit dtype. */
template <class Body>
auto with_half_type(int32_t dtype, Body body) {
    return dtype == MOE_BF16 ? body(Tag<bf16>()) : body(Tag<f16>());
}

#endif

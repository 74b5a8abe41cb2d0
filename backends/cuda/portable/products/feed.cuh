/* How operands reach a main loop.
 *
 * The depth goes by in slices, through a ring of stages in shared memory. A stage holds TILE lines
 * of 128 bytes for each operand, copied as they lie in global memory: positions by the depth, or,
 * for an operand stored ACROSS the depth, the depth by each part of the positions. The depth past
 * its end is zeros in both operands, so no neighbouring expert's value reaches a sum. */
#ifndef MOE_PORTABLE_PRODUCTS_FEED_CUH
#define MOE_PORTABLE_PRODUCTS_FEED_CUH

#include "matrix.h"
#include "tile.cuh"

constexpr int LINE_BYTES = 128, LINE_VECTORS = LINE_BYTES / VECTOR_BYTES;
constexpr int OPERAND_BYTES = TILE * LINE_BYTES, STAGE_BYTES = 2 * OPERAND_BYTES;
constexpr int RING_BYTES = COPY_STAGES * STAGE_BYTES;
static_assert(RING_BYTES >= SUMS_BYTES, "the sums take the ring's place");

/* The elements of a line, and so the depth of a slice. */
template <class T>
constexpr int SLICE = LINE_BYTES / sizeof(T);

/* Each line permutes its vectors, so that a column of them covers all banks. */
DEVICE int vector_offset(int line, int vector) {
    return line * LINE_BYTES + (vector ^ (line & (LINE_VECTORS - 1))) * VECTOR_BYTES;
}

DEVICE int next_stage(int stage) {
    return stage == RING_BYTES - STAGE_BYTES ? 0 : stage + STAGE_BYTES;
}

/* Whether VectorLoader can read an operand, given with contiguous rows. */
inline bool loads_in_vectors(const moe_tensor &operand) {
    return in_vectors(operand) && has_short_stride(operand);
}

/* A thread's copies of one slice: the same vector of every LINE_STEPth line. */
constexpr int LINE_STEP = MATRIX_THREADS / LINE_VECTORS;

template <class T, bool ACROSS>
struct LineCopies {
    static constexpr int COUNT = TILE / LINE_STEP;
    static constexpr int PARTS = ACROSS ? TILE / SLICE<T> : 1; /* consecutive ones from a row */

    Copy under_way[COUNT];

    DEVICE static int line(int copy) {
        return int(threadIdx.x / LINE_VECTORS) + copy % PARTS * SLICE<T> + copy / PARTS * LINE_STEP;
    }

    DEVICE static unsigned char *target(unsigned char *stage, int copy) {
        return stage + vector_offset(line(0), threadIdx.x % LINE_VECTORS) +
               (line(copy) - line(0)) * LINE_BYTES;
    }

    /* Calls start_one(a Copy, its target, its number) for each of the burst. */
    template <class StartOne>
    DEVICE void start(unsigned char *stage, int burst, StartOne start_one) {
#pragma unroll
        for (int i = 0; i < COUNT / COPY_BURSTS; i++) {
            const int copy = burst * (COUNT / COPY_BURSTS) + i;
            start_one(under_way[copy], target(stage, copy), copy);
        }
    }

    DEVICE void finish(unsigned char *stage) const {
#pragma unroll
        for (int copy = 0; copy < COUNT; copy++)
            under_way[copy].finish(target(stage, copy));
    }
};

/* Copies the slices of an operand whose rows are whole, aligned vectors. */
template <class T, bool ACROSS>
class VectorLoader {
    using Copies = LineCopies<T, ACROSS>;
    static constexpr int PARTS = Copies::PARTS, ROWS = Copies::COUNT / PARTS;

    const Operand &operand;
    const int line = threadIdx.x / LINE_VECTORS, vector = threadIdx.x % LINE_VECTORS;
    Range rest;               /* the depth from this thread's first element or line on */
    const char *from[PARTS];  /* this thread's vector in stored row 0 */
    uint32_t readable[PARTS]; /* the stored rows that have that vector: all, or none */
    int rows[ROWS];           /* the stored rows of the next slice, unchecked */
    int later_rows[ROWS];     /* if ACROSS: those of the slice after, to hide the index's latency */
    uint32_t highest = 0;     /* of the index's entries + 1, so that the loop need not branch */
    Copies copies;

    DEVICE void look_up_later_rows() {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const bool inside = i * LINE_STEP < rest.count;
            later_rows[i] = inside ? rest.begin + i * LINE_STEP : -1;
            if (inside && operand.index)
                later_rows[i] = (operand.index + rest.begin)[i * LINE_STEP];
        }
        rest = after(rest, SLICE<T>);
    }

    DEVICE const char *top_of(int column) const {
        return static_cast<const char *>(operand.matrix.data) + column * int64_t(sizeof(T));
    }

  public:
    static constexpr bool NEEDS_REGISTERS = false; /* beyond those of its copies */
    static constexpr int LONGEST_EDGE = TILE;

    static bool can_read(const moe_tensor &operand) { return loads_in_vectors(operand); }

    DEVICE VectorLoader(const Operand &operand, Range depth)
        : operand(operand), rest(after(depth, ACROSS ? line : vector * VECTOR_LENGTH<T>)) {
        if constexpr (ACROSS) {
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const int column = operand.edge[part * SLICE<T> + vector * VECTOR_LENGTH<T>];
                from[part] = top_of(column);
                readable[part] = column < 0 ? 0 : operand.stored_rows;
            }
            look_up_later_rows();
            advance();
        } else {
            from[0] = top_of(rest.begin);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                rows[i] = operand.look_up(operand.edge[line + i * LINE_STEP]);
                highest = most(highest, uint32_t(rows[i]) + 1);
            }
        }
    }

    DEVICE void start(unsigned char *stage, int burst) {
        if (!ACROSS)
            readable[0] = rest.count > 0 ? operand.stored_rows : 0;
        copies.start(stage, burst, [&](Copy &under_way, void *to, int copy) {
            const uint32_t row = rows[copy / PARTS];
            under_way.start(to, from[copy % PARTS], row,
                            uint32_t(sizeof(T) * operand.matrix.stride),
                            row < readable[copy % PARTS]);
        });
    }

    DEVICE void finish(unsigned char *stage) const { copies.finish(stage); }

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
            rest.count -= SLICE<T>;
        }
    }

    DEVICE void report_fault() const {
        if (operand.index && highest > uint32_t(operand.stored_rows))
            raise_fault(operand.fault);
    }
};

/* Both operands' way into the ring. */
template <class Left, class Right>
struct Feed {
    Left left;
    Right right;

    DEVICE void start(unsigned char *stage, int burst) {
        left.start(stage, burst);
        right.start(stage + OPERAND_BYTES, burst);
        if (burst == COPY_BURSTS - 1) {
            commit_copies();
            left.advance();
            right.advance();
        }
    }

    DEVICE void start(unsigned char *stage) {
#pragma unroll
        for (int burst = 0; burst < COPY_BURSTS; burst++)
            start(stage, burst);
    }

    /* Returns once the oldest slice under way is in `stage`, for the whole block. */
    DEVICE void finish(unsigned char *stage) {
        await_copies<COPY_STAGES - 2>();
        left.finish(stage);
        right.finish(stage + OPERAND_BYTES);
        __syncthreads();
    }

    /* Returns with the first slice in the first stage, and the last stage free. */
    DEVICE void open() {
#pragma unroll
        for (int stage = 0; stage < COPY_STAGES - 1; stage++)
            start(dynamic_shared() + stage * STAGE_BYTES);
        finish(dynamic_shared());
    }

    /* Returns once the ring is free for the sums. */
    DEVICE void close() const {
        commit_copies();
        await_copies<0>();
        __syncthreads();
        left.report_fault();
        right.report_fault();
    }
};

/* What the loops on a Feed have in common. */
struct FedLoop {
    using Sharers = LoneBlocks;
    static constexpr int THREADS = MATRIX_THREADS, BLOCKS = MATRIX_BLOCKS;
    static constexpr int HEIGHT = TILE, SHARED_BYTES = RING_BYTES;
};

template <template <class, bool> class RightLoader>
struct FedLoops : FedLoop {
    static constexpr int LONGEST_EDGE_ACROSS = RightLoader<float, true>::LONGEST_EDGE;

    static bool can_read(const moe_tensor &left, const moe_tensor &right) {
        return loads_in_vectors(left) && RightLoader<float, true>::can_read(right);
    }
};

#endif

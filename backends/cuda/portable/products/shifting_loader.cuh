/* Reads a weight of any width and alignment, where a padded copy would not be repaid.
 *
 * It copies the aligned vectors that cover each line, and one thread then shifts the line into
 * place. A line spans nine vectors. Along the depth, the first is the last of the slice before.
 * ACROSS it, the last is the first of the next part, so the tile's last vector is of no use and its
 * edge must end sooner. The elements of a vector that crosses an end of the matrix are read alone.
 *
 * The operand has no index, and its edge is one range. */
#ifndef MOE_PORTABLE_PRODUCTS_SHIFTING_LOADER_CUH
#define MOE_PORTABLE_PRODUCTS_SHIFTING_LOADER_CUH

#include "feed.cuh"
#include "shift.cuh"

/* Whether ShiftingLoader can read an operand, given with contiguous rows. No vector may reach
 * beyond a neighbouring row. */
inline bool loads_by_shifting(const moe_tensor &operand) {
    const int64_t row_bytes = operand.stride[operand.rank - 2] * moe_dtype_bytes(operand.dtype);
    return row_bytes >= VECTOR_BYTES && row_bytes <= UINT32_MAX;
}

template <class T, bool ACROSS>
class ShiftingLoader {
    static constexpr int N = VECTOR_LENGTH<T>;
    using Copies = LineCopies<T, ACROSS>;
    static constexpr int PARTS = Copies::PARTS;

    const Operand &operand;
    const Range down, along;       /* the stored rows and columns to read */
    int started = 0, finished = 0; /* of the depth */

    /* This thread's copies are from rows a multiple of eight apart, which share their shift. */
    const int top = down.begin + Copies::line(0);
    const int first_column =
        along.begin + int(threadIdx.x % LINE_VECTORS + !ACROSS) * N - shift_at(top);
    Copies copies;

    /* The line that it shifts. */
    const int line = threadIdx.x % TILE, shift = shift_at(own_row());
    uint4 carried = {};

    DEVICE const T *row_at(int row) const {
        return static_cast<const T *>(operand.matrix.data) + row * operand.matrix.stride;
    }

    DEVICE int shift_at(int row) const { return shift_of(row_at(row) + along.begin); }

    DEVICE int own_row() const { return down.begin + (ACROSS ? finished + line % SLICE<T> : line); }
    DEVICE int own_column() const {
        return along.begin + (ACROSS ? line / SLICE<T> * SLICE<T> : finished);
    }

    /* Whether the vector at a row and column is wanted, and lies within the matrix. */
    DEVICE bool readable(int row, int column) const {
        const int first = column < 0;
        const int end = least(down.begin + down.count,
                              operand.stored_rows - (column + N > operand.stored_columns));
        const uint32_t count = column < along.begin + along.count ? most(end - first, 0) : 0;
        return uint32_t(row - first) < count;
    }

    /* Rewrites N elements of this thread's line, one by one. */
    DEVICE void mend(unsigned char *stage, int first) const {
        const int length = along.begin + along.count - own_column();
#pragma unroll 1
        for (int at = most(first, 0); at < least(first + N, SLICE<T>); at++) {
            const T value = at < length ? row_at(own_row())[own_column() + at] : T{};
            __builtin_memcpy(stage + vector_offset(line, at / N) + at % N * sizeof(T), &value,
                             sizeof value);
        }
    }

    DEVICE void mend_ends(unsigned char *stage) const {
        const int length = along.begin + along.count - own_column();
        if (own_row() >= down.begin + down.count || length <= 0)
            return;
        if (!ACROSS && length < SLICE<T>)
            mend(stage, length); /* what follows the depth may be NaN */
        if (own_row() == 0 && own_column() < shift)
            mend(stage, 0);
        if (own_row() == operand.stored_rows - 1)
            mend(stage, operand.stored_columns - own_column() - N);
    }

  public:
    static constexpr bool NEEDS_REGISTERS = true;
    static constexpr int LONGEST_EDGE = ACROSS ? TILE - OCTET : TILE;

    static bool can_read(const moe_tensor &operand) { return loads_by_shifting(operand); }

    DEVICE ShiftingLoader(const Operand &operand, Range depth)
        : operand(operand), down(ACROSS ? depth : operand.edge.whole()),
          along(ACROSS ? operand.edge.whole() : depth) {
        if (!ACROSS && along.count > 0 && readable(own_row(), along.begin - shift))
            carried = Vector<T, N>::load(row_at(own_row()) + along.begin - shift).words;
    }

    DEVICE void start(unsigned char *stage, int burst) {
        copies.start(stage, burst, [&](Copy &under_way, void *to, int copy) {
            const int row = top + (ACROSS ? started : 0) + copy / PARTS * LINE_STEP;
            const int column = first_column + (ACROSS ? copy % PARTS * SLICE<T> : started);
            under_way.start(to, reinterpret_cast<const char *>(row_at(0) + column), row,
                            uint32_t(sizeof(T) * operand.matrix.stride), readable(row, column));
        });
    }

    DEVICE void advance() { started += SLICE<T>; }

    DEVICE void finish(unsigned char *stage) {
        copies.finish(stage);
        __syncthreads();
        const auto place = [&](int of_line, int vector) {
            return reinterpret_cast<uint4 *>(stage +
                                             (vector_offset(of_line, 0) ^ vector * VECTOR_BYTES));
        };
        const bool shifts = MATRIX_THREADS == TILE || threadIdx.x < TILE;
        uint4 vectors[LINE_VECTORS + 1] = {carried};
        if (shifts) {
#pragma unroll
            for (int i = 0; i < LINE_VECTORS; i++)
                vectors[i + !ACROSS] = *place(line, i);
            if (ACROSS)
                vectors[LINE_VECTORS] = *place((line + SLICE<T>) % TILE, 0);
        }
        if (ACROSS)
            __syncthreads();
        else
            carried = vectors[LINE_VECTORS];
        if (shifts) {
#pragma unroll
            for (int i = 0; i < LINE_VECTORS; i++)
                *place(line, i) = shifted<T>(vectors[i], vectors[i + 1], shift);
            mend_ends(stage);
        }
        finished += SLICE<T>;
    }

    DEVICE void report_fault() const {}
};

#endif

/* A block's tile of a [T,E] matrix, as floats in shared memory: a few whole rows, or a part of one.
 *
 * It is laid out so that aligned runs of the matrix are aligned runs of cells. If the matrix is
 * contiguous, its runs take no notice of where rows end, so odd rows cost no more than others. */
#ifndef MOE_PORTABLE_ROUTING_TILE_CUH
#define MOE_PORTABLE_ROUTING_TILE_CUH

#include "../divisor.cuh"
#include "scores.cuh"

/* That of every tile but the last. */
struct TileShape {
    int rows, width, pitch;
    bool flat; /* if not, every row starts a run */
    /* By the elements of a row, by its whole runs, by the elements after those; and by too much. */
    Divisor by_width, by_runs, by_rest, to_zero;

    /* For this matrix. Other matrices move more slowly where they are aligned otherwise. Rows that
     * `lanes` lanes each will walk are spread over the banks. */
    static TileShape of(const moe_tensor &matrix, int rows, int width, int lanes) {
        const bool flat = !runs_aligned(matrix) && (rows == 1 || matrix.stride[0] == width);
        const int runs = ceil_div(width, LOGIT_RUN);
        const int spread = lanes * LOGIT_RUN < WARP ? (ceil_div(runs, lanes) | 1) * lanes : runs;
        return {rows,
                width,
                flat ? width : spread * LOGIT_RUN,
                flat,
                Divisor(width),
                Divisor(width / LOGIT_RUN),
                Divisor(matrix.shape[1] % LOGIT_RUN),
                Divisor(INT32_MAX)};
    }

    /* Offsets within a tile have 32 bits. */
    static bool reaches(int64_t stride, int rows) { return stride <= INT32_MAX / rows; }

    /* With room to start anywhere in a run: a multiple of 32. */
    __host__ __device__ int cells() const { return (rows * pitch + LOGIT_RUN + 31) & -32; }
};

/* Consecutive cells, as whole runs and the few singles before and after them. */
struct CellStretch {
    uint32_t head, runs, singles;

    DEVICE CellStretch(uint32_t start, uint32_t length)
        : head(least(-start % LOGIT_RUN, length)), runs((length - head) / LOGIT_RUN),
          singles(length - runs * LOGIT_RUN) {}

    /* Of the i-th run, or single. */
    template <int RUN>
    DEVICE uint32_t place(uint32_t i) const {
        return RUN > 1 ? head + i * RUN : i < head ? i : i + runs * LOGIT_RUN;
    }
};

class LogitTile {
  public:
    const int token, column; /* of the first element */
    const uint32_t rows, width;

    /* `matrix` is the one that the shape is for. */
    DEVICE LogitTile(const TileShape &given, const AnyFloats &matrix, int first_token,
                     int first_column, int tokens, int experts)
        : token(first_token), column(first_column), rows(least(given.rows, tokens - token)),
          width(least(given.width, experts - column)), shape(given),
          skew(given.flat ? skew_in(matrix) : 0) {}

    DEVICE static float *cells() { return reinterpret_cast<float *>(dynamic_shared()); }
    DEVICE uint32_t start_of(uint32_t row) const { return skew + row * shape.pitch; }

    /* Calls visit(Floats<N> &) for a lane's share of a row. Rows past the last are empty. */
    template <class Visit>
    DEVICE void walk(uint32_t row, uint32_t lane, uint32_t lanes, Visit visit) const {
        const CellStretch stretch(start_of(row), row < rows ? width : 0);
        float *start = cells() + start_of(row);
#pragma unroll 1
        for (uint32_t i = lane; i < stretch.runs; i += lanes)
            visit(*reinterpret_cast<Floats<LOGIT_RUN> *>(start + stretch.place<LOGIT_RUN>(i)));
#pragma unroll 1
        for (uint32_t i = lane; i < stretch.singles; i += lanes)
            visit(*reinterpret_cast<Floats<1> *>(start + stretch.place<1>(i)));
    }

    /* Of a lane's share of a row. */
    DEVICE Denominator denominator(uint32_t row, uint32_t lane, uint32_t lanes) const {
        Denominator own = Denominator::empty();
        walk(row, lane, lanes, [&](auto logits) { own.add(logits.values); });
        return own;
    }

    /* ---- For the whole block ---- */

    DEVICE void clear() const {
#pragma unroll 1
        for (uint32_t i = threadIdx.x * LOGIT_RUN; i < start_of(rows); i += blockDim.x * LOGIT_RUN)
            *reinterpret_cast<Floats<LOGIT_RUN> *>(cells() + i) = {};
    }

    /* ADDS keeps what the tile has, and adds to it. */
    template <bool ADDS = false>
    DEVICE void load(const AnyFloats &matrix) const {
        const Lines lines = lines_of(matrix);
        matrix.with_row(token, [&](const auto *row) {
            load<LOGIT_RUN, ADDS>(row + column, lines);
            load<1, ADDS>(row + column, lines);
        });
    }

    DEVICE void store(const AnyFloats &matrix) const {
        const Lines lines = lines_of(matrix);
        matrix.with_row(token, [&](auto *row) {
            store<LOGIT_RUN>(row + column, lines);
            store<1>(row + column, lines);
        });
    }

  private:
    const TileShape &shape;
    const uint32_t skew;

    /* The tile in one matrix, as lines that are all cut alike. Threads take their pieces in turn.
     */
    struct Lines {
        uint32_t count, stride, pitch;
        CellStretch cut;
        Divisor by_runs, by_singles;

        template <int RUN>
        DEVICE uint32_t pieces() const {
            return count * (RUN > 1 ? cut.runs : cut.singles);
        }

        /* From the first element, in the matrix and among the cells. */
        template <int RUN>
        DEVICE void locate(uint32_t piece, int &element, uint32_t &cell) const {
            const uint32_t line = (RUN > 1 ? by_runs : by_singles).quotient(piece);
            const uint32_t place =
                cut.place<RUN>(piece - line * (RUN > 1 ? cut.runs : cut.singles));
            element = int(line * stride + place);
            cell = line * pitch + place;
        }
    };

    DEVICE uint32_t skew_in(const AnyFloats &matrix) const {
        const auto address = uint32_t(reinterpret_cast<uintptr_t>(matrix.data));
        return ((address >> (matrix.dtype == MOE_F32 ? 2 : 1)) + token * uint32_t(matrix.stride) +
                column) %
               LOGIT_RUN;
    }

    DEVICE Lines lines_of(const AnyFloats &matrix) const {
        const auto stride = uint32_t(matrix.stride), pitch = uint32_t(shape.pitch);
        if (skew_in(matrix) == skew) {
            if (rows == 1 || (stride == width && pitch == width))
                return {1, 0, 0, {skew, rows * width}, shape.to_zero, shape.to_zero};
            if (!shape.flat && stride % LOGIT_RUN == 0)
                return {rows, stride, pitch, {0, width}, shape.by_runs, shape.by_rest};
        }
        CellStretch singles(0, 0);
        singles.singles = width;
        return {rows, stride, pitch, singles, shape.to_zero, shape.by_width};
    }

    template <int RUN, bool ADDS, class T>
    DEVICE void load(const T *corner, const Lines &lines) const {
        if (lines.pieces<RUN>() <= blockDim.x)
            load_in_batches<RUN, ADDS, 1>(corner, lines);
        else
            load_in_batches<RUN, ADDS, 4>(corner, lines);
    }

    template <int RUN, bool ADDS, int IN_FLIGHT, class T>
    DEVICE void load_in_batches(const T *corner, const Lines &lines) const {
        const uint32_t pieces = lines.pieces<RUN>();
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < pieces; first += IN_FLIGHT * blockDim.x) {
            Floats<RUN> loaded[IN_FLIGHT];
            uint32_t places[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                int element;
                lines.locate<RUN>(least(first + i * blockDim.x, pieces - 1), element, places[i]);
                loaded[i] = Floats<RUN>::load(corner + element);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (first + i * blockDim.x < pieces) {
                    auto &own = *reinterpret_cast<Floats<RUN> *>(cells() + skew + places[i]);
#pragma unroll
                    for (int j = 0; j < RUN && ADDS; j++)
                        loaded[i].values[j] += own.values[j];
                    own = loaded[i];
                }
        }
    }

    template <int RUN, class T>
    DEVICE void store(T *corner, const Lines &lines) const {
#pragma unroll 1
        for (uint32_t piece = threadIdx.x; piece < lines.pieces<RUN>(); piece += blockDim.x) {
            int element;
            uint32_t cell;
            lines.locate<RUN>(piece, element, cell);
            const auto own = *reinterpret_cast<Floats<RUN> *>(cells() + skew + cell);
            own.store(corner + element);
        }
    }
};

#endif

/* What the main loops and the epilogues agree on.
 *
 * A block computes one tile of left right^T. A main loop (fma_loop.cuh, tensor_loop.cuh or sm90's)
 * leaves the tile's f32 sums in shared memory, where an epilogue reads them by rows. So an epilogue
 * knows nothing of a vendor's fragments, and its accesses to global memory are whole lines.
 *
 * A kernel is made from a family of loops, which has one for each dtype and layout:
 *
 *     THREADS, BLOCKS, SHARED_BYTES     of a block, and the blocks on a processor
 *     HEIGHT, LONGEST_EDGE_ACROSS       a tile's rows, and its columns if those are contiguous
 *     LOOKS_AHEAD                       whether a loop has request(Factors), to start a tile early
 *     take(device, dtype)
 *     can_read(left, right)             given with contiguous rows
 *     microseconds(height, depth)       roughly what a tile takes with a processor to itself,
 *                                       unless the kernel is given its own choice of tiles
 *     with_loop<LEFT_ACROSS, RIGHT_ACROSS>(dtype, body)    calls body(Tag<Loop>()) */
#ifndef MOE_PORTABLE_PRODUCTS_TILE_CUH
#define MOE_PORTABLE_PRODUCTS_TILE_CUH

#include "runs.cuh"

constexpr int TILE = 128, HALF_TILE = TILE / 2;

/* ---- Operands ---- */

/* Whether a tensor's rows are whole, aligned vectors. An absent one's are. */
inline bool in_vectors(const moe_tensor &tensor) {
    return !moe_present(&tensor) ||
           (rows_aligned(tensor, VECTOR_BYTES) &&
            tensor.shape[tensor.rank - 1] * moe_dtype_bytes(tensor.dtype) % VECTOR_BYTES == 0);
}

/* A matrix with contiguous rows, or one for each expert. */
struct Matrices {
    AnyFloats first;
    int64_t expert_bytes;
    int rows, columns;
    bool vectors; /* in_vectors */

    DEVICE AnyFloats operator[](int expert) const {
        return {static_cast<char *>(first.data) + expert * expert_bytes, first.stride, first.dtype};
    }
};

inline Matrices matrices_of(const moe_tensor &tensor) {
    const int row_axis = tensor.rank == 3;
    return {{data_of(tensor), tensor.stride[row_axis], tensor.dtype},
            row_axis * tensor.stride[0] * moe_dtype_bytes(tensor.dtype),
            int(tensor.shape[row_axis]),
            int(tensor.shape[row_axis + 1]),
            in_vectors(tensor)};
}

/* The positions along one edge of a tile. Its halves need not be neighbours in the matrix, so that
 * one tile can hold the gates and the ups of the same outputs. */
struct Edge {
    Range low, high;

    DEVICE static Edge of(Range range) {
        const int in_low = least(range.count, HALF_TILE);
        return {{range.begin, in_low}, {range.begin + in_low, range.count - in_low}};
    }

    /* Of an edge whose halves are neighbours. */
    DEVICE Range whole() const { return {low.begin, low.count + high.count}; }

    /* The matrix's row or column at a position, or -1. */
    DEVICE int operator[](int position) const {
        const Range half = position < HALF_TILE ? low : high;
        return position % HALF_TILE < half.count ? half.begin + position % HALF_TILE : -1;
    }
};

/* One block's view of an operand. Its stored rows either are the edge's positions, and run along
 * the depth; or they are the steps of the depth, and run ACROSS it. */
struct Operand {
    AnyFloats matrix;
    const int32_t *index; /* ? the stored row of each row */
    int stored_rows, stored_columns;
    uint32_t *fault;
    Edge edge;
    bool across;

    /* A row's entry in the index, unchecked. Row -1 has the entry -1. */
    DEVICE int look_up(int row) const { return index && row >= 0 ? index[row] : row; }
};

/* What a main loop multiplies for one tile. */
struct Factors {
    Operand left, right;
    Range depth;
};

/* ---- The order of tiles ---- */

/* The most rows, columns and depth that a call gives to one tile. */
struct TileLimits {
    int height, width, depth;
    int shared_bytes; /* of its block */
};

struct Place {
    int row, column; /* in tiles */
};

constexpr int BAND = 8;

/* Blocks walk down bands of a few tiles, so that those at work together share both operands in the
 * cache. `number` is less than rows * columns. */
DEVICE Place place_in_bands(unsigned number, int rows, int columns, int band = BAND) {
    const int top = int(number / (band * columns)) * band, inside = int(number % (band * columns));
    const int height = least(rows - top, band);
    return {top + inside % height, inside / height};
}

/* The `number`th piece of `length` in 0..total. */
DEVICE Range piece_of(int total, int length, int number) {
    return {number * length, least(length, total - number * length)};
}

/* Memory is written in sectors of this many bytes. Writing a part of one costs L2 as much as
 * writing four whole ones. */
constexpr int SECTOR_BYTES = 32;

/* The columns of one tile. Its first `own` are not the next tile's too. */
struct TilePiece {
    Range columns;
    int own;
    bool follows; /* whether its first columns are also the tile's before */
};

/* Cuts a width into tiles. Where rows start anywhere, tiles overlap by a sector, so that each row
 * can pass from one to the next between two sectors. */
struct TilePieces {
    int width, length, overlap;

    __host__ __device__ int count() const {
        return int(ceil_div(unsigned(most(width - overlap, 1)), unsigned(length - overlap)));
    }

    DEVICE TilePiece operator[](int number) const {
        const int begin = number * (length - overlap), rest = width - begin;
        return {{begin, least(rest, length)},
                rest > length ? length - overlap : rest,
                overlap > 0 && number > 0};
    }
};

/* The overlap that an output wants. Under a long product, its stores have time to spare. */
inline int overlap_for(const moe_tensor &output, int64_t depth) {
    constexpr int LONG_DEPTH_BYTES = 768;
    const int element = moe_dtype_bytes(output.dtype);
    return output.dtype == MOE_F32 || rows_aligned(output, VECTOR_BYTES) ||
                   depth * element >= LONG_DEPTH_BYTES
               ? 0
               : SECTOR_BYTES / element;
}

/* How many tiles a block takes in turn, if its loop loads the next under an epilogue. Enough blocks
 * remain to end evenly. */
inline int span_of(int64_t tiles, int64_t places, int64_t depth) {
    constexpr int64_t MOST = 8, LONG_DEPTH = 512, ROUNDS = 4;
    return depth >= LONG_DEPTH ? 1 : int(most<int64_t>(least(tiles / (ROUNDS * places), MOST), 1));
}

/* For each tile of a span: multiplies describe(its number), and calls finish(its number). */
template <class Loop, class Describe, class Finish>
DEVICE void multiply_span(Range span, Describe describe, Finish finish) {
    if constexpr (Loop::LOOKS_AHEAD) {
        Loop loop;
#pragma unroll 1
        for (int number = span.begin - 1, last = number + span.count; number <= last; number++) {
            if (number >= span.begin)
                loop.multiply(describe(number));
            if (number < last)
                loop.request(describe(number + 1));
            if (number >= span.begin) {
                finish(number);
                __syncthreads();
            }
        }
    } else {
        Loop::multiply(describe(span.begin));
        finish(span.begin);
    }
}

/* ---- The sums ---- */

/* The first sums of a tile, where it has no more. */
template <int HEIGHT_, int WIDTH_>
struct Corner {
    static constexpr int HEIGHT = HEIGHT_, WIDTH = WIDTH_;
};

/* Calls body(the first of the corners that holds these sums). The last must hold any. */
template <class First, class... Others, class Body>
DEVICE void with_corner(int height, int width, Body body) {
    if constexpr (sizeof...(Others) > 0)
        if (height > First::HEIGHT || width > First::WIDTH)
            return with_corner<Others...>(height, width, body);
    body(First());
}

/* An epilogue's thread takes this many consecutive outputs of a row: a vector of 16-bit ones. */
constexpr int OCTET = 8;

constexpr int SUMS_BYTES = TILE * TILE * sizeof(float);

/* The sums fill the 64 KB that AMD gives a block, so a permutation within each row, and no padding,
 * keeps the banks apart. It leaves aligned runs of four together. */
DEVICE uint32_t sum_offset(uint32_t row, uint32_t column) {
    return row * TILE * 4 + ((column * 4 ^ (column & 32) >> 1) ^ (row & 3) << 5);
}

DEVICE float *sum_at(int row, int column) {
    return reinterpret_cast<float *>(dynamic_shared() + sum_offset(row, column));
}

/* The sums that lie together. */
using Quad = Vector<float, 4>;

/* N sums of a row from `column` on, which is a multiple of four if `aligned`. */
template <int N>
DEVICE void read_sums(int row, int column, bool aligned, float (&sums)[N]) {
    if constexpr (N % 4 != 0) {
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] = *sum_at(row, column + i);
    } else {
        float found[N + 4];
        const auto read = [&](int i, int from) {
            const Quad quad = Quad::load(sum_at(row, from));
#pragma unroll
            for (int j = 0; j < 4; j++)
                found[i + j] = quad[j];
        };
#pragma unroll
        for (int i = 0; i < N; i += 4)
            read(i, (column & -4) + i);
        if (!aligned) {
            read(N, (column + N - 1) & -4);
#pragma unroll
            for (int i = 0; i <= N; i++)
                found[i] = column & 2 ? +found[i + 2] : +found[i];
#pragma unroll
            for (int i = 0; i < N; i++)
                found[i] = column & 1 ? +found[i + 1] : +found[i];
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] = found[i];
    }
}

#endif

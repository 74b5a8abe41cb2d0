/* What the main loops and the epilogues agree on.
 *
 * A block computes one tile of left right^T. A main loop (fma_loop.cuh or tensor_loop.cuh)
 * leaves the tile's f32 sums in shared memory, where an epilogue reads them by rows. So an epilogue
 * knows nothing of a vendor's fragments, and its accesses to global memory are whole lines. */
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

    /* A row's entry in the index, unchecked. Row -1 has the entry -1. */
    DEVICE int look_up(int row) const { return index && row >= 0 ? index[row] : row; }
};

/* ---- The order of tiles ---- */

struct Place {
    int row, column; /* in tiles */
};

/* Blocks walk down bands of a few tiles, so that those at work together share both operands in the
 * cache. `number` is less than rows * columns. */
DEVICE Place place_in_bands(unsigned number, int rows, int columns) {
    constexpr int BAND = 8;
    const int top = int(number / (BAND * columns)) * BAND, inside = int(number % (BAND * columns));
    const int height = least(rows - top, BAND);
    return {top + inside % height, inside / height};
}

/* The `number`th piece of `length` in 0..total. */
DEVICE Range piece_of(int total, int length, int number) {
    return {number * length, least(length, total - number * length)};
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

/* How an epilogue's threads share rows of `width` outputs, EACH to a thread. Narrow rows share a
 * warp. */
template <int THREADS, int EACH = OCTET>
struct Spread {
    int lanes, column; /* along a row: the threads, and this one's first output */
    int top, step;     /* this thread's first row, and the distance to its next */

    DEVICE explicit Spread(int width) {
        const int shift = 32 - __clz((width - 1) / EACH);
        lanes = 1 << shift;
        column = int(threadIdx.x & (lanes - 1)) * EACH;
        top = int(threadIdx.x >> shift);
        step = THREADS >> shift;
    }
};

constexpr int SUMS_BYTES = TILE * TILE * sizeof(float);

/* The sums fill the 64 KB that AMD gives a block, so a permutation within each row, and no padding,
 * keeps the banks apart. It leaves aligned runs of four together. */
DEVICE float *sum_at(int row, int column) {
    return reinterpret_cast<float *>(dynamic_shared()) + row * TILE +
           (column ^ (row & 3) << 3 ^ (column & 32) >> 3);
}

DEVICE void read_sums(int row, int column, float (&sums)[OCTET]) {
#pragma unroll
    for (int i = 0; i < OCTET; i += 4) {
        const auto four = Vector<float, 4>::load(sum_at(row, column + i));
#pragma unroll
        for (int j = 0; j < 4; j++)
            sums[i + j] = four[j];
    }
}

#endif

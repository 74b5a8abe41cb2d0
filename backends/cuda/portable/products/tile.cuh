/* What the main loops and the epilogues agree on.
 *
 * A block computes one tile of left right^T. A main loop (fma_loop.cuh, tensor_loop.cuh or sm90's)
 * leaves the tile's f32 sums in shared memory, where an epilogue reads them by rows. So an epilogue
 * knows nothing of a vendor's fragments, and its accesses to global memory are whole lines.
 *
 * A kernel is made from a family of loops, which has one for each dtype and layout:
 *
 *     BLOCKS                            on a processor; a loop has its own, and THREADS
 *     Sharers                           LoneBlocks, or the like
 *     take(device, dtype)
 *     can_read(left, right)             given with contiguous rows
 *     with_loop<LEFT_ACROSS, RIGHT_ACROSS>(dtype, height, body)    calls body(Tag<Loop>())
 *
 * and, unless the kernel is given its own choice of tiles:
 *
 *     SHARED_BYTES                      of a block
 *     HEIGHT, LONGEST_EDGE_ACROSS       a tile's rows, and its columns if those are contiguous
 *     microseconds(height, depth)       roughly what a tile takes with a processor to itself */
#ifndef MOE_PORTABLE_PRODUCTS_TILE_CUH
#define MOE_PORTABLE_PRODUCTS_TILE_CUH

#include "../divisor.cuh"
#include "runs.cuh"

constexpr int TILE = 128, HALF_TILE = TILE / 2;

/* ---- Operands ---- */

/* Whether a tensor's rows are whole, aligned vectors. An absent one's are. */
inline bool in_vectors(const moe_tensor &tensor) {
    return !moe_present(&tensor) ||
           (rows_aligned(tensor, VECTOR_BYTES) &&
            tensor.shape[tensor.rank - 1] * moe_dtype_bytes(tensor.dtype) % VECTOR_BYTES == 0);
}

/* A loader multiplies a row's number by its bytes in 32 bits. */
inline bool has_short_stride(const moe_tensor &operand) {
    return operand.stride[operand.rank - 2] * moe_dtype_bytes(operand.dtype) <= UINT32_MAX;
}

/* A matrix with contiguous rows, or one for each expert. */
struct Matrices {
    AnyFloats first;
    int64_t expert_bytes;
    int rows, columns;
    bool vectors;    /* in_vectors */
    const char *end; /* of the last row of all */

    DEVICE AnyFloats operator[](int expert) const {
        return {static_cast<char *>(first.data) + expert * expert_bytes, first.stride, first.dtype};
    }
};

inline Matrices matrices_of(const moe_tensor &tensor) {
    const int row_axis = tensor.rank == 3, element = moe_dtype_bytes(tensor.dtype);
    int64_t extent = 1;
    for (int axis = 0; axis < tensor.rank; axis++)
        extent += (tensor.shape[axis] - 1) * tensor.stride[axis];
    return {{data_of(tensor), tensor.stride[row_axis], tensor.dtype},
            row_axis * tensor.stride[0] * element,
            int(tensor.shape[row_axis]),
            int(tensor.shape[row_axis + 1]),
            in_vectors(tensor),
            data_of<char>(tensor) + (moe_elements(&tensor) ? extent * element : 0)};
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
    const char *end; /* Matrices::end */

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
    int shared_bytes;               /* of its block */
    int sharers = 1;                /* the blocks that divide that depth */
    double microseconds = INFINITY; /* about, if they were chosen by their time */
};

/* Depths are cut in multiples of this: a slice of any loop. */
constexpr int DEPTH_UNIT = 64;

struct Place {
    int row, column; /* in tiles */
};

constexpr int BAND = 8;

/* Blocks walk down bands of a few tiles, so that those at work together share both operands in the
 * cache. */
class Bands {
    int rows, columns, band;
    Divisor band_tiles, height, last_height;

  public:
    Bands(int rows, int columns, int band = BAND)
        : rows(rows), columns(columns), band(band), band_tiles(int64_t(band) * columns),
          height(band), last_height(rows % band) {}

    __host__ __device__ unsigned tiles() const { return unsigned(rows) * columns; }

    DEVICE Place place_of(unsigned number) const {
        const unsigned top = band_tiles.quotient(number) * band, inside = number - top * columns;
        const bool whole = top + band <= unsigned(rows);
        const unsigned column = whole ? height.quotient(inside) : last_height.quotient(inside);
        return {int(top + inside - column * (whole ? band : last_height.value)), int(column)};
    }
};

/* How a family's blocks share tiles: here, not at all. */
struct LoneBlocks {
    explicit LoneBlocks(int) {}

    __host__ __device__ int64_t blocks(int64_t tiles) const { return tiles; }
    Grid grid(int64_t tiles) const { return grid_of(tiles); }
    DEVICE unsigned tile() const { return block_number(); }

    /* This block's part. */
    DEVICE Range depth(Range whole) const { return whole; }

    /* Returns the rows that this block finishes, and leaves their sums as the tile's first. */
    template <int THREADS>
    DEVICE Range add(Range rows, Edge) const {
        return rows;
    }
};

/* The `number`th piece of `length` in 0..total. */
DEVICE Range piece_of(int total, int length, int number) {
    return {number * length, least(length, total - number * length)};
}

/* Cuts a width into tiles. */
struct TilePieces {
    int width, length;

    int count() const { return int(ceil_div(unsigned(most(width, 1)), unsigned(length))); }
    DEVICE Range operator[](int number) const { return piece_of(width, length, number); }
};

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

/* A vector of 16-bit elements. */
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
constexpr int QUAD = 4;
using Quad = Vector<float, QUAD>;

/* Calls body(row, column) on this thread's quads of sums, which all have the same column. */
template <int THREADS, class Body>
DEVICE void for_each_quad(int rows, Edge edge, Body body) {
    const int column = lane_id() * 4;
    if (edge[column] >= 0)
#pragma unroll 2
        for (int row = warp_id(); row < rows; row += THREADS / WARP)
            body(row, column);
}

/* One sum, or N from a multiple of four on, in a row and in those a multiple of four below it. */
template <int N>
class SumsColumn {
    uint32_t offsets[ceil_div(N, 4)];

  public:
    SumsColumn() = default;

    DEVICE SumsColumn(int top, int column) {
#pragma unroll
        for (int i = 0; i < N; i += 4)
            offsets[i / 4] = sum_offset(top, column + i);
    }

    DEVICE void read(int down, float *sums) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float *from = reinterpret_cast<const float *>(dynamic_shared() + offsets[i / 4] +
                                                                down * TILE * sizeof(float));
            sums[i] = N == 1 ? *from : Quad::load(from)[i % 4];
        }
    }
};

DEVICE int bits_of(int number) { return 32 - __clz(number); }

/* How an epilogue's threads share a tile: a row takes a power of two of a warp's lanes. */
struct RowLanes {
    int shift, own, top;

    DEVICE explicit RowLanes(int fewest)
        : shift(bits_of(fewest - 1)), own(int(threadIdx.x) & ((1 << shift) - 1)),
          top(int(threadIdx.x) >> shift) {}

    /* From one of a thread's rows to the next. It is a multiple of four. */
    template <int THREADS>
    DEVICE int step() const {
        return THREADS >> shift;
    }

    /* How many of these rows are this thread's. */
    template <int THREADS>
    DEVICE int turns(int rows) const {
        return ((rows - top + step<THREADS>() - 1) << shift) / THREADS;
    }
};

#endif

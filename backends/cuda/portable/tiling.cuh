/* How kernels that keep a thread on one row share the rows out.
 *
 * A row is a run of vectors. Each thread takes a few of them, a fixed step apart, and loads them
 * all before it stores any. */
#ifndef MOE_PORTABLE_TILING_CUH
#define MOE_PORTABLE_TILING_CUH

#include "elements.cuh"
#include "warp.cuh"

constexpr int TILE_THREADS = 256;

/* Grids stop here, inside every platform's limits; blocks then take several turns. */
constexpr int64_t MAX_GRID_X = 1 << 21;

/* log2 of the least power of two that is at least `count`, kept between `low` and `high`. */
inline int shift_for(int64_t count, int low, int high) {
    int shift = 0;
    while (1 << shift < high && (1 << shift < low || 1 << shift < count))
        shift++;
    return shift;
}

/* One thread's vectors of a row: first, first + step, and so on, where they are below `end`. */
struct Piece {
    uint32_t first, step, end;

    DEVICE int64_t operator[](int i) const { return first + i * step; }
    DEVICE bool has(int i) const { return first + i * step < end; }
};

/* A piece of a row, in registers. */
template <class T, int N, int COUNT>
struct Held {
    Vector<T, N> vectors[COUNT];

    /* Zeros past the row's end, and throughout unless it is `present`. */
    DEVICE void load(const T *row, Piece piece, bool present = true) {
        piece.end = present ? piece.end : 0;
        const T *at = row + piece[0] * N;
#pragma unroll
        for (int i = 0; i < COUNT; i++, at += int64_t(piece.step) * N) {
            vectors[i] = {};
            if (piece.has(i))
                vectors[i] = Vector<T, N>::load(at);
        }
    }

    DEVICE void store(T *row, Piece piece) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (piece.has(i))
                vectors[i].store(row + piece[i] * N);
    }

    DEVICE float operator[](int element) const { return vectors[element / N][element % N]; }

    /* Of the elements value(0), value(1) and so on. */
    template <class Value>
    DEVICE static Held of(Value value) {
        Held held;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float values[N];
#pragma unroll
            for (int j = 0; j < N; j++)
                values[j] = value(i * N + j);
            held.vectors[i] = Vector<T, N>::of(values);
        }
        return held;
    }
};

/* The threads on one row are a power of two in number, so narrow rows share a warp. */
struct Tiling {
    int rows, vectors;
    int lane_shift; /* log2 of the threads on a row */

    Tiling(int64_t row_count, int64_t vector_count, int per_thread, int min_lanes = 1)
        : rows(int(row_count)), vectors(int(vector_count)),
          lane_shift(shift_for(ceil_div(vector_count, per_thread), min_lanes, WARP)) {}

    dim3 row_grid() const {
        return unsigned(least(ceil_div(int64_t(rows) << lane_shift, TILE_THREADS), MAX_GRID_X));
    }

    DEVICE int lanes() const { return 1 << lane_shift; }
    DEVICE int lane() const { return int(threadIdx.x) & (lanes() - 1); }

    /* Calls body(row, exists) in every thread, so that it may shuffle. A thread past the end is
     * given the last row. */
    template <class Body>
    DEVICE void for_each_row(Body body) const {
        const uint32_t per_block = TILE_THREADS >> lane_shift, count = rows;
        for (uint32_t first = blockIdx.x * per_block; first < count;
             first += gridDim.x * per_block) {
            const uint32_t row = first + (threadIdx.x >> lane_shift);
            body(int(least(row, count - 1)), row < count);
        }
    }
};

/* Whether the tensors' rows, or parts of them `columns` long, are whole aligned vectors. */
template <class... Tensors>
bool in_vectors(int64_t columns, const moe_tensor &first, const Tensors &...others) {
    return columns * moe_dtype_bytes(first.dtype) % VECTOR_BYTES == 0 &&
           rows_aligned(first, VECTOR_BYTES) && (rows_aligned(others, VECTOR_BYTES) && ...);
}

/* Returns Job<T, N>::run(arguments...), for the float type T and vectors of N elements. Were it
 * not static, GCC would link the Jobs of two files as one, though each is private to its own. */
template <template <class, int> class Job, class... Arguments>
static moe_status run_in_vectors(int32_t dtype, bool whole_vectors, const Arguments &...arguments) {
    return with_float_type(dtype, [&](auto tag) {
        using T = typename decltype(tag)::type;
        return whole_vectors ? Job<T, VECTOR_LENGTH<T>>::run(arguments...)
                             : Job<T, 1>::run(arguments...);
    });
}

#endif

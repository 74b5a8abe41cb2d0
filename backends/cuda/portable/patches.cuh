/* How the kernels that treat each element of a row alike share the rows out, at any width.
 *
 * A block takes a patch: some whole rows, or a part of a very wide one. Its threads go through the
 * patch's vectors as if the rows were one, so none is idle where a row ends. */
#ifndef MOE_PORTABLE_PATCHES_CUH
#define MOE_PORTABLE_PATCHES_CUH

#include "divisor.cuh"
#include "matrix.h"
#include "slots.cuh"
#include "tiling.cuh"

/* Limited by a term in shared memory for each. */
constexpr int PATCH_MAX_VECTORS = 4096;

/* What a kernel needs of its patches. */
struct PatchNeeds {
    int batch; /* the vectors that a thread takes at a time */
    int max_rows;
    bool sums_rows = false; /* so that they are cut less readily */
    int depth = 1;          /* the vectors that are read for each of the patch's */
    int most_batches = 4;   /* that a thread takes of one patch */
};

/* The max_rows at which PatchRows can reach all of these tensors' rows. */
template <class... Tensors>
int rows_within_reach(const Tensors &...tensors) {
    uint64_t stride = 1;
    ((stride = most(stride, uint64_t(tensors.stride[0]))), ...);
    return int(least(most(INT32_MAX / stride, 1), PATCH_MAX_VECTORS));
}

/* Divides by a width, if the dividend is doubled. */
__host__ __device__ inline uint32_t reciprocal_of(int width) {
    return ceil_div(1u << 31, uint32_t(width));
}

/* One vector of a patch. One that does not exist is placed on the last, so it may be loaded. */
struct Spot {
    uint32_t index, row, column; /* within the patch */
    bool exists;
};

/* A patch's part of a matrix. Offsets of 32 bits take a third of the instructions. */
template <class T>
struct PatchRows {
    T *first;
    uint32_t stride;

    DEVICE T *at(uint32_t row, uint32_t element) const { return first + (row * stride + element); }
};

struct Patch {
    int first_row, rows, part, first_column, width;
    uint32_t reciprocal; /* of the width, if there are several rows */

    DEVICE Patch within(Span span) const {
        Patch inside = *this;
        inside.first_row = most(first_row, span.begin);
        inside.rows = most(least(first_row + rows, span.end) - inside.first_row, 0);
        return inside;
    }

    /* All of a matrix. */
    DEVICE static Patch of(int rows, int columns) {
        return {0, rows, 0, 0, columns, reciprocal_of(columns)};
    }

    /* Of a matrix that has `length` elements for each vector; or with 0, from the rows' starts. */
    template <class T>
    DEVICE PatchRows<T> rows_of(Rows<T> matrix, int length) const {
        const T *const first = matrix[first_row] + int64_t(first_column) * length;
        return {(T *)settled(reinterpret_cast<const char *>(first)), uint32_t(matrix.stride)};
    }

    DEVICE Spot spot_at(uint32_t wanted) const {
        const uint32_t count = rows * width, index = least(wanted, count - 1);
        const auto row = uint32_t(uint64_t(2 * index) * reciprocal >> 32);
        return {index, row, index - row * width, wanted < count};
    }

    /* Calls body(COUNT spots), which should load them all before it stores any. */
    template <int COUNT, class Body>
    DEVICE void for_each_batch(Body body) const {
#pragma unroll 1
        for (int first = warp_id() * COUNT * WARP + lane_id(); first < rows * width;
             first += COUNT * int(blockDim.x)) {
            Spot spots[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                spots[i] = spot_at(first + i * WARP);
            body(spots);
        }
    }
};

struct Patches {
    int rows, width; /* of the matrix, in vectors */
    int patch_rows = 1, patch_width;
    Divisor parts{1};
    uint32_t reciprocal, count;
    int threads; /* that are busy; a kernel may have more, up to TILE_THREADS */

    Patches(int64_t row_count, int64_t vectors, PatchNeeds needs, const gpu_device &device)
        : rows(int(row_count)), width(int(vectors)) {
        const int64_t step = needs.batch * TILE_THREADS;
        const int64_t largest = least(needs.most_batches * step, PATCH_MAX_VECTORS);
        const int64_t reads =
            least(wanted_reads(row_count * vectors * needs.depth, step, device), largest);
        const int64_t size = most(reads / needs.depth, 2);
        /* A cut takes sums a second launch, which is sooner than several batches only if blocks
         * are few. */
        const int64_t uncut = !needs.sums_rows                ? size
                              : row_count < device.processors ? step
                                                              : largest;
        if (vectors <= uncut) {
            patch_width = most(width, 1);
            patch_rows = int(least(most(size / patch_width, 1), needs.max_rows));
        } else {
            const int64_t limit = needs.sums_rows ? most(size, step) : size;
            const int64_t unit = limit < WARP ? 2 : WARP;
            parts = Divisor(ceil_div(vectors, limit / unit * unit));
            patch_width = int(ceil_div(vectors, parts.value * unit) * unit);
        }
        reciprocal = reciprocal_of(patch_width);
        count = uint32_t(ceil_div(row_count, patch_rows) * parts.value);
        const int warp_batches = ceil_div(patch_rows * patch_width, needs.batch * WARP);
        threads = ceil_div(warp_batches, ceil_div(warp_batches, TILE_THREADS / WARP)) * WARP;
    }

    /* Patches have several batches while every processor still gets enough of them, and a part of
     * one if else some processors would be idle. */
    static int64_t wanted_reads(int64_t all, int64_t step, const gpu_device &device) {
        constexpr int64_t ENOUGH_PATCHES = 8;
        const int64_t share = all / device.processors, batches = share / (ENOUGH_PATCHES * step);
        return batches > 0 ? batches * step : least(most(share, TILE_THREADS), step);
    }

    unsigned grid() const { return least(count, MAX_GRID_X); }

    /* Calls body(patch) in every thread. Its shared memory is free again for the next. */
    template <class Body>
    DEVICE void for_each(Body body) const {
#pragma unroll 1
        for (uint32_t at = blockIdx.x; at < count; at += gridDim.x) {
            if (at != blockIdx.x)
                __syncthreads();
            const uint32_t band = parts.quotient(at);
            const int first_row = int(band) * patch_rows, part = int(at - band * parts.value);
            body(Patch{first_row, least(rows - first_row, patch_rows), part, part * patch_width,
                       least(width - part * patch_width, patch_width), reciprocal});
        }
    }
};

#endif

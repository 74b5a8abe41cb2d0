/* How the kernels that treat each element of a row alike share the rows out, at any width.
 *
 * A block takes a patch: some whole rows, or a part of a very wide one. Its threads go through the
 * patch's vectors as if the rows were one, so none is idle where a row ends. */
#ifndef MOE_PORTABLE_PATCHES_CUH
#define MOE_PORTABLE_PATCHES_CUH

#include "slots.cuh"
#include "tiling.cuh"

/* Limited by a term in shared memory for each. */
constexpr int PATCH_MAX_VECTORS = 4096;

/* What a kernel needs of its patches. */
struct PatchNeeds {
    int batch; /* the vectors that a thread takes at a time */
    int max_rows = PATCH_MAX_VECTORS;
    bool sums_rows = false; /* so that they are cut less readily */
};

/* Divides by a width, if the dividend is doubled. */
__host__ __device__ inline uint32_t reciprocal_of(int width) {
    return ceil_div(1u << 31, uint32_t(width));
}

/* One vector of a patch. One that does not exist is placed on the last, so it may be loaded. */
struct Spot {
    int index, row; /* within the patch */
    int column;     /* in vectors, from the start of the row */
    bool exists;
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

    /* The same rows, with other columns. */
    DEVICE Patch with_width(int columns) const {
        return {first_row, rows, 0, 0, columns, reciprocal_of(columns)};
    }

    /* Calls body(COUNT spots), which should load them all before it stores any. */
    template <int COUNT, class Body>
    DEVICE void for_each_batch(Body body) const {
        const int count = rows * width;
#pragma unroll 1
        for (int first = warp_id() * COUNT * WARP + lane_id(); first < count;
             first += COUNT * TILE_THREADS) {
            Spot spots[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                const int index = least(first + i * WARP, count - 1);
                const auto row = int(uint64_t(2 * uint32_t(index)) * reciprocal >> 32);
                spots[i] = {index, row, first_column + index - row * width,
                            first + i * WARP < count};
            }
            body(spots);
        }
    }
};

struct Patches {
    int rows, width; /* of the matrix, in vectors */
    int patch_rows, patch_width, parts;
    uint32_t reciprocal;
    int64_t count;

    Patches(int64_t row_count, int64_t vectors, PatchNeeds needs, const gpu_device &device)
        : rows(int(row_count)), width(int(vectors)) {
        /* Patches grow while every processor still gets this many, and to this many batches. */
        constexpr int64_t ENOUGH_PATCHES = 16, MAX_BATCHES = 4;
        const int64_t step = needs.batch * TILE_THREADS;
        const int64_t batches = row_count * vectors / (step * ENOUGH_PATCHES * device.processors);
        const int64_t largest = least(MAX_BATCHES * step, PATCH_MAX_VECTORS);
        const int64_t size = least(most(batches, 1) * step, largest);
        const bool whole = vectors <= (needs.sums_rows ? largest : size);
        parts = whole ? 1 : int(ceil_div(vectors, size));
        patch_width = whole ? most(width, 1) : int(ceil_div(vectors, int64_t(parts) * WARP) * WARP);
        patch_rows = whole ? int(least(most(size / patch_width, 1), needs.max_rows)) : 1;
        reciprocal = reciprocal_of(patch_width);
        count = ceil_div(row_count, patch_rows) * parts;
    }

    unsigned grid() const { return unsigned(least(count, MAX_GRID_X)); }

    /* Calls body(patch) in every thread. Its shared memory is free again for the next. */
    template <class Body>
    DEVICE void for_each(Body body) const {
#pragma unroll 1
        for (int64_t at = blockIdx.x; at < count; at += gridDim.x) {
            if (at != blockIdx.x)
                __syncthreads();
            const int64_t band = parts == 1 ? at : at / parts;
            const int first_row = int(band) * patch_rows, part = int(at - band * parts);
            body(Patch{first_row, least(rows - first_row, patch_rows), part, part * patch_width,
                       least(width - part * patch_width, patch_width), reciprocal});
        }
    }
};

#endif

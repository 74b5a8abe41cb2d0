/* Writing rows that are not whole aligned vectors, by way of shared memory.
 *
 * Such rows are read in strands: a thread takes several elements of one row, a patch's width apart,
 * and so looks the row up once for them all. Stored that way, narrow rows would reach each sector
 * several times, and the cache takes as long to write a part of one as all of it. */
#ifndef MOE_PORTABLE_STAGING_CUH
#define MOE_PORTABLE_STAGING_CUH

#include "patches.cuh"

/* The elements of a patch of strands, in their order. Its rows of out must be within reach. */
template <class T>
struct Staging {
    int rows, columns;
    int64_t first_column;
    Rows<T> out; /* from the patch on */
    T *elements; /* as far from an aligned vector as out's */

    static size_t bytes(const Patches &patches, int strand) {
        return sizeof(T) * patches.patch_rows * patches.patch_width * strand + VECTOR_BYTES;
    }

    /* `memory` is aligned to a vector, and `width` is out's. */
    DEVICE Staging(const Patch &patch, int strand, Rows<T> matrix, int width, void *memory)
        : rows(patch.rows), first_column(int64_t(patch.first_column) * strand) {
        columns = int(least(width - first_column, patch.width * strand));
        out = {matrix[patch.first_row] + first_column, matrix.stride};
        elements = static_cast<T *>(memory) +
                   reinterpret_cast<uintptr_t>(out.data) % VECTOR_BYTES / sizeof(T);
    }

    /* A spot's strand, counted from the first column. */
    DEVICE Piece piece_of(const Patch &patch, Spot spot) const {
        return {spot.column, uint32_t(patch.width), spot.exists ? uint32_t(columns) : 0};
    }

    template <int COUNT>
    DEVICE void set(Spot spot, Piece piece, const Held<T, 1, COUNT> &strand) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (piece.has(i))
                elements[spot.row * columns + uint32_t(piece[i])] = strand.vectors[i].element;
    }

    /* For the whole block. Rows that follow each other go in vectors, but for the two ends. */
    DEVICE void write() const {
        constexpr int N = VECTOR_LENGTH<T>;
        __syncthreads();
        if (rows > 1 && out.stride != columns) {
            const PatchRows<T> to = {out.data, uint32_t(out.stride)};
            Patch::of(rows, columns).for_each_batch<4>([&](const auto &spots) {
#pragma unroll
                for (const Spot &spot : spots)
                    if (const T element = elements[spot.index]; spot.exists)
                        *to.at(spot.row, spot.column) = element;
            });
            return;
        }
        const int count = rows * columns, own = int(threadIdx.x);
        const int head =
            least(int(-reinterpret_cast<uintptr_t>(out.data) % VECTOR_BYTES / sizeof(T)), count);
        const int middle = (count - head) / N * N;
#pragma unroll 2
        for (int at = head + own * N; at < head + middle; at += int(blockDim.x) * N)
            Vector<T, N>::load(elements + at).store(out.data + at);
        if (const int at = own < head ? own : own + middle; at < count)
            out.data[at] = elements[at];
    }
};

#endif

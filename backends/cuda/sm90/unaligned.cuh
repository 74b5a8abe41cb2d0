/* The epilogue for rounded sums whose rows the copy engine cannot address.
 *
 * A sector that is written in two halves costs L2 as much as 200 bytes written whole, so a line of
 * the tile goes out in one piece: from a warp, or if C is transposed, from eight threads. They
 * store the aligned chunks within it, and then one each of the elements that are left at its ends.
 */
#ifndef MOE_SM90_UNALIGNED_CUH
#define MOE_SM90_UNALIGNED_CUH

#include "portable/products/shift.cuh"
#include "product.cuh"

/* One team's part of a tile, to where product.wide says. */
DEVICE void store_unaligned(const Product &product, const Box *boxes, const Tile &tile, Part part) {
    /* Lines that are a multiple of eight apart lie alike among the chunks, and in the boxes. */
    constexpr int AT_ONCE = 4, STEP = BOX / AT_ONCE, ROW_CHUNKS = BOX / CHUNK;
    const bool transpose = product.transpose;
    const int lanes = transpose ? ROW_CHUNKS : WARP, lane = epilogue_thread() & (lanes - 1);
    const int column = product.column(tile, 0);
    const int columns = least(product.n_width - column, tile.boxes * BOX);
    const int lines = transpose ? columns : part.count, length = transpose ? part.count : columns;
    const int64_t stride = product.wide.stride;
    uint16_t *const corner =
        static_cast<uint16_t *>(product.wide.data) +
        (product.weight_gradient ? tile.expert * product.wide_stride : 0) +
        (transpose ? column * stride + part.first : part.first * stride + column);

    const int end = transpose ? lines : least(lines, STEP);
#pragma unroll 1
    for (int top = transpose ? epilogue_thread() / ROW_CHUNKS : epilogue_thread() / WARP; top < end;
         top += transpose ? BOX : EPILOGUE_WARPS) {
        uint16_t *const to = corner + top * stride;
        const int head = least(-shift_of(to) & (CHUNK - 1), length), first = head + lane * CHUNK;
        const int tail = head + ((length - head) & -CHUNK) + lane;
        const auto staged = [&](int at) {
            const int chunk = uint32_t(at) / CHUNK & (lanes - 1);
            return reinterpret_cast<const char *>(boxes + chunk / ROW_CHUNKS) +
                   box_offset(top, chunk % ROW_CHUNKS) + at % CHUNK * sizeof(uint16_t);
        };
        uint4 chunks[AT_ONCE];
        uint16_t heads[AT_ONCE], tails[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int down = i * STEP * BOX_ROW_BYTES;
            chunks[i] = shifted<uint16_t>(
                *reinterpret_cast<const uint4 *>(staged(lane * CHUNK) + down),
                *reinterpret_cast<const uint4 *>(staged((lane + 1) * CHUNK) + down), head);
            heads[i] = *reinterpret_cast<const uint16_t *>(staged(lane % CHUNK) + down);
            tails[i] = *reinterpret_cast<const uint16_t *>(staged(tail) + down);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            uint16_t *const line = to + i * STEP * stride;
            const bool exists = top + i * STEP < lines;
            store_if(exists && first + CHUNK <= length, line + first, chunks[i]);
            if (exists && lane < head)
                line[lane] = heads[i];
            if (exists && tail < length)
                line[tail] = tails[i];
        }
    }
}

#endif

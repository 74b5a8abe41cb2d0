/* The epilogue for rounded sums whose rows the copy engine cannot address.
 *
 * Eight threads take each line of a box. They store the aligned chunks within it, and then one each
 * of the elements that are left at its ends. A thread's lines are a multiple of eight apart, so
 * they all lie alike among the chunks, and only the boxes at C's edge need anything worked out
 * again. */
#ifndef MOE_SM90_UNALIGNED_CUH
#define MOE_SM90_UNALIGNED_CUH

#include "portable/products/shift.cuh"
#include "product.cuh"

/* One team's part of a tile, to where product.wide says. */
DEVICE void store_unaligned(const Product &product, const Box *boxes, const Tile &tile, Part part) {
    constexpr int LANES = BOX / CHUNK, STEP = EPILOGUE_THREADS / LANES, LINES = BOX / STEP;
    const int top = epilogue_thread() / LANES, lane = epilogue_thread() % LANES;
    const bool transpose = product.transpose;
    const int64_t stride = product.wide.stride;
    const int column = product.column(tile, 0);
    uint16_t *to =
        static_cast<uint16_t *>(product.wide.data) +
        (product.weight_gradient ? tile.expert * product.wide_stride : 0) +
        (transpose ? (column + top) * stride + part.first : (part.first + top) * stride + column);
    const int head = -shift_of(to) & (CHUNK - 1), first = head + lane * CHUNK;
    const uint32_t low = box_offset(top, lane), high = box_offset(top, (lane + 1) % LANES);

    int columns = least(product.n_width - column, tile.boxes * BOX);
#pragma unroll 1
    for (; columns > 0; columns -= BOX, boxes++, to += transpose ? BOX * stride : BOX) {
        const int lines = (transpose ? least(columns, BOX) : part.count) - top;
        const int length = transpose ? part.count : least(columns, BOX);
        const int tail = head + (most(length - head, 0) & -CHUNK) + lane;
        uint4 chunks[LINES];
        uint16_t heads[LINES], tails[LINES];
#pragma unroll
        for (int i = 0; i < LINES; i++) {
            const char *const from = boxes->bytes + i * STEP * BOX_ROW_BYTES;
            chunks[i] = shifted<uint16_t>(*reinterpret_cast<const uint4 *>(from + low),
                                          *reinterpret_cast<const uint4 *>(from + high), head);
            heads[i] = reinterpret_cast<const uint16_t *>(from + box_offset(top, 0))[lane];
            tails[i] = reinterpret_cast<const uint16_t *>(
                from + box_offset(top, tail / CHUNK % LANES))[tail % CHUNK];
        }
#pragma unroll
        for (int i = 0; i < LINES; i++) {
            uint16_t *const line = to + i * STEP * stride;
            const int end = i * STEP < lines ? length : 0;
            store_if(first + CHUNK <= end, line + first, chunks[i]);
            if (lane < least(head, end))
                line[lane] = heads[i];
            if (tail < end)
                line[tail] = tails[i];
        }
    }
}

#endif

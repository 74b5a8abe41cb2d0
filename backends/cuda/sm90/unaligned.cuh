/* The epilogue's stores of rounded sums to rows that the copy engine cannot address.
 *
 * A sector that is written in two parts costs L2 about three times as much, so a line of the tile
 * goes out in one piece. Its threads store the aligned chunks within it, and then one each of the
 * elements that are left at its ends. */
#ifndef MOE_SM90_UNALIGNED_CUH
#define MOE_SM90_UNALIGNED_CUH

#include "portable/products/shift.cuh"
#include "product.cuh"

/* Where the chunks of a line lie in a team's boxes: in order, or in every other box or chunk. */
struct ChunkOrder {
    int first_box;
    bool skips_boxes, skips_chunks;

    DEVICE uint32_t offset(uint32_t line, uint32_t number) const {
        const uint32_t chunk = number << skips_chunks;
        return ((chunk / BOX_CHUNKS << skips_boxes) + first_box) * BOX_BYTES +
               box_offset(line, chunk % BOX_CHUNKS);
    }
};

/* A line takes 2 to the power of this many threads, with a chunk each. */
DEVICE int line_shift(int length) { return length > 2 * BOX ? 5 : length > BOX ? 4 : 3; }

struct StagedLines {
    Rows<uint16_t> to;
    int count, length;
    ChunkOrder order;
};

DEVICE void store_lines(const Box *boxes, const StagedLines &lines) {
    /* Lines that are a multiple of eight apart lie alike among the chunks, and in the boxes. */
    constexpr int AT_ONCE = 4, STEP = BOX / AT_ONCE;
    const int shift = line_shift(lines.length), last_lane = (1 << shift) - 1;
    const int lane = epilogue_thread() & last_lane, length = lines.length;
#pragma unroll 1
    for (uint32_t job = epilogue_thread() >> shift;; job += EPILOGUE_THREADS >> shift) {
        const int top = int(job % STEP + job / STEP * BOX);
        if (top >= lines.count)
            return;
        uint16_t *const to = lines.to[top];
        const int head = least(-shift_of(to) & (CHUNK - 1), length), first = head + lane * CHUNK;
        const int tail = head + ((length - head) & -CHUNK) + lane;
        const auto staged = [&](uint32_t at) {
            return boxes->bytes + lines.order.offset(top, at / CHUNK & last_lane) +
                   at % CHUNK * sizeof(uint16_t);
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
            uint16_t *const line = to + i * STEP * lines.to.stride;
            const bool exists = top + i * STEP < lines.count;
            store_if(exists && first + CHUNK <= length, line + first, chunks[i]);
            if (exists && lane < head)
                line[lane] = heads[i];
            if (exists && tail < length)
                line[tail] = tails[i];
        }
    }
}

/* One team's part of a tile, for this matrix of the target. */
DEVICE StagedLines lines_of_c(const Product &product, const Target &c, int number, const Tile &tile,
                              Part part) {
    const int column = product.column(tile, 0);
    const int columns = least(product.n_width - column, tile.boxes * BOX);
    const int64_t stride = c.rows.stride;
    uint16_t *const matrix = static_cast<uint16_t *>(c.rows.data) + number * c.stride;
    if (product.transpose)
        return {{matrix + column * stride + part.first, stride}, columns, part.count, {}};
    return {{matrix + part.first * stride + column, stride}, part.count, columns, {}};
}

#endif

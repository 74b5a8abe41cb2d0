/* The epilogue for rounded sums whose rows the copy engine cannot address. */
#ifndef MOE_SM90_UNALIGNED_CUH
#define MOE_SM90_UNALIGNED_CUH

#include "product.cuh"

/* Stores the first `lines` by `length` elements of a box. A warp takes eight lines at a time, with
 * its lanes on consecutive elements. */
DEVICE void store_elements(const Box &box, int lines, int length, Rows<uint16_t> to) {
    constexpr int AT_ONCE = 8, HALVES = BOX / WARP;
    const int lane = lane_id();
#pragma unroll 1
    for (int top = epilogue_thread() / WARP * AT_ONCE; top < lines;
         top += EPILOGUE_WARPS * AT_ONCE) {
        const char *const from = box.bytes + top * BOX_ROW_BYTES + lane % CHUNK * sizeof(uint16_t);
        uint16_t values[AT_ONCE][HALVES];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
#pragma unroll
            for (int half = 0; half < HALVES; half++)
                values[i][half] = *reinterpret_cast<const uint16_t *>(
                    from + box_offset(i, (half * WARP + lane) / CHUNK));
        uint16_t *line = to[top] + lane;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, line += to.stride)
#pragma unroll
            for (int half = 0; half < HALVES; half++)
                if (top + i < lines && half * WARP + lane < length)
                    line[half * WARP] = values[i][half];
    }
}

/* One team's part of a tile, to where product.wide says. */
DEVICE void store_unaligned(const Product &product, const Box *boxes, const Tile &tile, Part part) {
    const Rows<uint16_t> c = {static_cast<uint16_t *>(product.wide.data) +
                                  (product.weight_gradient ? tile.expert * product.wide_stride : 0),
                              product.wide.stride};
    const bool transpose = product.transpose;
#pragma unroll 1
    for (int box = 0; box < tile.boxes; box++) {
        const int column = product.column(tile, box),
                  columns = least(product.n_width - column, BOX);
        store_elements(boxes[box], transpose ? columns : part.count,
                       transpose ? part.count : columns,
                       {transpose ? c[column] + part.first : c[part.first] + column, c.stride});
    }
}

#endif

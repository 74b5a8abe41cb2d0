/* The epilogue for sums that must not be rounded first: results in f32, and those that accumulate.
 */
#ifndef MOE_SM90_WIDE_CUH
#define MOE_SM90_WIDE_CUH

#include "portable/products/tile.cuh"
#include "product.cuh"

/* Unrounded sums fill the staging boxes twice as fast, so they go in two rounds. */
constexpr int WIDE_BOXES = TILE_BOXES / 2;

/* A box holds 64 lines of this many sums, along C's contiguous axis. */
constexpr int BOX_FLOATS = BOX_ROW_BYTES / sizeof(float);

/* Where a sum lies in a round, which is 64 lines of 128 or, transposed, 128 lines of 64. */
DEVICE uint32_t wide_offset(uint32_t line, uint32_t at) {
    return (at / BOX_FLOATS + line / BOX * WIDE_BOXES) * BOX_BYTES +
           box_offset(line % BOX, at % BOX_FLOATS / QUAD) + at % QUAD * sizeof(float);
}

/* One team's sums in the boxes from `box` on, seen as lines along C's contiguous axis. */
struct WideRound {
    const Product &product;
    const Box *boxes;
    bool is_whole;
    const Target &c;
    int matrix;    /* the expert, or the run */
    int top, left; /* within it: the first line, and the first element of each */
    int lines, length;
    bool adds_nothing;

    DEVICE WideRound(const Chain &chain, const Box *boxes, const Tile &tile, Part part, int box)
        : product(chain.links[0]), boxes(boxes),
          is_whole(product.runs > 1 && tile.expert >= product.runs),
          c(is_whole ? chain.whole : product.c),
          matrix(product.weight_gradient ? tile.expert - is_whole * product.runs : tile.m),
          adds_nothing(c.accumulate && tile.begin == tile.end) {
        const int column = product.column(tile, box);
        const int columns =
            least(product.n_width - column, least(tile.boxes - box, WIDE_BOXES) * BOX);
        top = product.transpose ? column : part.first;
        left = product.transpose ? part.first : column;
        lines = product.transpose ? columns : part.count;
        length = product.transpose ? part.count : columns;
    }

    /* One thread hands f32 to the copy engine, which can also add to what is there. Each element
     * gets one addition, so the result repeats. */
    DEVICE void store_boxes() const {
        const Box *box = boxes;
        fence_async_proxy();
        for (int number = 0; number < lines; number += BOX, box += WIDE_BOXES) {
            for (int at = 0; at < length; at += BOX_FLOATS) {
                const int4 place = product.stacked() ? stack_box(left + at, top + number, matrix)
                                                     : ragged_box(left + at, top, lines);
                const uint32_t from = shared_address(box + at / BOX_FLOATS);
                c.accumulate ? add_box(product.c_maps[0], place, from)
                             : store_box(product.c_maps[0], place, from);
            }
        }
        await_box_reads();
    }

    template <class Sums>
    DEVICE Sums staged(int line, int at) const {
        return *reinterpret_cast<const Sums *>(boxes->bytes + wide_offset(line, at));
    }

    template <class Element>
    DEVICE Element *line(int number) const {
        return static_cast<Element *>(c.rows.data) + matrix * c.stride +
               (top + number) * c.rows.stride + left;
    }

    /* Adds to 16-bit elements, four at a time. */
    template <class T>
    DEVICE void add_quads() const {
        constexpr int AT_ONCE = 16; /* loads in flight */
        const int line_quads = (product.transpose ? BOX : WIDE_BOXES * BOX) / QUAD;
        const int step = product.transpose ? 2 * EPILOGUE_WARPS : EPILOGUE_WARPS;
        const int at = (epilogue_thread() & (line_quads - 1)) * QUAD;
        const int first = epilogue_thread() * step / EPILOGUE_THREADS;
        if (at >= length)
            return;
        const Rows<uint2> to = {reinterpret_cast<uint2 *>(line<T>(first) + at),
                                c.rows.stride / QUAD * step};
        uint2 old[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * step < lines)
                old[i] = *to[i];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float4 four = staged<float4>(first + i * step, at);
            const float2 low = unpack_pair<T>(old[i].x), high = unpack_pair<T>(old[i].y);
            if (first + i * step < lines)
                *to[i] = {pack_pair<T>(low.x + four.x, low.y + four.y),
                          pack_pair<T>(high.x + four.z, high.y + four.w)};
        }
    }

    /* For any alignment: a thread takes one element of each line, or of every other short one. */
    template <class Element>
    DEVICE void store_elements() const {
        constexpr int AT_ONCE = 32; /* loads in flight */
        const int step = product.transpose ? EPILOGUE_THREADS / BOX : 1;
        const int at = epilogue_thread() & (EPILOGUE_THREADS / step - 1);
#pragma unroll 1
        for (int first = epilogue_thread() * step / EPILOGUE_THREADS; at < length && first < lines;
             first += AT_ONCE * step) {
            const Rows<Element> to = {line<Element>(first) + at, step * c.rows.stride};
            Element values[AT_ONCE] = {};
            if (c.accumulate) {
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++)
                    if (first + i * step < lines)
                        values[i] = *to[i];
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                values[i] =
                    from_float<Element>(to_float(values[i]) + staged<float>(first + i * step, at));
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * step < lines)
                    *to[i] = values[i];
        }
    }

    template <class T>
    DEVICE void store() const {
        if (adds_nothing)
            return;
        if (product.stores && !is_whole) {
            if (epilogue_thread() == 0)
                store_boxes();
        } else if (c.rows.dtype == MOE_F32) {
            store_elements<float>();
        } else {
            c.quads ? add_quads<T>() : store_elements<T>();
        }
    }
};

#endif

/* The epilogue for sums that must not be rounded first: results in f32, and those that accumulate.
 */
#ifndef MOE_SM90_WIDE_CUH
#define MOE_SM90_WIDE_CUH

#include "product.cuh"

/* Unrounded sums fill the staging boxes twice as fast, so they go in two rounds. */
constexpr int WIDE_BOXES = TILE_BOXES / 2;
constexpr int QUAD = 4;

/* Swizzled to spread rows and columns alike over the banks. Pairs along n stay together. */
DEVICE int wide_place(int m, int n) {
    return m * WIDE_BOXES * BOX + (n ^ (m & 3) << 3 ^ m >> 2 << 1);
}

/* One team's sums in the boxes from `box` on, seen as lines along C's contiguous axis. */
struct WideRound {
    const Product &product;
    const float *sums;
    int64_t first; /* element */
    int lines, length;
    bool adds_nothing;

    DEVICE WideRound(const Product &product, const Shared &shared, const Tile &tile, int team,
                     int box)
        : product(product), sums(reinterpret_cast<const float *>(&shared.c[team])),
          adds_nothing(product.accumulate && tile.begin == tile.end) {
        const Part part = tile.part(team);
        const int column = product.column(tile, box);
        const int columns =
            least(product.n_width - column, least(tile.boxes - box, WIDE_BOXES) * BOX);
        lines = product.transpose ? columns : part.count;
        length = product.transpose ? part.count : columns;
        first = (product.weight_gradient ? tile.expert : tile.m) * product.wide_stride +
                (product.transpose ? column * product.wide.stride + part.first
                                   : part.first * product.wide.stride + column);
    }

    template <class Element>
    DEVICE Element *line(int number) const {
        return static_cast<Element *>(product.wide.data) + first + number * product.wide.stride;
    }

    DEVICE float4 quad(int line, int at) const {
        if (product.transpose)
            return {sums[wide_place(at, line)], sums[wide_place(at + 1, line)],
                    sums[wide_place(at + 2, line)], sums[wide_place(at + 3, line)]};
        const float2 low = *reinterpret_cast<const float2 *>(sums + wide_place(line, at));
        const float2 high = *reinterpret_cast<const float2 *>(sums + wide_place(line, at + 2));
        return {low.x, low.y, high.x, high.y};
    }

    /* Stores each of this thread's quads, as update(what was there, the sums). */
    template <class Element, class Words, class Update>
    DEVICE void store_quads(Update update) const {
        constexpr int AT_ONCE = 16; /* loads in flight */
        const int line_quads = (product.transpose ? BOX : WIDE_BOXES * BOX) / QUAD;
        const int step = product.transpose ? 2 * EPILOGUE_WARPS : EPILOGUE_WARPS;
        const int at = (epilogue_thread() & (line_quads - 1)) * QUAD;
        const auto words = [&](int number) {
            return reinterpret_cast<Words *>(line<Element>(number) + at);
        };
#pragma unroll 1
        for (int top = epilogue_thread() * step / EPILOGUE_THREADS; at < length && top < lines;
             top += AT_ONCE * step) {
            Words old[AT_ONCE] = {};
            if (product.accumulate) {
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++)
                    old[i] = *words(least(top + i * step, lines - 1));
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const Words updated = update(old[i], quad(top + i * step, at));
                if (top + i * step < lines)
                    *words(top + i * step) = updated;
            }
        }
    }

    /* For any alignment: a thread takes one element of each line. */
    template <class Element>
    DEVICE void store_elements() const {
        constexpr int AT_ONCE = 16; /* loads in flight */
        const int at = epilogue_thread();
#pragma unroll 1
        for (int top = 0; at < length && top < lines; top += AT_ONCE) {
            const Rows<Element> to = {line<Element>(top) + at, product.wide.stride};
            Element old[AT_ONCE] = {};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (product.accumulate && top + i < lines)
                    old[i] = *to[i];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const float sum =
                    sums[product.transpose ? wide_place(at, top + i) : wide_place(top + i, at)];
                if (top + i < lines)
                    *to[i] = from_float<Element>(to_float(old[i]) + sum);
            }
        }
    }

    template <class T>
    DEVICE void store() const {
        if (adds_nothing)
            return;
        if (!product.wide_quads) {
            product.wide.dtype == MOE_F32 ? store_elements<float>() : store_elements<T>();
        } else if (product.wide.dtype != MOE_F32) {
            store_quads<T, uint2>([](uint2 old, float4 four) {
                const float2 low = unpack_pair<T>(old.x), high = unpack_pair<T>(old.y);
                return uint2{pack_pair<T>(low.x + four.x, low.y + four.y),
                             pack_pair<T>(high.x + four.z, high.y + four.w)};
            });
        } else {
            store_quads<float, float4>([](float4 old, float4 four) {
                return float4{old.x + four.x, old.y + four.y, old.z + four.z, old.w + four.w};
            });
        }
    }
};

#endif

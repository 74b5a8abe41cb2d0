/* How f32 operands of any alignment reach their main loop.
 *
 * As in feed.cuh, a slice of an operand is lines of 128 bytes, with zeros past the depth's end. A
 * warp copies every WARPSth group of four stored rows: in vectors where those are aligned, and else
 * word by word, a line at a time. Each lane knows one of those rows, and tells the others. */
#ifndef MOE_PORTABLE_PRODUCTS_FMA_FEED_CUH
#define MOE_PORTABLE_PRODUCTS_FMA_FEED_CUH

#include "feed.cuh"

namespace fused {

constexpr int FOUR = VECTOR_LENGTH<float>, DEEP = SLICE<float>;
constexpr int WARPS = MATRIX_THREADS / WARP;
constexpr int ROUND = WARPS * FOUR; /* the stored rows in one group of each warp */

/* An edge without the gap between its halves, so that a narrow gate and up make a narrow tile. */
struct ClosedEdge {
    Edge edge;
    int low = edge.high.count > 0 ? (edge.low.count + FOUR - 1) & -FOUR : HALF_TILE;

    DEVICE int count() const {
        return edge.high.count > 0 ? low + edge.high.count : edge.low.count;
    }

    /* The position in the tile, which may be past its end. */
    DEVICE int opened(int position) const {
        return position < low ? position : position - low + HALF_TILE;
    }

    DEVICE int operator[](int position) const {
        return opened(position) < TILE ? edge[opened(position)] : -1;
    }
};

/* Loads up to LONGEST positions. ACROSS the depth, each part of them has DEEP lines of a slice. */
template <bool ACROSS, int LONGEST>
class Loader {
    static constexpr int GROUPS = ceil_div(ACROSS ? DEEP : LONGEST, ROUND);
    static constexpr int PARTS = ACROSS ? LONGEST / DEEP : 1;
    static constexpr int UNIT = ACROSS ? DEEP : ROUND; /* of the positions */
    static constexpr int KNOWN = WARPS * WARP; /* the rows that the lanes know between them */

    const Operand &operand;
    const Range depth;
    const bool vectors = is_aligned();
    const int column = vectors ? lane_id() % LINE_VECTORS * FOUR : lane_id(); /* of a part */
    const uint32_t offset = settled(first_offset());
    const uint32_t row_bytes = settled(uint32_t(sizeof(float) * operand.matrix.stride));
    const char *const first =
        settled(static_cast<const char *>(operand.matrix.data) +
                (ACROSS ? 0 : (depth.begin + int64_t(column)) * int64_t(sizeof(float))));
    int columns[PARTS]; /* if ACROSS: the stored one in each part, or -1. Else how many follow. */
    uint32_t rows[GROUPS]; /* of this lane's vectors */
    int known, later;      /* this lane's stored row or -1, and its next, unchecked */
    Copy copies[GROUPS][PARTS];

    DEVICE bool is_aligned() const {
        const int64_t stride = operand.matrix.stride;
        const int starts = ACROSS ? operand.edge.low.begin |
                                        (operand.edge.high.count > 0 ? operand.edge.high.begin : 0)
                                  : depth.begin;
        return reinterpret_cast<uintptr_t>(operand.matrix.data) % VECTOR_BYTES == 0 &&
               (int(stride) | operand.stored_columns | starts) % FOUR == 0;
    }

    DEVICE static int own_line() {
        return lane_id() / FOUR * ROUND + warp_id() * FOUR + lane_id() % FOUR;
    }

    DEVICE int look_up_from(Range rest) const {
        return operand.look_up(own_line() < rest.count ? rest.begin + own_line() : -1);
    }

    /* Calls body(group, part) on those that hold any of the positions. */
    template <class Body>
    DEVICE void for_each_unit(Body body) const {
#pragma unroll
        for (int unit = 0; unit < (ACROSS ? PARTS : GROUPS); unit++) {
            if ((unit * UNIT == DEEP || unit * UNIT == 2 * DEEP) &&
                bytes == unit * UNIT * LINE_BYTES)
                break;
#pragma unroll
            for (int group = 0; group < (ACROSS ? GROUPS : 1); group++)
                body(ACROSS ? group : unit, ACROSS ? unit : 0);
        }
    }

    /* Where this lane's column lies in the first of its lines. */
    DEVICE uint32_t first_offset() const {
        const int line = warp_id() * FOUR + (vectors ? lane_id() / LINE_VECTORS : 0);
        return line * LINE_BYTES +
               (column * int(sizeof(float)) ^ (ACROSS ? 0 : line % LINE_VECTORS * VECTOR_BYTES));
    }

    /* Likewise in any. Words go to each line `within` a group. */
    DEVICE unsigned char *target(unsigned char *slice, int group, int part, int within = 0) const {
        return slice + (offset ^ (ACROSS ? 0 : within * VECTOR_BYTES)) +
               (group * ROUND + part * DEEP + within) * LINE_BYTES;
    }

  public:
    const int bytes; /* of a slice: a quarter, a half or all of a tile's edge */

    DEVICE Loader(const Operand &operand, const ClosedEdge &edge, Range depth)
        : operand(operand), depth(depth),
          bytes(LINE_BYTES * (edge.count() <= DEEP       ? DEEP
                              : edge.count() <= 2 * DEEP ? 2 * DEEP
                                                         : LONGEST)) {
        if constexpr (ACROSS) {
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                columns[part] = edge[part * DEEP + column];
        } else {
            columns[0] = depth.count - column;
        }
        later = ACROSS ? look_up_from(depth) : operand.look_up(edge[own_line()]);
    }

    /* Slices start in the order of their numbers. */
    DEVICE void start(unsigned char *slice, unsigned number) {
        const int done = int(number * DEEP);
        const int first_lane = ACROSS ? number % WARPS * (WARP / WARPS) : 0;
        const auto row_of = [&](int group, int within) {
            return shuffle(known, first_lane + group * FOUR + within);
        };
        if (ACROSS || number == 0) {
            if (number % WARPS == 0) {
                known = operand.index ? checked_index(later, operand.stored_rows, operand.fault)
                                      : later;
                if (ACROSS)
                    later = look_up_from(after(after(depth, done), KNOWN));
            }
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                rows[group] = row_of(group, lane_id() / LINE_VECTORS);
        }
        const auto readable = [&](int part) {
            return settled((ACROSS ? columns[part] >= 0 : done < columns[0]) ? uint32_t(INT32_MAX)
                                                                             : 0u);
        };
        const auto top = [&](int part) {
            return settled(first + uint32_t(ACROSS ? columns[part] : done) * sizeof(float));
        };
        if (vectors) {
            for_each_unit([&](int group, int part) {
                copies[group][part].start(target(slice, group, part),
                                          top(part) + uint64_t(rows[group]) * row_bytes,
                                          rows[group] < readable(part));
            });
            return;
        }
        uint32_t each[GROUPS][FOUR];
        for_each_unit([&](int group, int part) {
#pragma unroll
            for (int within = 0; within < FOUR && part == 0; within++)
                each[group][within] = row_of(group, within);
#pragma unroll
            for (int within = 0; within < FOUR; within++)
                copy_word(target(slice, group, part, within),
                          top(part) + uint64_t(each[group][within]) * row_bytes,
                          each[group][within] < readable(part));
        });
    }

    DEVICE void finish(unsigned char *slice) const {
        if (vectors)
            for_each_unit([&](int group, int part) {
                copies[group][part].finish(target(slice, group, part));
            });
    }
};

} // namespace fused

#endif

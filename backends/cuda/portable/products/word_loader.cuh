/* Reads a weight of any width and alignment, where it is used too briefly to be worth a padded
 * copy.
 *
 * A warp takes every WARPSth line, and each lane a word of it, through registers. WARPS is even, so
 * either all of a warp's lines start on a word or all start in the middle of one. The halves of
 * words that this leaves at the ends of a line are read alone, by one lane for each line, so no
 * access leaves the row. The operand has no index, and its edge is one span. */
#ifndef MOE_PORTABLE_PRODUCTS_WORD_LOADER_CUH
#define MOE_PORTABLE_PRODUCTS_WORD_LOADER_CUH

#include "feed.cuh"

template <class T, int THREADS, bool ACROSS>
class WordLoader {
    static constexpr int WARPS = THREADS / WARP, LINES = TILE / WARPS;
    static constexpr int PARTS = ACROSS ? TILE / SLICE<T> : 1, ROWS = LINES / PARTS;
    static constexpr int PER_WORD = sizeof(uint32_t) / sizeof(T);
    static constexpr int AHEAD = 2; /* slices on their way to the cache, beyond the registers */
    static_assert(WARPS % 2 == 0 && LINES <= WARP);

    const int64_t stride;
    const T *from;     /* the warp's first line of the slice in the registers */
    int rows, columns; /* that the operand has from there on */
    int skipped;       /* elements before a line's first whole word */
    uint32_t words[LINES];
    T head, tail;

    DEVICE const T *start_of(int line) const {
        return from + line % ROWS * WARPS * stride + line / ROWS * SLICE<T>;
    }

    DEVICE int length_of(int line, int slices_on = 0) const {
        const int further = slices_on * SLICE<T>;
        const bool exists = line < LINES && line % ROWS * WARPS + (ACROSS ? further : 0) < rows;
        return exists ? least(columns - line / ROWS * SLICE<T> - (ACROSS ? 0 : further), SLICE<T>)
                      : 0;
    }

    DEVICE bool has_head(int length) const { return length > 0 && skipped; }
    DEVICE bool has_tail(int length) const { return length > 0 && (length - skipped) % PER_WORD; }

    DEVICE int64_t slice_step() const { return ACROSS ? SLICE<T> * stride : SLICE<T>; }

    DEVICE static T *place(unsigned char *stage, int line, int element) {
        constexpr int N = VECTOR_LENGTH<T>;
        const int own = vector_offset(warp_id(), element / N) + element % N * sizeof(T);
        const int down = line * WARPS; /* apart, so that it is a constant of the instruction */
        return reinterpret_cast<T *>(stage + (own ^ down % LINE_VECTORS * VECTOR_BYTES) +
                                     down * LINE_BYTES);
    }

    DEVICE void fetch() {
        const int element = skipped + lane_id() * PER_WORD;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const T *at = start_of(part * ROWS) + element;
            const int readable = element + PER_WORD <= length_of(part * ROWS) ? rows : 0;
#pragma unroll
            for (int row = 0; row < ROWS; row++, at += WARPS * stride)
                words[part * ROWS + row] =
                    row * WARPS < readable ? *reinterpret_cast<const uint32_t *>(at) : 0;
        }
        const T *const own = start_of(lane_id());
        const int length = length_of(lane_id());
        if (has_head(length))
            head = own[0];
        if (has_tail(length))
            tail = own[length - 1];
        if (const int later = length_of(lane_id(), AHEAD); later > 0)
            prefetch(own + AHEAD * slice_step() + later - 1);
    }

    DEVICE void land(unsigned char *stage) const {
        if (!skipped) {
#pragma unroll
            for (int line = 0; line < LINES; line++)
                *reinterpret_cast<uint32_t *>(place(stage, line, lane_id() * PER_WORD)) =
                    words[line];
        }
        if constexpr (PER_WORD == 2) {
            if (skipped) {
                /* The last lane holds zeros, which clear both ends of the line. */
#pragma unroll
                for (int line = 0; line < LINES; line++) {
                    *place(stage, line, 2 * lane_id() + 1) = {uint16_t(words[line])};
                    *place(stage, line,
                           (2 * lane_id() + 2) % SLICE<T>) = {uint16_t(words[line] >> 16)};
                }
            }
            sync_warp();
            const int length = length_of(lane_id());
            if (has_head(length))
                *place(stage, lane_id(), 0) = head;
            if (has_tail(length))
                *place(stage, lane_id(), length - 1) = tail;
        }
    }

  public:
    static constexpr bool NEEDS_REGISTERS = true;

    DEVICE WordLoader(const Operand &operand, Span depth)
        : stride(operand.matrix.stride), head(), tail() {
        const Span edge = {operand.edge.low.begin, operand.edge.count()};
        const Span down = after(ACROSS ? depth : edge, warp_id()), along = ACROSS ? edge : depth;
        from = static_cast<const T *>(operand.matrix.data) + down.begin * stride + along.begin;
        rows = down.count;
        columns = along.count;
        skipped = int(reinterpret_cast<uintptr_t>(from) / sizeof(T) % PER_WORD);
        fetch();
    }

    /* The registers hold one slice, so the next starts only when that has finished. */
    DEVICE void start(unsigned char *, int) const {}
    DEVICE void advance() const {}
    DEVICE void report_fault() const {}

    DEVICE void finish(unsigned char *stage) {
        land(stage);
        from += slice_step();
        (ACROSS ? rows : columns) -= SLICE<T>;
        fetch();
    }
};

#endif

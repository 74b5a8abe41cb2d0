/* How an operand of any alignment reaches wgmma_loop.cuh, a round of a few boxes at a time.
 *
 * A box has a line of 64 elements for each of 64 positions of the tile's edge, or for an operand
 * stored across the depth, for each of 64 steps of that. A warp copies the aligned chunks that
 * cover its lines, which may reach outside their rows, and then shifts them into place. */
#ifndef MOE_SM90_LOOPS_LINES_CUH
#define MOE_SM90_LOOPS_LINES_CUH

#include "../boxes.cuh"
#include "../hopper.cuh"
#include "portable/products/tile.cuh"
#include "ptx/access.cuh"

/* An operand's shared memory: the boxes for each of STEPS steps, then a ninth chunk for each line.
 */
template <int EDGE, int STEPS>
struct LineBoxes {
    static constexpr int STEP_BYTES = EDGE * BOX_ROW_BYTES, NINTHS = STEPS * STEP_BYTES;
    static constexpr int STEP_NINTHS = EDGE * VECTOR_BYTES;
    static constexpr int BYTES = NINTHS + STEPS * STEP_NINTHS;
};

/* A warp's COUNT lines of each step. A lane owns one of them, with another lane if there are 16.
 * The instructions here are most of a round's time, so what can be is worked out once. */
template <int EDGE, int STEPS, int COUNT>
class Lines {
    using Boxes = LineBoxes<EDGE, STEPS>;
    static constexpr int AT_ONCE = WARP / BOX_CHUNKS, COPIES = COUNT / AT_ONCE;
    static constexpr int PART = BOX / 2, SHIFT_BITS = 4;

    const Operand &operand;
    const bool across;
    const uint32_t boxes;
    const int top; /* the warp's first line */

    uint64_t origin;         /* the lines' start in stored row 0 */
    Range rows;              /* from the warp's first on */
    int columns;             /* from the lines' start on */
    int slack;               /* the most that a line is shifted by */
    uint32_t safe_rows;      /* those whose chunks of this round end within the tensor */
    int entries[STEPS] = {}; /* of the index, for this lane's rows */
    uint32_t furthest = 0;   /* of those plus one, to check them all at once */
    uint32_t shifts;         /* in bytes, of this lane's line in each step */

    DEVICE static uint32_t own() { return threadIdx.x % COUNT; }
    DEVICE uint32_t stride() const { return uint32_t(operand.matrix.stride) * ELEMENT_BYTES; }

    DEVICE uint32_t place_of(uint32_t line, uint32_t chunk) const {
        return boxes + top * BOX_ROW_BYTES + box_offset(line, chunk);
    }

    DEVICE uint32_t ninth(int step) const {
        return boxes + Boxes::NINTHS + step * Boxes::STEP_NINTHS + (top + own()) * VECTOR_BYTES;
    }

    DEVICE uint64_t address(uint64_t in_first_row, uint32_t row) const {
        return in_first_row + uint64_t(row) * stride();
    }

    DEVICE static const char *chunk_at(uint64_t address) {
        return reinterpret_cast<const char *>(address & -uint64_t(VECTOR_BYTES));
    }

    /* How many elements a line's chunks may span in this round. */
    DEVICE int reach() const { return least(columns, across ? BOX : STEPS * BOX) + slack; }

    /* A line's chunks pass its end by less than two. */
    DEVICE uint32_t count_safe_rows() const {
        const uint32_t all = operand.stored_rows;
        if (chunk_at(address(origin, all - 1)) +
                ceil_div(uint32_t(reach()), CHUNK) * VECTOR_BYTES <=
            operand.end)
            return all;
        return stride() == 0 ? 0 : all - least(all, stride() >= 2 * VECTOR_BYTES ? 1 : 2 * CHUNK);
    }

    DEVICE int entry(int skipped) const {
        return operand.index[rows.begin + least(skipped + int(own()), rows.count - 1)];
    }

    /* These loads have no condition of a lane's, or the compiler would wait for them at once. */
    DEVICE void look_ahead(int skipped) {
        if (!operand.index || rows.count <= 0)
            return;
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if (step == 0 || across)
                entries[step] = entry(skipped + step * BOX);
    }

    /* The stored row of this lane's line, unchecked, or -1. */
    DEVICE uint32_t stored_row(int skipped, int entry) const {
        const int row = skipped + int(own());
        return row >= rows.count ? -1 : operand.index ? entry : rows.begin + row;
    }

    /* Starts the copies of lines that go on for up to LENGTH steps, with eight lanes to a line. */
    template <int LENGTH>
    DEVICE void request_lines(int first_step, uint64_t in_first_row) {
        const uint32_t source = stored_row(first_step * BOX, entries[first_step]);
        furthest = most(furthest, source + 1);
        const uint64_t start = address(origin, source);
        shifts |= uint32_t(start) % VECTOR_BYTES << first_step * SHIFT_BITS;

        const int chunk = lane_id() % BOX_CHUNKS, line = lane_id() / BOX_CHUNKS;
        const uint32_t places[] = {place_of(line, chunk), place_of(line + AT_ONCE, chunk)};
        uint32_t dealt[COPIES];
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            dealt[i] = shuffle(source, line + i * AT_ONCE);
#pragma unroll
        for (int step = 0; step < LENGTH; step++) {
            if (step > 0 && step * BOX >= reach())
                return;
            const uint32_t readable = step * BOX + chunk * CHUNK < reach() ? safe_rows : 0;
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                copy_16(places[i % 2] + i / 2 * BOX_CHUNKS * BOX_ROW_BYTES +
                            (first_step + step) * Boxes::STEP_BYTES,
                        chunk_at(address(in_first_row, dealt[i])) + step * BOX_ROW_BYTES,
                        dealt[i] >= readable);
        }
        copy_16(ninth(first_step + LENGTH - 1), chunk_at(start) + LENGTH * BOX_ROW_BYTES,
                source >= safe_rows, reach() > LENGTH * BOX && lane_id() < COUNT);
    }

    /* Half of this lane's line in one step. */
    DEVICE void shift_part(int step, uint32_t half) const {
        const int shift = int(shifts >> (across ? step * SHIFT_BITS : 0) >> 1 & (CHUNK - 1));
        const uint32_t first = opaque(place_of(own(), half * HALF_LINE_CHUNKS));
        const uint32_t down = step * Boxes::STEP_BYTES;
        const uint32_t next =
            half > 0 && (across || step == STEPS - 1)
                ? ninth(step)
                : (first ^ HALF_LINE_CHUNKS * VECTOR_BYTES) + down + half * Boxes::STEP_BYTES;
        shift_half_line<(COUNT < WARP)>(first, down, next, shift);
    }

    /* The lines of the rows that are not safe go by elements: compute-sanitizer lets no copy pass
     * the end of an allocation, even within a chunk. */
    DEVICE void read_last_rows() const {
        const int at = 2 * opaque(lane_id());
        sync_warp();
#pragma unroll 1
        for (int step = 0; step < STEPS; step++) {
            const int skipped = across ? step * BOX : 0, column = step * BOX - skipped + at;
            const uint32_t source = stored_row(skipped, operand.index ? entry(skipped) : 0);
            const bool is_last = source >= safe_rows && source < uint32_t(operand.stored_rows);
            for (uint32_t left = warp_ballot(is_last && lane_id() < COUNT); left;
                 left &= left - 1) {
                const int line = __ffs(left) - 1;
                const auto *from =
                    reinterpret_cast<const uint16_t *>(address(origin, shuffle(source, line)));
                const uint32_t low = column < columns ? from[column] : 0;
                const uint32_t high = column + 1 < columns ? from[column + 1] : 0;
                store_shared(place_of(line, at / CHUNK) + step * Boxes::STEP_BYTES +
                                 at % CHUNK * ELEMENT_BYTES,
                             low | high << 16);
            }
        }
    }

    /* Zeroes what follows the depth in its last slice. */
    DEVICE void clip() const {
        const uint32_t chunk = uint32_t(columns) / CHUNK;
        sync_warp();
        if (lane_id() < COUNT)
            clip_slice(place_of(own(), chunk % BOX_CHUNKS) + chunk / BOX_CHUNKS * Boxes::STEP_BYTES,
                       columns);
    }

  public:
    DEVICE Lines(const Operand &operand, bool across, Range depth, uint32_t boxes, int top)
        : operand(operand), across(across), boxes(boxes), top(top) {
        const Edge edge = operand.edge;
        const bool low = EDGE == HALF_TILE || top < HALF_TILE;
        const Range half = {low ? edge.low.begin : edge.high.begin,
                            low ? edge.low.count : edge.high.count};
        const Range along = across ? half : depth;
        rows = after(across ? depth : half, top % BOX);
        rows.count = along.count > 0 ? rows.count : 0;
        columns = along.count;
        origin =
            reinterpret_cast<uint64_t>(operand.matrix.data) + int64_t(along.begin) * ELEMENT_BYTES;
        slack = (uint32_t(origin) | stride()) % VECTOR_BYTES == 0 ? 0 : CHUNK - 1;
        safe_rows = count_safe_rows();
        look_ahead(0);
    }

    /* Starts the copies of a round. */
    DEVICE void request() {
        if (rows.count <= 0)
            return;
        /* Behind a shuffle, the compiler cannot take this sum apart and redo it in every copy. */
        const uint64_t in_first_row =
            shuffle(origin + lane_id() % BOX_CHUNKS * VECTOR_BYTES, lane_id());
        shifts = 0;
        if (!across)
            return request_lines<STEPS>(0, in_first_row);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if (step == 0 || step * BOX < rows.count)
                request_lines<1>(step, in_first_row);
        look_ahead(STEPS * BOX);
    }

    /* Once they have landed. */
    DEVICE void finish_round() {
        if (rows.count <= 0)
            return;
#pragma unroll
        for (int part = 0; part < 2 * STEPS; part += WARP / COUNT) {
            if (slack == 0 || (across ? part / 2 * BOX >= rows.count : part * PART >= columns))
                break;
            shift_part(part / 2, COUNT < WARP ? lane_id() / COUNT : part % 2);
        }
        if (safe_rows < uint32_t(operand.stored_rows))
            read_last_rows();
        if (across) {
            rows = after(rows, STEPS * BOX);
            return;
        }
        if (columns < STEPS * BOX && columns % (2 * CHUNK) != 0 && (slack | columns % CHUNK) != 0)
            clip();
        origin += STEPS * BOX_ROW_BYTES;
        columns -= STEPS * BOX;
        safe_rows = count_safe_rows();
    }

    /* After the last round. */
    DEVICE void check_index() const {
        if (operand.index)
            checked_index(int(furthest - 1), operand.stored_rows, operand.fault);
    }
};

#endif

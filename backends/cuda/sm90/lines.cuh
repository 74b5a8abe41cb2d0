/* How operands of any alignment reach wgmma_loop.cuh.
 *
 * A stage has a line of 64 elements for each position of the tile's two edges, or for an operand
 * stored across the depth, 64 lines for each 64 positions. The nine aligned chunks that cover a
 * line are copied, and one thread then shifts it into place. So a first chunk may start before its
 * row does. A line whose last chunk would pass the matrix's end is read by elements instead. */
#ifndef MOE_SM90_LINES_CUH
#define MOE_SM90_LINES_CUH

#include "boxes.cuh"
#include "hopper.cuh"
#include "portable/products/shift.cuh"
#include "portable/products/tile.cuh"
#include "ptx/access.cuh"
#include "ptx/async.cuh"

/* The stages in shared memory, then the ninth chunk of each line, then a barrier for each stage. */
struct LineRing {
    static constexpr int LINES = 2 * TILE, STAGES = 3;
    static constexpr int STAGE_BYTES = LINES * BOX_ROW_BYTES;
    static constexpr int BYTES = STAGES * (STAGE_BYTES + LINES * VECTOR_BYTES + sizeof(Barrier));

    /* A tile starts in the last stage, which the sums of the tile before do not reach. */
    static constexpr int FIRST = STAGES - 1;
    static_assert(FIRST * STAGE_BYTES >= SUMS_BYTES);

    DEVICE static unsigned char *line(int stage, int number) {
        return aligned_shared<unsigned char>() + stage * STAGE_BYTES + number * BOX_ROW_BYTES;
    }

    DEVICE static uint4 *ninth(int stage, int number) {
        return reinterpret_cast<uint4 *>(line(STAGES, 0)) + stage * LINES + number;
    }

    DEVICE static Barrier &landed(int stage) {
        return reinterpret_cast<Barrier *>(ninth(STAGES, 0))[stage];
    }
};

/* A thread's line of an operand, step after step. A warp has 32 consecutive ones. */
class Line {
    const Operand &operand;
    const int number;
    const bool across;
    bool wanted, aligned; /* alike in a warp */
    uint64_t origin;      /* the line's start in stored row 0 */
    Range rows;           /* from this line's on */
    int columns;          /* from its start on */
    int source;           /* what the index says of its row, unchecked */

    DEVICE void look_up() { source = operand.look_up(rows.count > 0 ? rows.begin : -1); }

    DEVICE uint32_t stride() const { return uint32_t(operand.matrix.stride) * ELEMENT_BYTES; }

    DEVICE int shift_at(int row) const {
        return int((uint32_t(origin) + row * stride()) % VECTOR_BYTES);
    }

    /* The chunk that holds a byte of a stored row, given that byte's place in row 0. */
    DEVICE const void *chunk_at(uint64_t in_first_row, uint32_t row) const {
        return reinterpret_cast<const void *>((in_first_row + uint64_t(row) * stride()) &
                                              -uint64_t(VECTOR_BYTES));
    }

    /* Copies a chunk as far as the line's end. Row -1 is zeros. */
    DEVICE void copy_clipped(uint32_t to, uint64_t in_first_row, int row, int byte) const {
        const int bytes = least(columns, BOX) * ELEMENT_BYTES - byte + shift_at(row);
        copy_up_to_16(to, chunk_at(in_first_row, row), row < 0 ? 0 : bytes);
    }

    DEVICE uint64_t start() const { return origin + uint64_t(uint32_t(source)) * stride(); }

    DEVICE bool is_last() const {
        const uint64_t end = reinterpret_cast<uint64_t>(operand.matrix.data) +
                             uint64_t(uint32_t(operand.stored_rows - 1)) * stride() +
                             uint64_t(operand.stored_columns) * ELEMENT_BYTES;
        return uint32_t(source) < uint32_t(operand.stored_rows) &&
               start() + least(columns, BOX) * ELEMENT_BYTES > (end & -uint64_t(VECTOR_BYTES));
    }

    /* Whether all the warp's lines are whole chunks. */
    DEVICE bool in_chunks() const { return aligned && !is_clipped(); }
    DEVICE bool is_clipped() const {
        return warp_ballot(columns < BOX && (!aligned || columns % CHUNK != 0));
    }

  public:
    /* Of an operand with contiguous rows. */
    static bool can_read(const moe_tensor &operand) {
        return operand.stride[operand.rank - 2] * ELEMENT_BYTES <= UINT32_MAX;
    }

    DEVICE Line(const Operand &operand, bool across, Range depth, int number)
        : operand(operand), number(number), across(across) {
        const Edge edge = operand.edge;
        const bool low = number < HALF_TILE;
        const Range half = {low ? edge.low.begin : edge.high.begin,
                            low ? edge.low.count : edge.high.count};
        const int within = low ? number : number - HALF_TILE;
        const Range along = across ? after(half, within & -BOX) : depth;
        wanted = shuffle(half.count > (within & (across ? -BOX : -WARP)), 0);
        origin =
            reinterpret_cast<uint64_t>(operand.matrix.data) + int64_t(along.begin) * ELEMENT_BYTES;
        aligned = shuffle((shift_at(0) | shift_at(1)) == 0, 0);
        rows = across ? after(depth, number % BOX) : after(half, within);
        columns = along.count;
        look_up();
    }

    DEVICE void advance() {
        if (across) {
            rows = after(rows, BOX);
            look_up();
        } else {
            origin += BOX_ROW_BYTES;
            columns -= BOX;
        }
    }

    /* Starts the copies of the warp's lines, with eight lanes to a line. */
    DEVICE void request(const unsigned char *lines, const uint4 *ninths) const {
        constexpr int AT_ONCE = WARP / BOX_CHUNKS;
        if (!wanted)
            return;
        int own =
            operand.index ? checked_index(source, operand.stored_rows, operand.fault) : source;
        if (!in_chunks() && is_last())
            own = -1;
        const int chunk = lane_id() % BOX_CHUNKS, first = lane_id() / BOX_CHUNKS;
        const uint32_t top = shared_address(lines) + box_offset((number & -WARP) + first, chunk);
        /* Behind a shuffle, the compiler cannot take this sum apart and redo it in every copy. */
        const uint64_t from = shuffle(origin + chunk * VECTOR_BYTES, lane_id());
        const auto each_line = [&](auto copy) {
#pragma unroll
            for (int line = 0; line < WARP; line += AT_ONCE)
                copy((top ^ line % BOX_CHUNKS * VECTOR_BYTES) + line * BOX_ROW_BYTES,
                     shuffle(own, first + line));
        };
        if (is_clipped()) {
            each_line(
                [&](uint32_t to, int row) { copy_clipped(to, from, row, chunk * VECTOR_BYTES); });
        } else {
            const uint32_t readable = chunk * CHUNK < columns ? operand.stored_rows : 0;
            each_line([&](uint32_t to, uint32_t row) {
                copy_16(to, chunk_at(from, row), row >= readable);
            });
        }
        if (!aligned)
            copy_clipped(shared_address(ninths + number), origin + BOX_ROW_BYTES, own,
                         BOX_ROW_BYTES);
    }

    /* Once the copies have landed. */
    DEVICE void shift_into_place(unsigned char *lines, const uint4 *ninths) const {
        if (!wanted || in_chunks())
            return;
        const auto place = [&](int chunk) {
            return reinterpret_cast<uint4 *>(lines +
                                             (box_offset(number, 0) ^ chunk * VECTOR_BYTES));
        };
        if (is_last()) {
#pragma unroll 4
            for (int i = 0; i < least(columns, BOX); i++)
                reinterpret_cast<uint16_t *>(place(i / CHUNK))[i % CHUNK] =
                    reinterpret_cast<const uint16_t *>(start())[i];
            return;
        }
        if (aligned)
            return;
        const int shift = shift_at(source) / ELEMENT_BYTES;
        uint4 chunks[BOX_CHUNKS + 1];
#pragma unroll
        for (int i = 0; i <= BOX_CHUNKS; i++)
            chunks[i] = i < BOX_CHUNKS ? *place(i) : ninths[number];
#pragma unroll
        for (int i = 0; i < BOX_CHUNKS; i++)
            *place(i) = shifted<uint16_t>(chunks[i], chunks[i + 1], shift);
    }
};

#endif

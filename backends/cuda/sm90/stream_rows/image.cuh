/* How a math warp's results reach rows of any alignment.
 *
 * Eight rows at a time pass through the warp's image, where each lies among the chunks as it does
 * in global memory. The four lanes that have a row's sums write it in vectors: all of it if it is
 * aligned, or else its whole sectors, and then what is left at its ends. Where pieces overlap, the
 * sector that they share goes whole with the one in which it begins. */
#ifndef MOE_SM90_STREAM_ROWS_IMAGE_CUH
#define MOE_SM90_STREAM_ROWS_IMAGE_CUH

#include "tiles.cuh"

namespace stream_rows {

constexpr int ROW_LANES = WARP / IMAGE_ROWS;

DEVICE int row_lane() { return lane_id() % ROW_LANES; }

/* A tensor with a row for each of the product's, in one or two halves of this width. */
struct Results {
    char *first; /* ? */
    uint32_t row_bytes, half_bytes;
    bool in_words, in_chunks; /* how its lines are aligned */

    static bool can_be(const moe_tensor &rows) {
        return !moe_present(&rows) || (is_16_bit(rows) && has_short_stride(rows));
    }

    Results(const moe_tensor &rows, int width)
        : first(data_of<char>(rows)), row_bytes(uint32_t(rows.stride[0] * ELEMENT_BYTES)),
          half_bytes(width * ELEMENT_BYTES), in_words(rows_aligned(rows, sizeof(uint32_t)) &&
                                                      (rows.shape[1] == width || width % 2 == 0)),
          in_chunks(rows_aligned(rows, VECTOR_BYTES) && width % CHUNK == 0) {}
};

/* Rounded pairs of columns of one row: a lane has one of each chunk. */
template <int COUNT>
using Words = uint32_t[COUNT];

/* A lane's row of a tile, while it is in the warp's image. */
struct Strip {
    uint32_t place, apart; /* there, and from there to its second half */
    int row;
    bool exists;
    Range columns;
    bool overlapped, overlaps; /* by the piece before, and the one after */

    /* Calls body(its number) on the words that have those columns, in whole halves of a box. */
    template <int COUNT, class Body>
    DEVICE void for_each_word(Body body) const {
#pragma unroll
        for (int first = 0; first < COUNT; first += HALF_LINE_CHUNKS) {
            if (first > 0 && first * CHUNK >= columns.count)
                return;
#pragma unroll
            for (int i = first; i < first + HALF_LINE_CHUNKS; i++)
                body(i);
        }
    }
};

/* A strip of one half of a tensor. Making it puts the words in the image. */
template <int COUNT>
class Line {
    static constexpr int QUARTER = SECTOR_BYTES / ROW_LANES;

    const Results &tensor;
    const Strip &strip;
    /* Its first sector, in both memories, from which `begin` and `end` count bytes. */
    char *sector;
    uint32_t image;
    int begin, end;

    template <int BYTES>
    DEVICE void write_if(bool condition, int at) const {
        copy_out_if<BYTES>(condition, sector + uint32_t(at), image + at);
    }

  public:
    DEVICE Line(const Results &tensor, const Strip &strip, int half, const Words<COUNT> &words)
        : tensor(tensor), strip(strip) {
        const uint64_t start = reinterpret_cast<uint64_t>(tensor.first) + half * tensor.half_bytes +
                               uint32_t(strip.columns.begin * ELEMENT_BYTES) +
                               uint64_t(uint32_t(strip.row)) * tensor.row_bytes;
        begin = int(start % SECTOR_BYTES);
        sector = reinterpret_cast<char *>(start & -uint64_t(SECTOR_BYTES));
        image = strip.place + half * strip.apart - (begin & VECTOR_BYTES);
        end = strip.exists ? begin + strip.columns.count * ELEMENT_BYTES : 0;
        /* It takes the sector in which the next piece begins, unless that piece starts it. */
        if (strip.overlaps)
            end = (end - 1) & -SECTOR_BYTES;

        const uint32_t own = image + begin + row_lane() * sizeof(uint32_t);
        if (tensor.in_words)
            strip.for_each_word<COUNT>(
                [&](int i) { store_shared(own + i * VECTOR_BYTES, words[i]); });
        else
            strip.for_each_word<COUNT>([&](int i) {
                store_shared(own + i * VECTOR_BYTES, uint16_t(words[i]));
                store_shared(own + i * VECTOR_BYTES + ELEMENT_BYTES, uint16_t(words[i] >> 16));
            });
    }

    /* The lanes take half a box in a turn. A line starts anywhere, so it has a turn more than
     * those. */
    template <int HALVES = COUNT / HALF_LINE_CHUNKS>
    DEVICE void write_vectors() const {
        if constexpr (HALVES > 1)
            if (strip.columns.count <= (HALVES - 1) * HALF_BOX)
                return write_vectors<HALVES - 1>();
        const int unit = tensor.in_chunks ? VECTOR_BYTES : SECTOR_BYTES;
        const int own = row_lane() * VECTOR_BYTES, left = (end & -unit) - own;
        const bool has_first = (own & -(strip.overlapped ? SECTOR_BYTES : unit)) >= begin;
        char *const to = sector + own;
#pragma unroll
        for (int turn = 0; turn <= HALVES; turn++) {
            const int past = turn * ROW_LANES * VECTOR_BYTES;
            copy_out_if<VECTOR_BYTES>(left > past && (turn > 0 || has_first), to + past,
                                      image + own + past);
        }
    }

    /* Each goes as the quarters of its sector that it fills, and as up to three elements. */
    DEVICE void write_ends() const {
        const int quarter = row_lane() * QUARTER, element = row_lane() * ELEMENT_BYTES;
        if (!tensor.in_chunks && !strip.overlapped) {
            const int head_end = begin > 0 ? least(end, SECTOR_BYTES) : 0;
            const int singles_end = least((begin + QUARTER - 1) & -QUARTER, head_end);
            write_if<QUARTER>(quarter >= begin && quarter + QUARTER <= head_end, quarter);
            write_if<ELEMENT_BYTES>(begin + element < singles_end, begin + element);
        }
        if (!tensor.in_chunks && !strip.overlaps) {
            const int last_quarter = (end & -SECTOR_BYTES) + quarter,
                      last = (end & -QUARTER) + element;
            write_if<QUARTER>(last_quarter >= begin && last_quarter + QUARTER <= end, last_quarter);
            write_if<ELEMENT_BYTES>(last >= begin && last < end, last);
        }
    }
};

/* The ends go together: L2 reads a sector from memory if only a part of it is written, unless the
 * rest follows at once. */
template <class... Lines>
DEVICE void write_lines(const Lines &...lines) {
    sync_warp();
    (lines.write_vectors(), ...);
    (lines.write_ends(), ...);
    sync_warp();
}

} // namespace stream_rows

#endif

/* How the GEMM reads an A whose rows start anywhere.
 *
 * A load warp copies the nine aligned chunks that cover each line of its team's box, and the team
 * shifts them into place while the other multiplies. The first may start before the line does. */
#ifndef MOE_SM90_SHIFTED_A_CUH
#define MOE_SM90_SHIFTED_A_CUH

#include "product.cuh"

struct ShiftedStage {
    Box boxes[TEAMS];
    uint4 ninths[TEAMS][BOX];
    int shifts[TEAMS][BOX]; /* in elements */
};

class ShiftedLoads {
    static constexpr int AT_ONCE = WARP / BOX_CHUNKS, HALVES = BOX / WARP;

    const Product &product;
    const int team;
    Filler &filler;
    const int width = product.weight_gradient ? product.m_width : product.k_width;

    /* compute-sanitizer lets no copy pass the end of a tensor, even with bytes that it leaves out.
     * So the chunk in which A ends is read once, by elements. No other row ends there. */
    const char *last_chunk;
    uint4 last_words;

    /* These loads have no condition of a lane's, or the compiler would wait for them at once. */
    DEVICE void look_up(int (&entries)[HALVES], int first_row) const {
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            const int row = least(first_row + half * WARP + lane_id(), product.rows - 1);
            entries[half] = product.index ? product.index[row] : row;
        }
    }

    /* Copies the chunk that holds the byte at `place` in row `source`, which has `left` bytes from
     * there on. Zeros follow the end of a row. Returns how far into the chunk that byte lies. */
    template <bool NEAR_END>
    DEVICE int copy(uint32_t to, uint64_t place, int left, int source) const {
        const uint64_t address = place + uint64_t(uint32_t(source)) * product.source_stride;
        const auto *chunk = reinterpret_cast<const char *>(address & -uint64_t(VECTOR_BYTES));
        const int lead = int(address % VECTOR_BYTES);
        if constexpr (NEAR_END) {
            const int bytes = source < 0 ? 0 : most(least(left + lead, VECTOR_BYTES), 0);
            const bool is_last = bytes > 0 && chunk == last_chunk;
            copy_part_of_16(to, chunk, bytes, !is_last);
            if (is_last)
                store_shared(to, last_words);
        } else {
            copy_16(to, chunk, source < 0 || left <= -VECTOR_BYTES);
        }
        return lead;
    }

    template <bool NEAR_END>
    DEVICE void fill(const int (&sources)[HALVES], int column, int left) const {
        const int chunk = lane_id() % BOX_CHUNKS, line = lane_id() / BOX_CHUNKS;
        const uint64_t start =
            reinterpret_cast<uint64_t>(product.source) + int64_t(column) * sizeof(uint16_t);
        /* Behind a shuffle, the compiler cannot take this sum apart and redo it in every copy. */
        const uint64_t own = shuffle(start + chunk * VECTOR_BYTES, lane_id());
        ShiftedStage &stage = *reinterpret_cast<ShiftedStage *>(filler.boxes());
        const uint32_t box = shared_address(&stage.boxes[team]);
        const uint32_t places[] = {box + box_offset(line, chunk),
                                   box + box_offset(line + AT_ONCE, chunk)};
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            int dealt[WARP / AT_ONCE];
#pragma unroll
            for (int i = 0; i < WARP / AT_ONCE; i++)
                dealt[i] = shuffle(sources[half], line + i * AT_ONCE);
#pragma unroll
            for (int i = 0; i < WARP / AT_ONCE; i++)
                copy<NEAR_END>(places[i % 2] + (half * WARP + i / 2 * 2 * AT_ONCE) * BOX_ROW_BYTES,
                               own, left - chunk * VECTOR_BYTES, dealt[i]);
            const int mine = half * WARP + lane_id();
            const int lead =
                copy<NEAR_END>(shared_address(&stage.ninths[team][mine]), start + BOX_ROW_BYTES,
                               left - BOX_ROW_BYTES, sources[half]);
            stage.shifts[team][mine] = lead / int(sizeof(uint16_t));
        }
    }

  public:
    DEVICE ShiftedLoads(const Product &product, int team, Filler &filler)
        : product(product), team(team), filler(filler) {
        await_earlier_kernels();
        const char *const last_row =
            product.source + int64_t(product.source_rows - 1) * product.source_stride;
        const uint16_t *const end = reinterpret_cast<const uint16_t *>(last_row) + width;
        const int count = shift_of(end);
        uint32_t words[CHUNK / 2] = {};
#pragma unroll
        for (int i = 0; i < CHUNK - 1; i++)
            words[i / 2] |= i < count ? uint32_t(end[i - count]) << i % 2 * 16 : 0;
        last_chunk = reinterpret_cast<const char *>(end - count);
        last_words = {words[0], words[1], words[2], words[3]};
    }

    /* From step to step, a weight gradient's lines move down the rows, and others along them. */
    DEVICE void operator()(const Tile &tile) {
        const Part part = tile.part(team);
        const bool down = product.weight_gradient;
        Range rows =
            down ? Range{tile.begin, tile.end - tile.begin} : Range{part.first, part.count};
        int column = down ? part.first : product.k_of(tile, 0), entries[HALVES];
        look_up(entries, rows.begin);
#pragma unroll 1
        for (int step = 0; step < tile.steps; step++, filler.advance()) {
            int sources[HALVES];
#pragma unroll
            for (int half = 0; half < HALVES; half++)
                sources[half] =
                    checked_index(half * WARP + lane_id() < rows.count ? entries[half] : -1,
                                  product.source_rows, product.fault);
            if (down) {
                rows = after(rows, BOX);
                look_up(entries, rows.begin);
            }
            const int left = (width - column) * int(sizeof(uint16_t));
            /* What follows a gradient's columns reaches no sum that is stored. */
            const bool near_end =
                left < BOX_ROW_BYTES + VECTOR_BYTES &&
                (!down || warp_ballot(most(sources[0], sources[1]) >= product.source_rows - 2));
            filler.await_room();
            if (part.count > 0 && !near_end)
                fill<false>(sources, column, left);
            else if (part.count > 0)
                fill<true>(sources, column, left);
            filler.loaded().arrive_with_copies();
            column += down ? 0 : BOX;
        }
    }
};

/* For a whole team. A warp takes 16 lines, and a lane half of one. */
DEVICE void shift_box(const ShiftedStage &stage, int team) {
    const int thread = opaque(int(threadIdx.x)), half = thread / 16 % 2;
    const int line = thread / WARP * 16 % BOX + thread % 16;
    const uint32_t first =
        shared_address(&stage.boxes[team]) + box_offset(line, half * HALF_LINE_CHUNKS);
    const uint32_t next =
        half ? shared_address(&stage.ninths[team][line]) : first ^ HALF_LINE_CHUNKS * VECTOR_BYTES;
    shift_half_line<true>(first, 0, next, stage.shifts[team][line]);
}

#endif

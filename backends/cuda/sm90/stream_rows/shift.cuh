/* How the math teams move the lines of a shifted factor into place. Each takes one box. */
#ifndef MOE_SM90_STREAM_ROWS_SHIFT_CUH
#define MOE_SM90_STREAM_ROWS_SHIFT_CUH

#include "layout.cuh"

namespace stream_rows {

/* Barrier 0 is that of __syncthreads. */
DEVICE void sync_math() { sync_threads<MATH_THREADS>(1); }
DEVICE void sync_team(int team) { sync_threads<TEAM_THREADS>(2 + team); }

/* A thread reads its half of a line and the sector that follows it. Then it writes that half. */
class Shifter {
    /* Behind a shuffle, these are not worked out again for every step. */
    const uint32_t thread = shuffle(threadIdx.x % TEAM_THREADS, lane_id());
    const uint32_t own = shuffle(box_offset(thread / 2, thread % 2 * HALF_LINE_CHUNKS), lane_id());

    /* Of the six chunks that cover it, a half line that begins in the first wants 0 to 4. One that
     * begins in the second wants 1 to 5, and has had each sector's traded: 1 0 3 2 5 4. So three of
     * the five lie at the same places for all lanes, which keeps the banks apart. */
    template <class Meet>
    DEVICE static void shift(uint32_t first, uint32_t next, uint32_t lead, Meet meet) {
        const uint32_t fourth = first ^ 3 * VECTOR_BYTES;
        const bool past = lead & CHUNK;
        const uint4 chunks[] = {
            load_shared(first), load_shared(past ? fourth : first ^ VECTOR_BYTES),
            load_shared(first ^ 2 * VECTOR_BYTES), load_shared(past ? next ^ VECTOR_BYTES : fourth),
            load_shared(next)};
        meet();
        store_shifted(first, 0, chunks, int(lead % CHUNK));
    }

  public:
    DEVICE uint32_t leads(const StageNotes &notes) const { return notes.leads[thread]; }

    /* What follows the `length` of a line in its last slice becomes zeros. */
    DEVICE void shift_lines(uint32_t box, uint32_t spills, uint32_t lead, int length) const {
        const uint32_t first = box + own, half = thread % 2;
        shift(first,
              half ? spills - VECTOR_BYTES + thread * VECTOR_BYTES
                   : first ^ HALF_LINE_CHUNKS * VECTOR_BYTES,
              lead, sync_warp);
        if (length >= BOX || length % SLICE_DEPTH == 0)
            return;
        if (half == uint32_t(length) / HALF_BOX)
            clip_slice(first ^ uint32_t(length) % HALF_BOX / CHUNK * VECTOR_BYTES, length);
        sync_warp();
    }

    /* These go on in another team's box, or after the last in a spill for each half. */
    DEVICE void shift_split_lines(uint32_t box, uint32_t spills, uint32_t lead,
                                  bool is_last) const {
        const uint32_t first = box + own;
        shift(first,
              is_last ? spills + thread % 2 * BOX_SPILL_BYTES + thread / 2 * SECTOR_BYTES
                      : first + BOX_BYTES,
              lead, sync_math);
    }
};

} // namespace stream_rows

#endif

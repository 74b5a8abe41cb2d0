/* The warps that fill the stages: one for each factor of each, so that it has the other stages'
 * steps to wait in. It copies the aligned chunks that cover each row. Rows past an expert's end are
 * zeros in both factors, so no expert sees its neighbour's NaN. */
#ifndef MOE_SM90_STREAM_LOADS_CUH
#define MOE_SM90_STREAM_LOADS_CUH

#include "portable/products/feed.cuh"
#include "ptx/ampere.cuh"
#include "shares.cuh"

namespace stream {

/* Where the rows of A lie. The four that AnyRows reads together are 32 bytes apart among the
 * banks; the eight of AlignedRows meet in pairs. They start on a sector: one whose halves went to
 * two would be read twice. */
struct Slots {
    static constexpr int WIDEST = WIDEST_A, APART = LINE_BYTES, UNIT = SECTOR_BYTES;
    uint32_t first, pitch;

    DEVICE uint32_t slice_bytes() const { return SLICE_DEPTH * pitch; }
    DEVICE uint32_t of(uint32_t row, int chunk) const {
        return first + (row / 8 * 8 + row % 2 * 4 + row % 8 / 2) * pitch + chunk * VECTOR_BYTES;
    }

    /* Likewise, given the start of one of a slice's first four rows: for a row that is some fours
     * further down, and a chunk that lies `along` bytes into it, or before it. */
    DEVICE uint32_t from(uint32_t place, int fours, int along) const {
        return place + (of(4 * fours, 0) - first) + along;
    }
};

/* Likewise those of B. */
struct SliceBoxes {
    static constexpr int WIDEST = WIDEST_B, APART = SLICE_BOX_BYTES, UNIT = VECTOR_BYTES;
    uint32_t first, bytes;

    DEVICE uint32_t slice_bytes() const { return bytes; }
    DEVICE uint32_t of(uint32_t row, int chunk) const {
        return from(first + row / SLICE_DEPTH * bytes + box_offset(row % SLICE_DEPTH, 0), 0,
                    chunk * VECTOR_BYTES);
    }
    DEVICE uint32_t from(uint32_t place, int fours, int along) const {
        return (place ^ fours % 2 * 4 * VECTOR_BYTES ^ (along & (BOX_ROW_BYTES - 1))) +
               4 * fours * BOX_ROW_BYTES + (along >> log2_of(BOX_ROW_BYTES)) * APART;
    }
};

/* The block's columns of one factor, on their way to one stage. */
template <class Places>
class Loads {
    static constexpr bool IS_A = std::is_same_v<Places, Slots>;
    static constexpr int AT_ONCE = WARP / BOX_CHUNKS, COPIES = SLICE_DEPTH / AT_ONCE;
    static constexpr int LEAD_BITS = 4;

    const Factor &factor;
    StageNotes &notes;
    const Places places;
    const uint64_t origin;
    const int bytes, reach = bytes + factor.most_lead;
    /* Behind a shuffle, these are not worked out again for every slice. */
    const uint32_t own_place = shuffle(places.of(lane_id() / BOX_CHUNKS, 0), lane_id());
    const uint32_t own_slot = shuffle(places.of(lane_id(), 0), lane_id());
    const uint32_t own_number = shuffle(a_row_number(lane_id()), lane_id());
    uint32_t sources[MOST_GROUPS]; /* this lane's rows of a step */
    uint32_t furthest = 0;         /* of those plus one, to check them all at once */

    /* A stored row for each lane, unchecked, or -1. */
    DEVICE uint32_t look_up(Range rows, int top) const {
        const int row = top + lane_id();
        return row >= rows.count ? ~0u
               : factor.index    ? factor.index[rows.begin + row]
                                 : rows.begin + row;
    }

    /* These loads return only after the copies before them. */
    DEVICE void look_up(Range rows) {
#pragma unroll
        for (int i = 0; i < MOST_GROUPS; i++)
            sources[i] = i * WARP < rows.count ? look_up(rows, i * WARP) : ~0u;
    }

    DEVICE bool is_unsafe(uint32_t source) const {
        return source - factor.safe_rows < factor.rows - factor.safe_rows;
    }

    /* How far into its first chunks a row begins. */
    DEVICE uint32_t lead_of(uint32_t source) const {
        return (uint32_t(origin) + source * factor.stride) & (Places::UNIT - 1);
    }

    /* Starts the copies of a slice, whose rows 16 lanes know. Eight lanes take a cache
     * line: if they straddled two, L2 and shared memory would both have twice the requests. */
    DEVICE void request(int slice, int first_lane) const {
        const int own = lane_id() % BOX_CHUNKS * VECTOR_BYTES;
        const uint32_t top = own_place + slice * places.slice_bytes();
        const char *from[COPIES];
        uint32_t to[COPIES];
        int left[COPIES];
        bool zeros[COPIES], begun[COPIES];
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            const uint32_t source =
                shuffle(sources[0], first_lane + i * AT_ONCE + lane_id() / BOX_CHUNKS);
            const uint64_t start = origin + uint64_t(source) * factor.stride;
            const int lead = int(start) & (LINE_BYTES - 1);
            from[i] = reinterpret_cast<const char *>(start ^ uint32_t(lead ^ own));
            to[i] = places.from(top, i, own - (lead & -Places::UNIT));
            left[i] = bytes - own + lead, begun[i] = own + VECTOR_BYTES > lead;
            zeros[i] = source >= factor.safe_rows;
        }
#pragma unroll
        for (int line = 0;
             line < (Places::WIDEST * ELEMENT_BYTES + 2 * LINE_BYTES - 1) / LINE_BYTES; line++) {
            const int along = line * LINE_BYTES;
            if (line > 0 && along >= reach)
                break;
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                copy_16(to[i] + line * Places::APART, from[i] + along, zeros[i],
                        left[i] > along && (line > 0 || begun[i]));
        }
    }

    /* compute-sanitizer lets no copy pass the end of a tensor, even within a chunk. So rows that
     * are not safe land as zeros, and then go by elements. */
    DEVICE void read_unsafe(Range rows) const {
#pragma unroll 1
        for (int top = 0; top < rows.count; top += WARP) {
            const uint32_t own = look_up(rows, top);
            for (uint32_t left = warp_ballot(is_unsafe(own)); left; left &= left - 1) {
                const int lane = __ffs(left) - 1;
                const uint32_t source = shuffle(own, lane);
                const uint64_t start = origin + uint64_t(source) * factor.stride;
#pragma unroll 1
                for (int at = lane_id() * ELEMENT_BYTES; at < bytes; at += WARP * ELEMENT_BYTES) {
                    const uint32_t byte = lead_of(source) + at;
                    store_shared(places.of(top + lane, byte / VECTOR_BYTES) + byte % VECTOR_BYTES,
                                 *reinterpret_cast<const uint16_t *>(start + at));
                }
            }
        }
        sync_warp();
    }

    /* A lane takes a row. `leads` has those of all its rows. */
    DEVICE void shift(int rows, uint32_t leads) const {
        constexpr int HALF_BYTES = HALF_LINE_CHUNKS * VECTOR_BYTES;
#pragma unroll 1
        for (int row = lane_id(); row < rows; row += WARP, leads >>= LEAD_BITS) {
            uint32_t first = places.of(row, 0);
#pragma unroll 1
            for (int at = 0; at < bytes; at += HALF_BYTES) {
                const uint32_t next =
                    at + HALF_BYTES >= bytes + VECTOR_BYTES - ELEMENT_BYTES
                        ? first
                        : (first ^ HALF_BYTES) + (at & HALF_BYTES) * (SLICE_BOX_BYTES / HALF_BYTES);
                shift_half_line<false>(first, 0, next, leads % VECTOR_BYTES / ELEMENT_BYTES);
                first = next;
            }
        }
    }

    DEVICE void fill(Step step, Step next, uint32_t round) {
        uint32_t leads = 0;
        bool unsafe = false;
#pragma unroll
        for (int i = 0; i < MOST_GROUPS; i++) {
            furthest = most(furthest, sources[i] + 1);
            unsafe |= is_unsafe(sources[i]);
            leads |= lead_of(sources[i]) << i * LEAD_BITS;
        }
        unsafe = warp_ballot(unsafe);
        notes.consumed.wait(round - 1);
#pragma unroll 1
        for (int slice = 0; slice < 2 * step.note.groups; slice += 2) {
            if (IS_A)
                notes.a_rows[slice * SLICE_DEPTH + own_number] =
                    own_slot + slice * places.slice_bytes() + lead_of(sources[0]);
#pragma unroll 1
            for (int half = 0; half < 2; half++)
                request(slice + half, half * SLICE_DEPTH);
#pragma unroll
            for (int i = 1; i < MOST_GROUPS; i++)
                sources[i - 1] = sources[i];
        }
        if (IS_A && lane_id() == 0)
            notes.step = step.note;
        commit_copies();
        look_up(next.rows);
        await_copies<0>();
        sync_warp();
        if (unsafe)
            read_unsafe(step.rows);
        if constexpr (!IS_A) {
            if (!factor.aligned)
                shift(step.rows.count, leads);
            fence_async_proxy();
        }
        notes.ready.arrive();
    }

  public:
    DEVICE Loads(const Factor &factor, StageNotes &notes, Range columns, Places places)
        : factor(factor), notes(notes), places(places),
          origin(reinterpret_cast<uint64_t>(factor.first) + int64_t(columns.begin) * ELEMENT_BYTES),
          bytes(columns.count * ELEMENT_BYTES) {}

    /* Takes the share's step `first`, and every STAGES-th after it. */
    DEVICE void run(Share &share, int first, uint32_t *fault) {
        Step step = share.take(first);
        look_up(step.rows);
#pragma unroll 1
        for (uint32_t round = 0;; round++) {
            const Step next = step.note.kind == NO_STEP ? step : share.take(STAGES - 1);
            fill(step, next, round);
            if (step.note.kind == NO_STEP)
                break;
            step = next;
        }
        checked_index(int(furthest - 1), factor.rows, fault);
    }
};

} // namespace stream

#endif

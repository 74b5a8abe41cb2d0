/* The warps that fill the stages. Each copies 16 lines of every box, with eight lanes to a line.
 *
 * A shifted factor goes in whole sectors, as L2 is asked twice for one whose chunks part. The first
 * may begin before the tensor does. If a line begins in a second chunk, the lanes of a pair trade
 * chunks. */
#ifndef MOE_SM90_STREAM_ROWS_LOADS_CUH
#define MOE_SM90_STREAM_ROWS_LOADS_CUH

#include "ptx/ampere.cuh"
#include "tiles.cuh"

namespace stream_rows {

constexpr int LINES_AT_ONCE = WARP / BOX_CHUNKS, COPIES = WARP_LINES / LINES_AT_ONCE;

/* For the whole block, which then has to meet. compute-sanitizer lets no copy pass the end of a
 * tensor, even within a chunk, so the chunks in which the factors end are read once, by elements.
 */
DEVICE void read_last_chunks(const RowCall &call) {
    const uint32_t thread = blockDim.x - 1 - threadIdx.x, is_b = thread / CHUNK,
                   at = thread % CHUNK;
    if (is_b > 1)
        return;
    const Factor &factor = is_b ? call.b : call.a;
    const auto *const chunk =
        reinterpret_cast<const uint16_t *>(factor.origin) + int64_t(factor.whole_chunks) * CHUNK;
    notes().last_chunks[is_b][at] = int(at) < factor.last_elements ? chunk[at] : 0;
}

/* What a load thread keeps at hand. Behind a shuffle, it is not worked out again for every step. */
struct Lane {
    const uint32_t thread = shuffle(threadIdx.x % TEAM_THREADS, lane_id());
    const int top = int(thread / WARP * WARP_LINES); /* its warp's first line */
    const int line = shuffle(top + int(thread % WARP / BOX_CHUNKS), lane_id());
    const uint32_t chunk = thread % BOX_CHUNKS;
    const uint32_t place = shuffle(box_offset(line, int(chunk)), lane_id());
};

/* A lane's copies of one factor of a tile. The boxes of B lie alike, and evenly spaced, so the
 * first tells all.
 *
 * A lone warp takes 30 cycles for a branch, and as long for a copy whose address has the registers
 * of the one before. So the copies are under predicates. These are not known to be the same for all
 * lanes, or the compiler would make each anew. */
template <bool IS_B>
class Copies {
    static constexpr int KNOWN = IS_B ? 1 : BOXES;

    const Factor &factor;
    const Lane lane;
    /* The least depth within a step that a copy can hold: the first of each box, and a spill.
     * Across, that is its line. Else it is where its chunk begins, or its sector does at the
     * greatest lead. */
    const int depth = shuffle(is_across()      ? lane.line
                              : factor.shifted ? int(lane.chunk & ~1u) * CHUNK - (SECTOR - 1)
                                               : int(lane.chunk) * CHUNK,
                              lane_id());
    const int spill_depth = is_across() ? int(lane.thread / 2) : BOX - (SECTOR - 1);

    /* A copy takes the chunk that is one of these plus `common` from the origin. */
    int chunks[KNOWN][COPIES], spills[BOXES];
    int common;             /* the lane's place in a half line, and the steps so far */
    int reach;              /* likewise, a chunk past all that its own half lines need */
    int boxes, spill_count; /* that the warp fills */

    DEVICE bool is_across() const { return IS_B && factor.across; }
    DEVICE bool is_split() const { return IS_B && factor.has_split_lines(); }

    /* Calls body(whether it is wanted, where to, a chunk, how many further on, whether that is past
     * the `rest` of the depth) on each copy. */
    template <class Body>
    DEVICE void for_each(uint32_t stage, int rest, Body body) const {
        const uint32_t first = stage + factor.boxes + lane.place;
        const uint32_t places[] = {first, first ^ LINES_AT_ONCE * (BOX_ROW_BYTES + VECTOR_BYTES)};
        const uint32_t spill = stage + factor.spills + lane.thread * VECTOR_BYTES;
#pragma unroll
        for (int box = 0; box < BOXES; box++)
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                body(box < boxes,
                     places[i % 2] + box * BOX_BYTES + i / 2 * BOX_CHUNKS * BOX_ROW_BYTES,
                     chunks[box % KNOWN][i], common + (IS_B ? box * factor.box_chunks : 0),
                     depth >= rest - (is_across() ? i * LINES_AT_ONCE : 0));
#pragma unroll
        for (int i = 0; i < BOXES; i++)
            body(i < spill_count, spill + i * BOX_SPILL_BYTES, spills[i], common,
                 spill_depth >= rest);
    }

  public:
    uint32_t leads;

    DEVICE Copies(const Factor &factor, const Lane &lane) : factor(factor), lane(lane) {}

    /* start_of(box) is where this lane's half of a line begins in the first step, in elements from
     * the origin; or is negative for zeros. */
    template <class StartOf>
    DEVICE void begin(int own_boxes, StartOf start_of) {
        constexpr int ZEROS = MOST_CHUNKS + BOX_CHUNKS; /* past the end of any factor */
        const int trade = factor.shifted ? lane.thread % 2 : 0;
        int firsts[KNOWN], furthest = 0;
        boxes = own_boxes, spill_count = !factor.shifted ? 0 : is_split() ? 2 : boxes;
        leads = 0, common = lane.thread % HALF_LINE_CHUNKS - trade;
#pragma unroll
        for (int box = 0; box < KNOWN; box++) {
            const int64_t start = start_of(box);
            firsts[box] = start >= 0 ? int(start >> log2_of(CHUNK)) : ZEROS;
            leads |= uint32_t(start) % SECTOR << box * LEAD_BITS;
            furthest = most(furthest, firsts[box]);
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                chunks[box][i] =
                    shuffle(firsts[box], 2 * LINES_AT_ONCE * i + lane_id() / HALF_LINE_CHUNKS) ^
                    trade;
        }
#pragma unroll
        for (int i = 0; i < BOXES; i++) {
            const int half = is_split() ? i % 2 : 1, box = is_split() ? boxes - 1 : i;
            spills[i] = (shuffle(firsts[i % KNOWN], (lane_id() & -2) + half) ^ trade) +
                        HALF_LINE_CHUNKS - common + (IS_B ? box * factor.box_chunks : 0);
        }
        reach = furthest + (IS_B ? (boxes - 1) * factor.box_chunks : 0) + BOX_CHUNKS;
    }

    /* Starts those of the next step. A CAREFUL request writes zeros for chunks that the factor does
     * not fill, and returns whether it met the one in which that ends. */
    template <bool CAREFUL>
    DEVICE bool request(uint32_t stage, int rest) const {
        bool ends = false;
        for_each(stage, rest, [&](bool wanted, uint32_t to, int chunk, int further, bool past) {
            const char *const first = settled(factor.origin + int64_t(further) * VECTOR_BYTES);
            const int whole = past ? INT32_MIN : factor.whole_chunks - further;
            copy_16(to, first + int64_t(chunk) * VECTOR_BYTES, CAREFUL ? chunk >= whole : past,
                    wanted);
            ends |= chunk == whole;
        });
        return ends && factor.last_elements > 0;
    }

    /* Once they have landed. */
    DEVICE void mend_last_chunk(uint32_t stage, int rest) const {
        const uint4 words = load_shared(shared_address(notes().last_chunks[IS_B]));
        for_each(stage, rest, [&](bool wanted, uint32_t to, int chunk, int further, bool past) {
            if (wanted && !past && chunk == factor.whole_chunks - further)
                store_shared(to, words);
        });
    }

    DEVICE bool needs_care() const { return reach > factor.whole_chunks - common; }

    DEVICE void advance() { common += factor.step_chunks; }
};

class Loads {
    const RowCall &call;
    const Lane lane;
    Copies<false> a{call.a, lane};
    Copies<true> b{call.b, lane};
    int sources[BOXES]; /* of this lane's lines of the next tile, unchecked */
    Turn turn;

    /* These loads have no condition of a lane's, or the compiler would wait for them at once. */
    DEVICE void look_up(const Tile &tile) {
        if (tile.rows.count == 0 || tile.expert < 0)
            return;
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            const int row =
                tile.rows.begin + least(box * BOX + int(lane.thread / 2), tile.rows.count - 1);
            sources[box] = call.index ? call.index[row] : row;
        }
    }

    DEVICE void begin(const Tile &tile) {
        const Factor &x = call.a, &w = call.b;
        const uint32_t line = lane.thread / 2, along = lane.thread % 2 * HALF_BOX;
        a.begin((tile.rows.count - lane.top + BOX - 1) >> log2_of(BOX), [&](int box) {
            const int source = checked_index(sources[box], call.source_rows, call.fault);
            return source < 0 ? -1
                              : int64_t(uint64_t(uint32_t(source)) * x.stride + (x.lead + along));
        });
        b.begin(boxes_of(call, tile, w.across ? 0 : lane.top), [&](int) {
            const uint32_t output =
                tile.columns.begin + Column(w, 0, w.across ? along : line).in(w.ups);
            return int64_t(tile.expert * w.expert_stride +
                           uint64_t(w.across ? line : output) * w.stride +
                           (w.lead + (w.across ? output : along)));
        });
    }

    DEVICE void request_with_care(uint32_t stage, int rest) const {
        const bool b_ends = b.request<true>(stage, rest), a_ends = a.request<true>(stage, rest);
        if (!warp_ballot(a_ends || b_ends))
            return;
        commit_copies();
        await_copies<0>();
        a.mend_last_chunk(stage, rest);
        b.mend_last_chunk(stage, rest);
    }

    DEVICE void fill(int rest) {
        StageNotes &own = notes().stages[turn.stage];
        const uint32_t stage = shared_address(stages()) + turn.offset;
        const bool careful = warp_ballot(a.needs_care() || b.needs_care());
        own.consumed.wait(turn.round - 1);
        own.leads[lane.thread] = uint16_t(a.leads | b.leads << BOXES * LEAD_BITS);
        if (__builtin_expect(careful, false)) {
            request_with_care(stage, rest);
        } else {
            b.request<false>(stage, rest);
            a.request<false>(stage, rest);
        }
        own.loaded.arrive_with_copies();
        a.advance();
        b.advance();
        turn.advance(call);
    }

  public:
    DEVICE explicit Loads(const RowCall &call) : call(call) {}

    DEVICE void run() {
        Tile next = listed_tile(call, 0);
        look_up(next);
#pragma unroll 1
        for (int number = 1; next.rows.count > 0; number++) {
            const Tile tile = next;
            const int depth = depth_of(call, tile);
            if (depth > 0)
                begin(tile);
            next = listed_tile(call, number);
            look_up(next);
            turn.align();
#pragma unroll 1
            for (int rest = depth; rest > 0; rest -= BOX)
                fill(rest);
        }
        commit_copies();
        await_copies<0>();
    }
};

} // namespace stream_rows

#endif

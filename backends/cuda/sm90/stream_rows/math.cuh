/* The math teams. Each multiplies its box of rows by all of B, and meanwhile shifts its share of
 * the next step. Each of its warps then finishes its own 16 rows. */
#ifndef MOE_SM90_STREAM_ROWS_MATH_CUH
#define MOE_SM90_STREAM_ROWS_MATH_CUH

#include "finishes.cuh"
#include "shift.cuh"

namespace stream_rows {

template <class T, class Finisher>
class Math {
    const RowCall &call;
    const Finisher &finisher;
    const int warp, team = warp / TEAM_WARPS;
    const Shifter shifter;
    Turn turn;
    Sums<BOXES> sums;

    DEVICE uint32_t image() const { return call.ring_bytes + warp * call.image.bytes; }

    /* The bias reaches the lanes through the warp's image. */
    DEVICE void start_sums(const Tile &tile) {
#pragma unroll
        for (float &sum : sums)
            sum = 0;
        if (!call.bias.data || tile.expert < 0)
            return;
        float *const floats = reinterpret_cast<float *>(stages() + image());
#pragma unroll 1
        for (int position = opaque(lane_id()); position < EDGE; position += WARP) {
            const Column column(call.b, position / BOX, position % BOX);
            floats[position] =
                call.bias.get(tile.expert, column.half * call.pieces.width + tile.columns.begin +
                                               least(column.at, tile.columns.count - 1));
        }
        sync_warp();
        const float *const own = floats + opaque(row_lane()) * 2;
#pragma unroll
        for (int i = 0; i < BOXES * BOX_SUMS; i++)
            sums[i] = own[i / 4 * CHUNK + i % 2];
        pin_sums(sums);
    }

    /* What a warp does in each step of a tile. */
    struct Duties {
        bool shifts_a, shifts_b;
        bool last_of_b; /* its team's box is that */
        uint32_t leads; /* of this thread's half lines */
    };

    /* The leads come with the tile's first step. */
    DEVICE Duties duties_in(const Tile &tile) const {
        if (depth_of(call, tile) == 0 || !(call.a.shifted || call.b.shifted))
            return {};
        const StageNotes &first = notes().stages[turn.stage];
        const int top = call.b.across ? 0 : warp % TEAM_WARPS * WARP_LINES;
        first.loaded.wait(turn.round);
        return {.shifts_a = call.a.shifted && warp * WARP_LINES < tile.rows.count,
                .shifts_b = call.b.shifted && team < boxes_of(call, tile, top),
                .last_of_b = team + 1 == boxes_of(call, tile),
                .leads = shifter.leads(first)};
    }

    /* Awaits the stage of this turn, and does the warp's part of its shifting. */
    DEVICE void prepare_step(Duties duties, int rest) const {
        const Factor &a = call.a, &b = call.b;
        const uint32_t stage = shared_address(stages()) + turn.offset;
        notes().stages[turn.stage].loaded.wait(turn.round);
        if (a.shifted || b.shifted) {
            const uint32_t box = stage + team * BOX_BYTES, spills = stage + team * BOX_SPILL_BYTES;
            const uint32_t of_b = duties.leads >> BOXES * LEAD_BITS;
            if (b.shifted && b.has_split_lines())
                duties.shifts_b ? shifter.shift_split_lines(box + b.boxes, stage + b.spills, of_b,
                                                            duties.last_of_b)
                                : sync_math();
            else if (duties.shifts_b)
                shifter.shift_lines(box + b.boxes, spills + b.spills, of_b, b.across ? BOX : rest);
            if (duties.shifts_a)
                shifter.shift_lines(box, spills + a.spills, duties.leads >> team * LEAD_BITS, rest);
        }
        fence_async_proxy();
        if (b.shifted)
            sync_math();
        else if (a.shifted)
            sync_team(team);
    }

    DEVICE static void release(uint32_t stage, bool condition = true) {
        notes().stages[stage].consumed.arrive(condition && lane_id() == 0);
    }

    /* A step is prepared while the one before is multiplied. N is 0 for a team that has no rows. */
    template <int N, Major B>
    DEVICE void take_steps(Duties duties, int depth) {
        const uint32_t a = descriptor_of(stages() + team * BOX_BYTES),
                       b = descriptor_of(stages() + call.b.boxes);
        uint32_t earlier = 0;
        int rest = depth;
        pin_sums(sums);
#pragma unroll 1
        do {
            prepare_step(duties, rest);
            if constexpr (N > 0) {
                multiply_box<T, N, K_MAJOR, B>(sums, a + (turn.offset >> 4), b + (turn.offset >> 4),
                                               rest);
                wgmma_wait<1>();
            } else {
                sync_warp();
            }
            release(earlier, rest < depth);
            earlier = turn.stage;
            turn.advance(call);
        } while ((rest -= BOX) > 0);
        wgmma_wait<0>();
        pin_sums(sums);
        release(earlier);
    }

    template <int N = EDGE>
    DEVICE void multiply(Duties duties, int width, int depth) {
        if constexpr (N > 0)
            if (width < N)
                return multiply<N - BOX>(duties, width, depth);
        N > 0 && call.b.across ? take_steps<N, MN_MAJOR>(duties, depth)
                               : take_steps<N, K_MAJOR>(duties, depth);
    }

    /* A lane has sums of two rows, which are an image apart. */
    DEVICE void finish_rows(const Tile &tile) const {
        const Range rows = after(tile.rows, warp * WARP_LINES);
        const bool overlaps = call.pieces.overlap > 0;
        Words<CHUNKS> upper, lower;
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            upper[i] = pack_pair<T>(sums[4 * i], sums[4 * i + 1]);
            lower[i] = pack_pair<T>(sums[4 * i + 2], sums[4 * i + 3]);
        }
        sync_warp();
#pragma unroll 1
        for (int top = 0; top < least(rows.count, WARP_LINES); top += IMAGE_ROWS) {
            const int own = opaque(lane_id() / ROW_LANES), row = top + own;
            const Strip strip = {.place = shared_address(stages()) + image() + VECTOR_BYTES +
                                          own * call.image.pitch,
                                 .apart = call.image.apart,
                                 .row = rows.begin + row,
                                 .exists = row < rows.count,
                                 .columns = tile.columns,
                                 .overlapped = overlaps && tile.piece > 0,
                                 .overlaps = overlaps && tile.piece + 1 < call.pieces.count};
            finisher.template finish<T>(strip, upper);
#pragma unroll
            for (int i = 0; i < CHUNKS; i++)
                upper[i] = lower[i];
        }
    }

  public:
    DEVICE Math(const RowCall &call, const Finisher &finisher, int warp)
        : call(call), finisher(finisher), warp(warp) {}

    DEVICE void run() {
#pragma unroll 1
        for (int number = 0;; number++) {
            const Tile tile = listed_tile(call, number);
            if (tile.rows.count == 0)
                return;
            const bool has_rows = team * BOX < tile.rows.count;
            const int depth = depth_of(call, tile);
            turn.align();
            const Duties duties = duties_in(tile);
            start_sums(tile);
            if (depth > 0)
                multiply(duties, has_rows ? boxes_of(call, tile) * BOX : 0, depth);
            if (has_rows)
                finish_rows(tile);
        }
    }
};

} // namespace stream_rows

#endif

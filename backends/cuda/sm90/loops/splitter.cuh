/* How an f32 operand of any alignment reaches split_loop.cuh: as three bf16 parts of each number.
 *
 * A warp reads 32 neighbours in each of eight stored rows, so that a thread has a chunk that runs
 * down the rows. An operand therefore lies in its boxes as the transpose of how it is stored. The
 * parts follow one another along the boxes' depth. */
#ifndef MOE_SM90_LOOPS_SPLITTER_CUH
#define MOE_SM90_LOOPS_SPLITTER_CUH

#include "../boxes.cuh"
#include "portable/products/tile.cuh"
#include "ptx/ampere.cuh"

enum SplitPart { HIGH, MIDDLE, LOW, SPLIT_PARTS };

constexpr int SPLIT_DEPTH = WARP; /* of a round */

/* Of two numbers. A number's parts add up to it, but for any bits below bf16's least, 2^-133. The
 * lower two are NaN for one that is not finite. */
struct SplitPair {
    uint32_t parts[SPLIT_PARTS];

    DEVICE SplitPair(float one, float other) {
        const auto high_of = [](float x) { return __uint_as_float(__float_as_uint(x) & ~0xffffu); };
        parts[HIGH] = truncate_pair(one, other);
        const float2 rest = {one - high_of(one), other - high_of(other)};
        parts[MIDDLE] = pack_pair<bf16>(rest.x, rest.y);
        const float2 middle = unpack_pair<bf16>(parts[MIDDLE]);
        const float2 low = {rest.x - middle.x, rest.y - middle.y};
        parts[LOW] = __byte_perm(__float_as_uint(low.x), __float_as_uint(low.y), 0x7632);
    }
};

/* Tells whether any number that it saw is not finite, or so large that a product could overflow. */
class Witness {
    uint32_t squares = 0;

  public:
    DEVICE void see(const SplitPair &pair) { squares = add_squares(squares, pair.parts[HIGH]); }

    /* A full exponent carries into the sign. */
    DEVICE bool saw_wild() const { return ((squares & 0x7f807f80) + 0x00800080) & 0x80008000; }
};

/* One thread's share, in a block of one warpgroup. Each lane keeps one of its warp's stored rows,
 * and lists it in shared memory for the others. */
template <bool ACROSS, int EDGE>
class Splitter {
    static constexpr int CHUNKS = EDGE / WARP, STEP_BYTES = EDGE * BOX_ROW_BYTES;
    static constexpr int IN_STEP = BOX / SPLIT_DEPTH; /* parts */

    const Operand &operand;
    const int warp;
    const uint32_t boxes, list;
    int entry = 0;   /* this lane's stored row, unchecked: if ACROSS, that of the next round */
    uint32_t absent; /* a bit for each lane whose row gives zeros */

    DEVICE Range half_of(int chunk) const {
        return chunk < 2 ? operand.edge.low : operand.edge.high;
    }

    /* Whether any of the warp's elements in this chunk lie within the edge. */
    DEVICE bool is_wanted(int chunk) const {
        return chunk == 0 || chunk % 2 * WARP + (ACROSS ? 0 : warp * CHUNK) < half_of(chunk).count;
    }

    /* No load has a condition, or the compiler would wait for it at once. Those that would pass a
     * range repeat its last. */
    DEVICE static int within(Range range, int at) {
        return range.begin + least(at, range.count - 1);
    }

    DEVICE int own_row(Range rows, int skipped) const {
        return within(rows, skipped + warp * CHUNK + lane_id() % CHUNK);
    }

    DEVICE int row_along_edge() const {
        const int own = opaque(lane_id()) / CHUNK % CHUNKS, chunk = is_wanted(own) ? own : 0;
        return own_row(half_of(chunk), chunk % 2 * WARP);
    }

    DEVICE void look_up(int row) {
        if (operand.index)
            entry = operand.index[row];
    }

    /* Of a chunk, in each of its stored rows. */
    DEVICE const char *column(int chunk, Range depth, int lane) const {
        return reinterpret_cast<const char *>(
            static_cast<const float *>(operand.matrix.data) +
            (ACROSS ? within(half_of(chunk), chunk % 2 * WARP + lane) : within(depth, lane)));
    }

    /* In bytes. Behind `opaque`, an address stays one instruction. */
    DEVICE uint32_t stride() const { return opaque(int(operand.matrix.stride * sizeof(float))); }

    DEVICE void list_row(int own, bool exists) {
        const int row =
            operand.index ? checked_index(entry, operand.stored_rows, operand.fault) : own;
        absent = warp_ballot(row < 0 || !exists);
        store_shared(list + threadIdx.x * 4, uint32_t(most(row, 0)));
        sync_warp();
    }

    DEVICE void list_step(Range depth) {
        list_row(own_row(depth, 0), warp * CHUNK + lane_id() % CHUNK < depth.count);
        look_up(own_row(depth, SPLIT_DEPTH));
    }

  public:
    static constexpr int BYTES = ceil_div(int(SPLIT_PARTS), IN_STEP) * STEP_BYTES;
    static constexpr Major MAJOR = ACROSS ? K_MAJOR : MN_MAJOR;
    using Values = float[CHUNKS][CHUNK];

    /* The whole descriptor of 16 of a part's depth. */
    DEVICE static uint64_t slice(uint32_t descriptor, SplitPart part, int slice) {
        return slice_of<MAJOR>(descriptor + part / IN_STEP * (STEP_BYTES >> 4),
                               part % IN_STEP * SLICES / IN_STEP + slice);
    }

    DEVICE Splitter(const Operand &operand, Range depth, int warp, uint32_t boxes, uint32_t list)
        : operand(operand), warp(warp), boxes(boxes), list(list) {
        look_up(ACROSS ? own_row(depth, 0) : row_along_edge());
    }

    DEVICE void open(Range depth) {
        if (ACROSS)
            list_step(depth);
        else
            list_row(row_along_edge(), true);
    }

    /* The first round of this depth. */
    DEVICE void load(Values &values, Range depth) const {
        const int lane = opaque(lane_id());
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (!is_wanted(chunk))
                continue;
            const uint32_t listed = list + (warp * WARP + chunk * CHUNK) * 4;
            const uint4 low = load_shared(listed), high = load_shared(listed + VECTOR_BYTES);
            const uint32_t rows[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            const char *const top = column(chunk, depth, lane);
            const uint32_t bytes = stride();
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                values[chunk][i] =
                    *reinterpret_cast<const float *>(top + uint64_t(rows[i]) * bytes);
        }
    }

    /* Goes on to the first round of this depth. */
    DEVICE void advance(Range depth) {
        if (ACROSS)
            list_step(depth);
    }

    DEVICE void store(Values &values, Range depth, Witness &witness) const {
        const uint32_t zeros = !ACROSS && lane_id() >= depth.count ? ~0u : absent;
        const bool has_zeros = absent || depth.count < SPLIT_DEPTH;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (!is_wanted(chunk))
                continue;
            float *const own = values[chunk];
#pragma unroll
            for (int i = 0; i < CHUNK && has_zeros; i++)
                own[i] = zeros >> (chunk * CHUNK + i) & 1 ? 0 : own[i];
            const SplitPair pairs[] = {
                {own[0], own[1]}, {own[2], own[3]}, {own[4], own[5]}, {own[6], own[7]}};
#pragma unroll
            for (const SplitPair &pair : pairs)
                witness.see(pair);
#pragma unroll
            for (int part = 0; part < SPLIT_PARTS; part++) {
                const int down = ACROSS ? chunk : chunk / 2 * 2 + part % IN_STEP;
                const int along = ACROSS ? part % IN_STEP : chunk % 2;
                store_shared(boxes + box_offset(lane_id(), along * WARP / CHUNK + warp) +
                                 part / IN_STEP * STEP_BYTES + down * WARP * BOX_ROW_BYTES,
                             uint4{pairs[0].parts[part], pairs[1].parts[part], pairs[2].parts[part],
                                   pairs[3].parts[part]});
            }
        }
    }
};

#endif

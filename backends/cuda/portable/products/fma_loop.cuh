/* The main loop for f32 operands, in f32 multiply-adds.
 *
 * Without matrix instructions, every sum that nobody wants costs as much as one that is wanted, and
 * a tile takes long. So tiles are half as tall as the tensor loop's, with up to 8 by 8 sums for a
 * thread, and all the threads share the least corner that holds a short or narrow one. */
#ifndef MOE_PORTABLE_PRODUCTS_FMA_LOOP_CUH
#define MOE_PORTABLE_PRODUCTS_FMA_LOOP_CUH

#include "fma_feed.cuh"

namespace fused {

constexpr int HEIGHT = HALF_TILE, BLOCKS = MATRIX_BLOCKS == 1 ? 1 : 3;
constexpr int RING = COPY_STAGES * (HEIGHT + TILE) * LINE_BYTES;
static_assert(RING >= HEIGHT * TILE * sizeof(float), "the sums take the ring's place");

/* A thread's COUNT positions along an edge that LANES threads share. ACROSS the depth they come in
 * fours, and then a pair and a single one if need be. */
template <bool ACROSS, int LANES, int COUNT>
struct Share {
    int lane;

    DEVICE static constexpr int together(int i) {
        return !ACROSS ? 1 : i < (COUNT & -FOUR) ? FOUR : i < (COUNT & -2) ? 2 : 1;
    }

    DEVICE int operator[](int i) const {
        return (i & -together(i)) * LANES + lane * together(i) + i % together(i);
    }

    /* values[k][i] = position i's element at the depth FOUR * step + k, in the slice that starts
     * this far into the ring. */
    DEVICE void read(int slice, int step, float (&values)[FOUR][COUNT]) const {
        if constexpr (ACROSS) {
            const auto offset = [](unsigned at) { return at / DEEP * DEEP * DEEP + at % DEEP; };
#pragma unroll
            for (int k = 0; k < FOUR; k++)
#pragma unroll
                for (int i = 0; i < COUNT; i += together(i))
                    copy_floats(values[k] + i,
                                reinterpret_cast<const float *>(dynamic_shared() + slice) +
                                    (FOUR * step + k) * DEEP + offset(lane * together(i)) +
                                    offset(i * LANES),
                                together(i));
        } else {
            const auto *const own = reinterpret_cast<const float *>(
                dynamic_shared() +
                (settled(uint32_t(slice + vector_offset(lane, 0))) ^ step * VECTOR_BYTES));
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                const Quad quad = Quad::load(own + i * LANES * DEEP);
#pragma unroll
                for (int k = 0; k < FOUR; k++)
                    values[k][i] = quad[k];
            }
        }
    }

    DEVICE static void copy_floats(float *to, const float *from, int count) {
        if (count == FOUR) {
            const Quad quad = Quad::load(from);
            to[0] = quad[0], to[1] = quad[1], to[2] = quad[2], to[3] = quad[3];
        } else if (count == 2) {
            const float2 pair = *reinterpret_cast<const float2 *>(from);
            to[0] = pair.x, to[1] = pair.y;
        } else {
            to[0] = *from;
        }
    }
};

using Sums = float[HEIGHT * TILE / MATRIX_THREADS];

/* A thread's part of a corner of the tile. A warp is 4 by 8 threads. Neighbouring lanes share their
 * columns, and the next but one their rows, which halves the cost of every load. */
template <bool LEFT_ACROSS, bool RIGHT_ACROSS, class Corner>
class Patch {
    static constexpr int WARP_COLUMNS = WARPS > 4 || Corner::WIDTH >= 2 * Corner::HEIGHT ? 2 : 1;
    static constexpr int ROW_LANES = WARPS / WARP_COLUMNS * 4, COLUMN_LANES = WARP_COLUMNS * 8;
    static constexpr int ROWS = Corner::HEIGHT / ROW_LANES, COLUMNS = Corner::WIDTH / COLUMN_LANES;

    const Share<LEFT_ACROSS, ROW_LANES, ROWS> rows = {warp_id() / WARP_COLUMNS * 4 +
                                                      lane_id() / 16 * 2 + lane_id() % 2};
    const Share<RIGHT_ACROSS, COLUMN_LANES, COLUMNS> columns = {warp_id() % WARP_COLUMNS * 8 +
                                                                lane_id() / 2 % 8};
    Sums &sums; /* by rows */

    DEVICE void multiply_step(int left, int right, int step) {
        float lefts[FOUR][ROWS], rights[FOUR][COLUMNS];
        rows.read(left, step, lefts);
        columns.read(right, step, rights);
        /* Of the orders tried, these leave the fewest operands in one bank of registers. */
        constexpr bool BY_ROWS = !LEFT_ACROSS && RIGHT_ACROSS;
#pragma unroll
        for (int turn = 0; turn < FOUR * ROWS * COLUMNS; turn++) {
            const int j = (BY_ROWS ? turn : turn / ROWS) % COLUMNS;
            const int swapped = RIGHT_ACROSS ? 0 : j % FOUR;
            const int k = BY_ROWS ? turn / COLUMNS % FOUR : turn / (ROWS * COLUMNS) ^ swapped;
            const int zigzag = j % 2 ? ROWS - 1 - turn % ROWS : turn % ROWS;
            const int i = BY_ROWS ? turn / (FOUR * COLUMNS) : zigzag;
            multiply_add(sums[i * COLUMNS + j], lefts[k][i], rights[k][j]);
        }
    }

  public:
    DEVICE explicit Patch(Sums &sums) : sums(sums) {}

    /* Few sums take two steps together, to hide the latency of their loads. */
    DEVICE void multiply(int left, int right, int steps) {
        constexpr int TOGETHER = ROWS * COLUMNS > 16 ? 1 : 2;
        int step = 0;
#pragma unroll 1
        do {
#pragma unroll
            for (int i = 0; i < TOGETHER; i++)
                multiply_step(left, right, step++);
        } while (step < steps);
    }

    /* Adding zero moves a sum, which leaves the choice of its register to the loop. */
    DEVICE void write_sums(const ClosedEdge &edge) const {
#pragma unroll
        for (int j = 0; j < COLUMNS; j += columns.together(j) == FOUR ? FOUR : 1) {
            const int column = least(edge.opened(columns[j]), TILE - (RIGHT_ACROSS ? FOUR : 1));
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                /* Rows a multiple of four apart are permuted alike. */
                const int first = LEFT_ACROSS ? rows[i] : rows[0];
                float *const to = sum_at(first, column) + (rows[i] - first) * TILE;
                const float *const own = sums + i * COLUMNS + j;
                if (columns.together(j) == FOUR)
                    Quad::of({own[0] + 0.0f, own[1] + 0.0f, own[2] + 0.0f, own[3] + 0.0f})
                        .store(to);
                else
                    *to = *own + 0.0f;
            }
        }
    }
};

/* Corners from the largest down, known at run time by their places in that order. */
template <class... Each>
struct Corners {
    DEVICE static int least_holding(int height, int width) {
        int found = 0, place = 0;
        ((found = height <= Each::HEIGHT && width <= Each::WIDTH ? place : found, place++), ...);
        return found;
    }

    /* Calls body(the corner). It halves the list, as a lone block waits for every branch. */
    template <int FIRST = 0, int COUNT = sizeof...(Each), class Body>
    DEVICE static void with(int place, Body body) {
        constexpr int HEIGHTS[] = {Each::HEIGHT...}, WIDTHS[] = {Each::WIDTH...}, HALF = COUNT / 2;
        if constexpr (COUNT == 1)
            body(Corner<HEIGHTS[FIRST], WIDTHS[FIRST]>());
        else if (place < FIRST + HALF)
            with<FIRST, HALF>(place, body);
        else
            with<FIRST + HALF, COUNT - HALF>(place, body);
    }
};

using AllCorners =
    Corners<Corner<64, TILE>, Corner<64, 96>, Corner<48, TILE>, Corner<64, 80>, Corner<48, 96>,
            Corner<64, 64>, Corner<32, TILE>, Corner<32, 96>, Corner<48, 64>, Corner<64, 48>,
            Corner<16, TILE>, Corner<48, 48>, Corner<64, 32>, Corner<32, 64>, Corner<32, 48>,
            Corner<64, 16>, Corner<16, 64>, Corner<32, 32>>;

} // namespace fused

template <bool LEFT_ACROSS, bool RIGHT_ACROSS>
struct FmaLoop;

struct FmaLoops {
    using Sharers = LoneBlocks;
    static constexpr int THREADS = MATRIX_THREADS, BLOCKS = fused::BLOCKS;

    static bool take(const void *, int32_t dtype) { return dtype == MOE_F32; }
    static bool can_read(const moe_tensor &left, const moe_tensor &right) {
        return has_short_stride(left) && has_short_stride(right);
    }

    template <bool LEFT_ACROSS, bool RIGHT_ACROSS, class Body>
    static moe_status with_loop(int32_t, int, Body body) {
        return body(Tag<FmaLoop<LEFT_ACROSS, RIGHT_ACROSS>>());
    }
};

template <bool LEFT_ACROSS, bool RIGHT_ACROSS>
struct FmaLoop : FmaLoops {
    using Element = float;

    DEVICE static void multiply(const Factors &factors) {
        using namespace fused;
        const ClosedEdge rows = {{factors.left.edge.low, {}}}, columns = {factors.right.edge};
        Loader<LEFT_ACROSS, HEIGHT> left(factors.left, rows, factors.depth);
        Loader<RIGHT_ACROSS, TILE> right(factors.right, columns, factors.depth);
        const int place = AllCorners::least_holding(rows.count(), columns.count());
        const int left_bytes = left.bytes, stage = left_bytes + right.bytes;
        const int steps = int(ceil_div(unsigned(factors.depth.count), unsigned(FOUR)));
        const int slices = ceil_div(steps, LINE_VECTORS);

        /* A small corner has room for more stages, and needs them, as it is soon done with each. */
        const bool deep = MOST_COPY_STAGES * stage <= RING && slices >= COPY_STAGES;
        const int ahead = (deep ? MOST_COPY_STAGES : COPY_STAGES) - 1;
        unsigned char *const ring = dynamic_shared();
        fused::Sums sums = {};
        const auto with_patch = [&](auto body) {
            AllCorners::with(place, [&](auto corner) {
                body(Patch<LEFT_ACROSS, RIGHT_ACROSS, decltype(corner)>(sums));
            });
        };
#pragma unroll 1
        for (int slice = -ahead, filling = 0; slice < slices; slice++) {
            const int current = filling == ahead * stage ? 0 : filling + stage;
            if (slice >= 0) {
                if (deep)
                    await_copies<MOST_COPY_STAGES - 2>();
                else
                    await_copies<COPY_STAGES - 2>();
                left.finish(ring + current);
                right.finish(ring + current + left_bytes);
                __syncthreads();
            }
            if (slice + ahead < slices) {
                right.start(ring + filling + left_bytes, slice + ahead);
                left.start(ring + filling, slice + ahead);
            }
            commit_copies();
            filling = current;
            if (slice >= 0)
                with_patch([&](auto patch) {
                    patch.multiply(current, current + left_bytes,
                                   least(steps - slice * LINE_VECTORS, LINE_VECTORS));
                });
        }
        __syncthreads();
        with_patch([&](auto patch) { patch.write_sums(columns); });
        __syncthreads();
    }
};

#endif

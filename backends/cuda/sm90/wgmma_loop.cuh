/* A main loop on wgmma for the portable products, which reads operands of any alignment.
 *
 * Each of two warpgroups multiplies half the rows of the tile. Besides, the second copies the lines
 * of later steps, and the first shifts the next step's into place (lines.cuh). The fence before
 * wgmma waits for a thread's copies, so no thread can do both. */
#ifndef MOE_SM90_WGMMA_LOOP_CUH
#define MOE_SM90_WGMMA_LOOP_CUH

#include "lines.cuh"

struct WgmmaShape {
    static constexpr int HEIGHT = TILE, THREADS = 2 * TILE, BLOCKS = 2;
    static constexpr int SHARED_BYTES = LineRing::BYTES;
    static constexpr bool LOOKS_AHEAD = true;
};

template <class T, bool LEFT_ACROSS>
class WgmmaLoop : public WgmmaShape {
    using Ring = LineRing;
    static constexpr int BOXES = TILE / BOX;

    const int team = shuffle(warp_id() / 4, 0);
    const bool copies = team == 1; /* which has nothing to multiply in a short tile */
    uint32_t phases = 0;           /* a bit for each stage */

    /* This thread's line of each operand. */
    struct Lines {
        Line left, right;

        DEVICE explicit Lines(const Factors &factors)
            : left(factors.left, LEFT_ACROSS, factors.depth, threadIdx.x % TILE),
              right(factors.right, LEFT_ACROSS || factors.right.across, factors.depth,
                    threadIdx.x % TILE) {}

        DEVICE void advance() {
            left.advance();
            right.advance();
        }

        DEVICE void request(int stage) {
            right.request(Ring::line(stage, TILE), Ring::ninth(stage, TILE));
            left.request(Ring::line(stage, 0), Ring::ninth(stage, 0));
            Ring::landed(stage).arrive_after_copies();
            advance();
        }

        DEVICE void shift_into_place(int stage) const {
            right.shift_into_place(Ring::line(stage, TILE), Ring::ninth(stage, TILE));
            left.shift_into_place(Ring::line(stage, 0), Ring::ninth(stage, 0));
        }
    };

    template <Major RIGHT>
    DEVICE void start_wgmma(Sums<BOXES> &sums, int stage) const {
        constexpr Major LEFT = LEFT_ACROSS ? MN_MAJOR : K_MAJOR;
        const uint32_t a = descriptor_of(Ring::line(stage, team * BOX));
        const uint32_t b = descriptor_of(Ring::line(stage, TILE));
        wgmma_begin();
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
            wgmma<T, TILE, LEFT, RIGHT>(sums, slice_of<LEFT>(a, slice), slice_of<RIGHT>(b, slice),
                                        true);
        wgmma_commit();
    }

    DEVICE void take_step(const Factors &factors, Lines &lines, Sums<BOXES> &sums, int stage,
                          int height) {
        if (!copies) {
            Ring::landed(stage).wait(phases >> stage);
            phases ^= 1 << stage;
            lines.shift_into_place(stage);
            fence_async_proxy();
            lines.advance();
        }
        wgmma_wait<0>();
        __syncthreads();
        if (team * BOX >= height)
            return;
        if (LEFT_ACROSS || factors.right.across)
            start_wgmma<MN_MAJOR>(sums, stage);
        else
            start_wgmma<K_MAJOR>(sums, stage);
    }

    DEVICE static void write_sums(const Sums<BOXES> &sums) {
        const auto corner =
            shared_address(sum_at(warp_id() * 16 + lane_id() / 4, lane_id() % 4 * 2));
#pragma unroll
        for (int i = 0; i < BOXES * BOX_SUMS; i += 2) {
            const uint32_t step = sum_offset(i % 4 * 4, i / 4 * CHUNK);
            store_shared((corner ^ step % 128) + step / 128 * 128, {sums[i], sums[i + 1]});
        }
    }

  public:
    using Element = T;

    DEVICE WgmmaLoop() {
        if (threadIdx.x < Ring::STAGES)
            Ring::landed(threadIdx.x).init(TILE);
        __syncthreads();
    }

    DEVICE void request(const Factors &factors) const {
        if (copies && factors.depth.count > 0)
            Lines(factors).request(Ring::FIRST);
    }

    /* Its first step has been requested. The steps before 0 only fill the ring. */
    DEVICE void multiply(const Factors &factors) {
        const int steps = shuffle(int(ceil_div(uint32_t(factors.depth.count), BOX)), 0);
        const int height = shuffle(factors.left.edge.whole().count, 0);
        Lines lines(factors);
        if (copies)
            lines.advance();

        Sums<BOXES> sums = {};
#pragma unroll 1
        for (int step = 2 - Ring::STAGES, spent = 0; step < steps; step++) {
            const int stage = spent == Ring::FIRST ? 0 : spent + 1;
            if (step >= 0)
                take_step(factors, lines, sums, stage, height);
            if (copies && step + Ring::STAGES - 1 < steps)
                lines.request(spent);
            spent = stage;
        }
        wgmma_wait<0>();
        pin_sums(sums);
        __syncthreads();
        if (warp_id() * 16 < height)
            write_sums(sums);
        __syncthreads();
    }
};

struct WgmmaLoops : WgmmaShape {
    static constexpr int LONGEST_EDGE_ACROSS = TILE;

    static bool take(const void *device, int32_t dtype) {
        return is_hopper(device) && dtype != MOE_F32;
    }
    static bool can_read(const moe_tensor &left, const moe_tensor &right) {
        return Line::can_read(left) && Line::can_read(right);
    }
    static double microseconds(int64_t, int64_t depth) { return double(depth) / 80; }

    template <bool LEFT_ACROSS, bool, class Body>
    static moe_status with_loop(int32_t dtype, Body body) {
        return dtype == MOE_BF16 ? body(Tag<WgmmaLoop<bf16, LEFT_ACROSS>>())
                                 : body(Tag<WgmmaLoop<f16, LEFT_ACROSS>>());
    }
};

#endif

/* A main loop on wgmma for the portable products, which reads operands of any alignment.
 *
 * A block takes the depth in rounds, each as deep as its memory allows: it copies, shifts, and then
 * multiplies. The other blocks of its processor fill the waits. A ring of stages would gain
 * nothing, as the fence before wgmma waits for all of a thread's copies. Each warpgroup has 64
 * rows. */
#ifndef MOE_SM90_LOOPS_WGMMA_LOOP_CUH
#define MOE_SM90_LOOPS_WGMMA_LOOP_CUH

#include "lines.cuh"
#include "ptx/ampere.cuh"
#include "ptx/async.cuh"
#include "sharers.cuh"
#include "tile_sums.cuh"

template <int WARPGROUPS>
struct WgmmaShape {
    using Sharers = ClusterSharers;
    static constexpr int HEIGHT = WARPGROUPS * BOX, WARPS = WARPGROUPS * 4, THREADS = WARPS * WARP;
    static constexpr int BLOCKS = 4 / WARPGROUPS, STEPS = WARPGROUPS + 1;
    using LeftBoxes = LineBoxes<HEIGHT, STEPS>;
    using RightBoxes = LineBoxes<TILE, STEPS>;
    static constexpr int SHARED_BYTES = LeftBoxes::BYTES + RightBoxes::BYTES;
};

template <class T, bool LEFT_ACROSS, int WARPGROUPS>
class WgmmaLoop : public WgmmaShape<WARPGROUPS> {
    using Shape = WgmmaShape<WARPGROUPS>;
    static constexpr int STEPS = Shape::STEPS;
    static constexpr Major LEFT = LEFT_ACROSS ? MN_MAJOR : K_MAJOR;

    template <Major RIGHT, int WIDTH>
    DEVICE static void add_round(TileSums &sums, int warpgroup, int depth) {
        const unsigned char *const boxes = aligned_shared<unsigned char>();
        uint32_t a = descriptor_of(boxes + warpgroup * BOX_BYTES);
        uint32_t b = descriptor_of(boxes + Shape::LeftBoxes::BYTES);
#pragma unroll 1
        for (depth = least(depth, STEPS * BOX); depth > 0; depth -= BOX) {
            multiply_box<T, WIDTH, LEFT, RIGHT>(sums, a, b, depth);
            a += Shape::LeftBoxes::STEP_BYTES >> 4, b += Shape::RightBoxes::STEP_BYTES >> 4;
        }
        wgmma_wait<0>();
        pin_sums(sums);
    }

    template <Major RIGHT>
    DEVICE static void add_round(TileSums &sums, int warpgroup, int depth, bool wide) {
        wide ? add_round<RIGHT, TILE>(sums, warpgroup, depth)
             : add_round<RIGHT, HALF_TILE>(sums, warpgroup, depth);
    }

  public:
    using Element = T;

    DEVICE static void multiply(const Factors &factors) {
        constexpr int LEFT_LINES = Shape::HEIGHT / Shape::WARPS, RIGHT_LINES = TILE / Shape::WARPS;
        /* Through a shuffle, the compiler knows that these are the same for all lanes. */
        const int warp = shuffle(warp_id(), 0), depth = factors.depth.count;
        const int height = factors.left.edge.whole().count;
        const int warpgroup = WARPGROUPS > 1 ? warp / 4 : 0;
        const bool right_across = LEFT_ACROSS || factors.right.across;
        const bool wide = factors.right.edge.high.count > 0;
        const uint32_t boxes = shared_address(aligned_shared<unsigned char>());
        Lines<Shape::HEIGHT, STEPS, LEFT_LINES> left(factors.left, LEFT_ACROSS, factors.depth,
                                                     boxes, (Shape::WARPS - 1 - warp) * LEFT_LINES);
        Lines<TILE, STEPS, RIGHT_LINES> right(factors.right, right_across, factors.depth,
                                              boxes + Shape::LeftBoxes::BYTES, warp * RIGHT_LINES);

        TileSums sums = {};
#pragma unroll 1
        for (int rest = depth; rest > 0; rest -= STEPS * BOX) {
            right.request();
            left.request();
            commit_copies();
            await_copies<0>();
            sync_warp();
            right.finish_round();
            left.finish_round();
            fence_async_proxy();
            __syncthreads();
            if (warpgroup * BOX < height && right_across)
                add_round<MN_MAJOR>(sums, warpgroup, rest, wide);
            else if (warpgroup * BOX < height)
                add_round<K_MAJOR>(sums, warpgroup, rest, wide);
            __syncthreads();
        }
        left.check_index();
        right.check_index();
        hand_over(sums, warp, height, wide);
    }
};

/* Tiles of up to 64 rows take one warpgroup, and others two. */
struct WgmmaLoops {
    using Sharers = ClusterSharers;
    static constexpr int BLOCKS = WgmmaShape<1>::BLOCKS, TALLEST = 2 * BOX;

    static constexpr int shared_bytes(int height) {
        return height <= BOX ? WgmmaShape<1>::SHARED_BYTES : WgmmaShape<2>::SHARED_BYTES;
    }

    static bool take(const void *device, int32_t dtype) {
        return is_hopper(device) && dtype != MOE_F32;
    }
    static bool can_read(const moe_tensor &left, const moe_tensor &right) {
        return has_short_stride(left) && has_short_stride(right);
    }

    template <bool LEFT_ACROSS, bool, class Body>
    static moe_status with_loop(int32_t dtype, int height, Body body) {
        const auto of_type = [&](auto element) {
            using T = decltype(element);
            return height <= BOX ? body(Tag<WgmmaLoop<T, LEFT_ACROSS, 1>>())
                                 : body(Tag<WgmmaLoop<T, LEFT_ACROSS, 2>>());
        };
        return dtype == MOE_BF16 ? of_type(bf16()) : of_type(f16());
    }
};

#endif

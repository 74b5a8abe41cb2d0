/* A main loop for f32 operands on wgmma, which keeps f32's precision.
 *
 * Each number is the sum of three bf16 parts. Of the nine products of parts, the three least
 * are left out: on average they come to less than f32's rounding. Tensor cores truncate as they
 * add, so they sum one round alone, from its smallest products up, and the threads add the rounds.
 *
 * A round's halves are multiplied in turn, which leaves registers for the next round's loads. No
 * register may spill: a load from the stack waits behind those. */
#ifndef MOE_SM90_LOOPS_SPLIT_LOOP_CUH
#define MOE_SM90_LOOPS_SPLIT_LOOP_CUH

#include "../hopper.cuh"
#include "portable/products/feed.cuh"
#include "ptx/async.cuh"
#include "sharers.cuh"
#include "splitter.cuh"
#include "tile_sums.cuh"

struct SplitShape {
    using Sharers = ClusterSharers;
    static constexpr int THREADS = 4 * WARP, BLOCKS = 3, TALLEST = BOX;
    static constexpr int LIST_BYTES = THREADS * sizeof(uint32_t);
};

template <bool LEFT_ACROSS, bool RIGHT_ACROSS>
class SplitLoop : public SplitShape {
    using Left = Splitter<LEFT_ACROSS, BOX>;
    using Right = Splitter<RIGHT_ACROSS, TILE>;
    static constexpr int TERMS = 6;

    /* Adds a round's terms from FIRST on to each sum for which wanted(the sum, those terms). */
    template <int FIRST, int HALF, int SLICE_COUNT, class Wanted>
    DEVICE static void add_terms(TileSums &sums, Sums<1> &round, Wanted wanted) {
        constexpr SplitPart PARTS[TERMS][2] = {{LOW, HIGH},    {HIGH, LOW},    {MIDDLE, MIDDLE},
                                               {MIDDLE, HIGH}, {HIGH, MIDDLE}, {HIGH, HIGH}};
        const uint32_t a = descriptor_of(aligned_shared<unsigned char>());
        const uint32_t b = a + ((Left::BYTES + HALF * BOX_BYTES) >> 4);
        wgmma_begin();
#pragma unroll
        for (int term = FIRST; term < TERMS; term++)
#pragma unroll
            for (int slice = 0; slice < SLICE_COUNT; slice++)
                wgmma<bf16, BOX, Left::MAJOR, Right::MAJOR>(
                    round, Left::slice(a, PARTS[term][0], slice),
                    Right::slice(b, PARTS[term][1], slice), term > FIRST || slice > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin_sums(round);
#pragma unroll
        for (int i = 0; i < BOX_SUMS; i++)
            if (float &sum = sums[HALF * BOX_SUMS + i]; wanted(sum, round[i]))
                sum += round[i];
    }

    template <int HALF>
    DEVICE static void add_half(TileSums &sums, Sums<1> &round, int depth) {
        const auto always = [](float, float) { return true; };
        depth > SLICE_DEPTH ? add_terms<0, HALF, 2>(sums, round, always)
                            : add_terms<0, HALF, 1>(sums, round, always);
    }

    /* The lower terms of an infinity are NaN, and those of a product that overflows can have the
     * other sign. So sums that meet either come from the high parts alone; the others are as ever.
     */
    template <int HALF>
    DEVICE static void add_wild_half(TileSums &sums, Sums<1> &round) {
        add_terms<TERMS - 1, HALF, 2>(sums, round,
                                      [](float, float high) { return !isfinite(high); });
        add_terms<0, HALF, 2>(sums, round, [](float sum, float) { return isfinite(sum); });
    }

    DEVICE static void add_rounds(TileSums &sums, const Factors &factors, int warp, bool wide) {
        const uint32_t boxes = shared_address(aligned_shared<unsigned char>());
        const uint32_t lists = boxes + Left::BYTES + Right::BYTES;
        Left left(factors.left, factors.depth, warp, boxes, lists);
        Right right(factors.right, factors.depth, warp, boxes + Left::BYTES, lists + LIST_BYTES);
        right.open(factors.depth);
        left.open(factors.depth);
        typename Left::Values lefts = {};
        typename Right::Values rights = {};
        right.load(rights, factors.depth);
        left.load(lefts, factors.depth);
#pragma unroll 1
        for (Range rest = factors.depth; rest.count > 0; rest = after(rest, SPLIT_DEPTH)) {
            __syncthreads();
            Witness witness;
            right.store(rights, rest, witness);
            left.store(lefts, rest, witness);
            fence_async_proxy();
            if (const Range next = after(rest, SPLIT_DEPTH); next.count > 0) {
                right.advance(next);
                left.advance(next);
                right.load(rights, next);
                left.load(lefts, next);
            }
            Sums<1> round = {};
            if (__syncthreads_or(witness.saw_wild()))
                add_wild_half<0>(sums, round), add_wild_half<1>(sums, round);
            else if (wide)
                add_half<0>(sums, round, rest.count), add_half<1>(sums, round, rest.count);
            else
                add_half<0>(sums, round, rest.count);
        }
        __syncthreads();
    }

  public:
    using Element = float;

    DEVICE static void multiply(const Factors &factors) {
        /* Through a shuffle, the compiler knows that it is the same for all lanes. */
        const int warp = shuffle(warp_id(), 0);
        const bool wide = factors.right.edge.high.count > 0;
        TileSums sums = {};
        if (factors.depth.count > 0)
            add_rounds(sums, factors, warp, wide);
        hand_over(sums, warp, factors.left.edge.whole().count, wide);
    }
};

struct SplitLoops : SplitShape {
    static constexpr int shared_bytes(int) {
        return Splitter<false, BOX>::BYTES + Splitter<false, TILE>::BYTES + 2 * LIST_BYTES;
    }

    static bool take(const void *device, int32_t dtype) {
        return is_hopper(device) && dtype == MOE_F32;
    }
    static bool can_read(const moe_tensor &left, const moe_tensor &right) {
        return has_short_stride(left) && has_short_stride(right) && moe_elements(&left) > 0 &&
               moe_elements(&right) > 0;
    }

    template <bool LEFT_ACROSS, bool RIGHT_ACROSS, class Body>
    static moe_status with_loop(int32_t, int, Body body) {
        return body(Tag<SplitLoop<LEFT_ACROSS, RIGHT_ACROSS>>());
    }
};

#endif

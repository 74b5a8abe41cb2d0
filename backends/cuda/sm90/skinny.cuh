/* Products with few rows, whose time is that of reading the weights once.
 *
 * A unit of work is 16 rows of a weight, against up to 32 rows of input. A warp loads 8 KB of the
 * weight at a time, straight into the registers that mma.sync reads. The order of k does not matter
 * so long as both operands agree on it, so each lane takes 16 consecutive bytes of both. Warps do
 * not wait for each other, and that keeps memory busy without a pipeline. */
#ifndef MOE_SM90_SKINNY_CUH
#define MOE_SM90_SKINNY_CUH

#include "access.cuh"
#include "hopper.cuh"
#include "matrix.h"
#include "portable/elements.cuh"
#include "portable/warp.cuh"
#include "wgmma.cuh"

constexpr int UNIT_WEIGHT_ROWS = 16;
constexpr int OCTET = 8, UNIT_OCTETS = 4, UNIT_ROWS = UNIT_OCTETS * OCTET;   /* of input */
constexpr int SLAB = 4 * CHUNK, BATCH_SLABS = 8, BATCH = BATCH_SLABS * SLAB; /* along k */

/* What a lane reads: weight rows lane/4 and lane/4 + 8, either of which may be null. */
template <class T>
struct Unit {
    const T *low, *high;
    int first, count; /* its input rows, numbered as the caller likes */
    int column;       /* likewise, where its results go */
};

/* For input row 8i + 2(lane%4) + j, octets[i][j] is the sum with `low`, and [j + 2] with `high`. */
struct UnitSums {
    float octets[UNIT_OCTETS][4];
};

template <class T>
DEVICE void multiply_slab(float (&sums)[4], uint4 low, uint4 high, uint4 input) {
    const uint32_t weights[2][4] = {{low.x, high.x, low.y, high.y}, {low.z, high.z, low.w, high.w}};
    const uint32_t inputs[2][2] = {{input.x, input.y}, {input.z, input.w}};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if constexpr (std::is_same_v<T, bf16>)
            MMA_16_BY_8("bf16", sums, weights[half], inputs[half]);
        else
            MMA_16_BY_8("f16", sums, weights[half], inputs[half]);
    }
}

/* input(row) gives the start of an input row. */
template <class T, class Input>
DEVICE UnitSums multiply_unit(const Unit<T> &unit, Input input, int begin, int end) {
    UnitSums sums = {};
#pragma unroll 1
    for (int base = begin; base < end; base += BATCH) {
        const int k = base + lane_id() % 4 * CHUNK;
        uint4 low[BATCH_SLABS], high[BATCH_SLABS];
#pragma unroll
        for (int slab = 0; slab < BATCH_SLABS; slab++) {
            low[slab] = load_once(unit.low && k + slab * SLAB < end, unit.low + k + slab * SLAB);
            high[slab] = load_once(unit.high && k + slab * SLAB < end, unit.high + k + slab * SLAB);
        }
#pragma unroll
        for (int octet = 0; octet < UNIT_OCTETS; octet++) {
            if (octet > 0 && octet * OCTET >= unit.count)
                break;
            const T *from =
                input(unit.first + least(octet * OCTET + lane_id() / 4, unit.count - 1)) + k;
            uint4 words[BATCH_SLABS];
#pragma unroll
            for (int slab = 0; slab < BATCH_SLABS; slab++)
                words[slab] = load_or_zeros(k + slab * SLAB < end, from + slab * SLAB);
#pragma unroll
            for (int slab = 0; slab < BATCH_SLABS; slab++)
                multiply_slab<T>(sums.octets[octet], low[slab], high[slab], words[slab]);
        }
    }
    return sums;
}

/* How a block's warps share its units: one each in turn, but the last few, which would leave warps
 * idle, are each cut along k. */
template <int WARPS>
struct UnitPlan {
    int whole, rest, cuts;

    DEVICE explicit UnitPlan(int units)
        : whole(units - (units % WARPS * 2 > WARPS ? 0 : units % WARPS)), rest(units - whole),
          cuts(rest ? WARPS / rest : 1) {}

    /* A warp's `turn`th piece of work: a unit, or -1, and a run of k within `span`. */
    DEVICE int piece(int turn, int2 &span) const {
        const int unit = turn * WARPS + warp_id();
        if (unit < whole || !rest)
            return unit < whole ? unit : -1;
        const int run = ceil_div(ceil_div(span.y - span.x, SLAB), cuts) * SLAB;
        span.x += warp_id() % cuts * run;
        span.y = least(span.x + run, span.y);
        return warp_id() < rest * cuts ? whole + warp_id() / cuts : -1;
    }

    DEVICE int turns() const { return ceil_div(whole + rest, WARPS); }
};

/* Where warps leave their sums of a unit that was cut. */
template <int WARPS>
using CutSums = float4[WARPS][UNIT_OCTETS][WARP];

/* The whole block: multiplies unit_of(0) to unit_of(units - 1) over k in `span`, and calls
 * finish(unit, row, low sum, high sum) on the lane that holds each input row's results. */
template <int WARPS, class UnitOf, class Input, class Finish>
DEVICE void for_each_unit(int units, int2 span, CutSums<WARPS> &cut_sums, UnitOf unit_of,
                          Input input, Finish finish) {
    const UnitPlan<WARPS> plan(units);
#pragma unroll 1
    for (int turn = 0; turn < plan.turns(); turn++) {
        int2 run = span;
        const int number = plan.piece(turn, run);
        const auto unit = unit_of(most(number, 0));
        UnitSums sums = multiply_unit(unit, input, run.x, number < 0 ? run.x : run.y);
        int count = number < 0 ? 0 : unit.count;
        if (plan.rest && turn * WARPS == plan.whole) {
#pragma unroll
            for (int octet = 0; octet < UNIT_OCTETS; octet++) {
                const float *s = sums.octets[octet];
                cut_sums[warp_id()][octet][lane_id()] = {s[0], s[1], s[2], s[3]};
            }
            __syncthreads();
            count = warp_id() % plan.cuts ? 0 : count;
#pragma unroll 1
            for (int cut = 1; count && cut < plan.cuts; cut++) {
#pragma unroll
                for (int octet = 0; octet < UNIT_OCTETS; octet++) {
                    const float4 other = cut_sums[warp_id() + cut][octet][lane_id()];
                    float *s = sums.octets[octet];
                    s[0] += other.x, s[1] += other.y, s[2] += other.z, s[3] += other.w;
                }
            }
        }
        /* A loop, with the octets moving up, so that `finish` is compiled twice and not 8 times. */
#pragma unroll 1
        for (int row = lane_id() % 4 * 2; row < count; row += OCTET) {
            finish(unit, unit.first + row, sums.octets[0][0], sums.octets[0][2]);
            if (row + 1 < count)
                finish(unit, unit.first + row + 1, sums.octets[0][1], sums.octets[0][3]);
#pragma unroll
            for (int i = 0; i < (UNIT_OCTETS - 1) * 4; i++)
                sums.octets[i / 4][i % 4] = sums.octets[i / 4 + 1][i % 4];
        }
    }
}

/* A dense product with an f32 result, such as a router's logits. It may be cut along k into runs,
 * whose sums go one after the other. It also zeroes the counters of the kernel after it. */
struct SkinnyProduct {
    Rows<const uint16_t> x, w;
    const uint16_t *bias;
    Rows<float> out;
    int rows, in, outs;
    int runs;
    uint2 *counters;
};

constexpr int SKINNY_WARPS = 4; /* few enough to share a multiprocessor with the decode kernel */

inline SkinnyProduct skinny_product(const moe_tensor &x, const moe_tensor &w,
                                    const moe_tensor &bias, const moe_tensor &out) {
    return {rows_of<const uint16_t>(x),
            {data_of<const uint16_t>(w), w.stride[w.rank - 2]},
            data_of<const uint16_t>(bias),
            rows_of<float>(out),
            int(x.shape[0]),
            int(x.shape[1]),
            int(w.shape[w.rank - 2]),
            1,
            nullptr};
}

/* Whether a tensor's rows can be an operand. */
inline bool skinny_operand(const moe_tensor &tensor) {
    return is_16_bit(tensor) && tensor.stride[tensor.rank - 1] == 1 &&
           tensor.shape[tensor.rank - 1] % CHUNK == 0 && rows_aligned(tensor, VECTOR_BYTES);
}

moe_status enqueue_skinny(const moe_launch *launch, const SkinnyProduct &product, int32_t dtype);

#endif

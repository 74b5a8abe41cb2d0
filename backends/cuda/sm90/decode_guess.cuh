/* Memory would be idle while the decode kernel routes. So the warp of weights fetches parts of w1
 * into L2 that are likely to be wanted. A wrong guess changes no result. */
#ifndef MOE_SM90_DECODE_GUESS_CUH
#define MOE_SM90_DECODE_GUESS_CUH

#include "decode_loads.cuh"

/* The expert whose logit has this rank, from 0, or nearly: a lane offers only its best two. */
DEVICE int ranked_expert(const Decode &call, const float *logits, int rank) {
    GroupKey own;
#pragma unroll 4
    for (int expert = lane_id(); expert < call.experts; expert += WARP)
        own.add(ordered_bits(logits[expert]) / MOST_EXPERTS * MOST_EXPERTS + expert);
    uint32_t best = warp_max(own.first);
#pragma unroll 1
    for (; rank > 0; rank--) {
        own = own.first == best ? GroupKey{own.second} : own;
        best = warp_max(own.first);
    }
    const int expert = int(best % MOST_EXPERTS);
    return call.expert_map.data ? int(call.expert_map.get(expert)) : expert;
}

class Guesser {
  public:
    DEVICE Guesser(const Decode &call, const DecodeShared &shared)
        : call(call), shared(shared), up(call.projections[UP]) {}

    /* Each block stands for one slot. */
    DEVICE void from_logits(const float *logits) const {
        const int rank = int(blockIdx.x % call.top_k),
                  token = int(blockIdx.x / call.top_k % call.tokens);
        const Part part = part_among(call.top_k);
        await_earlier_kernels();
        shared.logits_added.wait(0);
        fetch(ranked_expert(call, logits + token * call.experts, rank), part, FULL_PACE);
    }

    /* With slots enough, many experts have some. Their tiles go in order. */
    DEVICE void blindly() const {
        const int experts = least(ceil_div(int(gridDim.x), up.tiles), call.local_experts);
        if (2 * call.slots() >= call.experts)
            fetch(int(blockIdx.x % experts), part_among(experts), GENTLE_PACE);
        await_earlier_kernels();
    }

  private:
    /* The cycles that a block leaves for each column of a stage. The first is the speed of memory.
     * The second keeps queues short, for planners that have loads of their own to make. */
    static constexpr int FULL_PACE = 20, GENTLE_PACE = 30;
    /* Guesses lie this many stages apart, so that memory stays busy while blocks use them. */
    static constexpr uint32_t STRIDE = 4;
    static constexpr int MOST_GUESSES = 10; /* of a block; together they fill under half of L2 */

    const Decode &call;
    const DecodeShared &shared;
    const Projection &up;

    /* A stage of a tile. */
    struct Part {
        int column, step;
        bool exists;
    };

    /* Each lane has a guess. Blocks take some experts in turn, and no two take the same part. */
    DEVICE Part part_among(uint32_t experts) const {
        const uint32_t number = blockIdx.x / experts + lane_id() * ceil_div(gridDim.x, experts);
        const uint32_t turn = number / up.tiles, strides = ceil_div(up.stages, STRIDE);
        const int step = int(turn % strides * STRIDE + turn / strides);
        return {int(number % up.tiles) * up.tile_columns, step,
                turn < strides * STRIDE && step < up.stages};
    }

    DEVICE void fetch(int expert, Part part, int pace) const {
        if (expert < 0 || expert >= call.local_experts)
            return;
        const auto start = uint32_t(clock());
#pragma unroll 1
        for (int guess = 0; guess < MOST_GUESSES; guess++) {
            while (uint32_t(clock()) - start < uint32_t(guess * up.tile_columns * pace))
                if (shared.routed.ended(0))
                    return;
            if (lane_id() == guess && part.exists)
                for (int box = 0; box < STAGE_BOXES; box++)
                    prefetch_box(up.map,
                                 weight_box(up, expert, part.column, part.step * STAGE_DEPTH, box));
        }
    }
};

#endif

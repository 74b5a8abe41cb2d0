/* What the steps of the two wgmma loops cost. The constants are fitted together, so none alone is a
 * measure of the hardware. */
#ifndef MOE_SM90_ESTIMATES_LOOP_COSTS_CUH
#define MOE_SM90_ESTIMATES_LOOP_COSTS_CUH

#include "../loops/split_loop.cuh"
#include "../loops/wgmma_loop.cuh"
#include "workload.cuh"

struct LoopCosts {
    /* A processor's work. */
    double start;            /* of a warpgroup */
    double copy, shift;      /* of an element, and besides if it is unaligned */
    double product;          /* a multiply-add */
    double finish[FINISHES]; /* of a sum */
    double unaligned;        /* how many times as long that takes for such results */
    double share;            /* a sum's way through a cluster */

    /* A block's wait. */
    double latency;            /* for each element of its depth */
    double of_work, of_finish; /* in proportion to its work, and again to its epilogue's */
    double cluster;            /* at the barriers of one */

    double launch;
    double waste; /* the share of the places that goes unused for each block of a cluster */
    double cut;   /* each that one thread adds */
};

template <class Loops>
constexpr LoopCosts COSTS = {
    .start = 0.54,
    .copy = 3.8e-5,
    .shift = 3.8e-5,
    .product = 7.5e-8,
    .finish = {2e-5, 3.2e-5, 2.9e-5, 9.5e-5},
    .unaligned = 1.9,
    .share = 5.7e-5,
    .latency = 0.0085,
    .of_work = 0.89,
    .of_finish = 5.3,
    .cluster = 1.3,
    .launch = 2.9,
    .waste = 0.016,
    .cut = 0.08,
};

template <>
constexpr LoopCosts COSTS<SplitLoops> = {
    .start = 0.76,
    .copy = 3.1e-5,
    .shift = 0,
    .product = 1.4e-6,
    .finish = {7.4e-6, 7e-5, 8.1e-5, 1.9e-4},
    .unaligned = 1,
    .share = 6.7e-5,
    .latency = 0.019,
    .of_work = 2.5,
    .of_finish = 3.3,
    .cluster = 2.4,
    .launch = 1.7,
    .waste = 0.024,
    .cut = 0.042,
};

#endif

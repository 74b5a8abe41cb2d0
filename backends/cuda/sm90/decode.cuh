/* A small batch through the experts, in one kernel with a block on every multiprocessor. Its time
 * is that of reading the weights once, so one stream of them runs from the first tile to the last.
 *
 *   1. Every block finds the routes and groups the slots by expert, while it guesses at weights.
 *   2. Tiles go by ticket, all of w1's and then all of w2's, through a ring in shared memory.
 *      A tile of w2 is fetched at once: only its input waits, and only for its own expert.
 *   3. When y is whole, the blocks combine it in slot order.
 *
 * A block waits only for tickets that have been taken, and whoever holds the lowest unfinished one
 * waits for none. So it never waits for a block that has not started, however little of the GPU is
 * free. */
#ifndef MOE_SM90_DECODE_CUH
#define MOE_SM90_DECODE_CUH

#include "decode_combine.cuh"
#include "decode_guess.cuh"
#include "decode_math.cuh"
#include "decode_plan.cuh"

/* With these, the next call's logits fit beside this kernel, and can start early. */
constexpr int DECODE_REGISTERS = 112, RING_BYTES = 192 << 10;

template <class T>
__global__ __maxnreg__(DECODE_REGISTERS) void decode(const __grid_constant__ Decode call) {
    __shared__ DecodeShared shared;
    unsigned char *memory = dynamic_shared() + -shared_address(dynamic_shared()) % RING_ALIGNMENT;
    PlanMemory &plan_memory = *reinterpret_cast<PlanMemory *>(memory);
    const DecodePlanner planner(call, shared, plan_memory);
    const Combiner<T> combiner = {call, shared};
    /* Shuffles tell the compiler that these are the same in all lanes. */
    const uint32_t ring = shuffle(shared_address(memory), 0),
                   first_thread = shuffle(threadIdx.x, 0);

    shared.init_barriers();
    planner.prepare();
    if (first_thread == WEIGHTS_THREAD)
        for (const Projection &projection : call.projections)
            prefetch_map(projection.map);
    __syncthreads();
    if (first_thread != WEIGHTS_THREAD)
        await_earlier_kernels();
    else if (call.routes_alone())
        Guesser(call, shared).from_logits(plan_memory.logits);
    else
        Guesser(call, shared).blindly();
    if (first_thread < PLANNERS)
        planner.run();
    fence_async_proxy();
    __syncthreads();

    if (first_thread < INPUTS_THREAD) {
        Multiplier<T>(call, shared, memory).run();
    } else if (first_thread < WEIGHTS_THREAD) {
        InputLoader(call, shared, ring).run();
    } else if (elect_one()) {
        if (first_thread == WEIGHTS_THREAD) {
            WeightLoader(call, shared, ring).run();
        } else {
            fence_inputs(call, shared);
            combiner.await_y();
        }
    }
    sync_warp();
    combiner.run();
}

#endif

/* The decode kernel's combine. Threads work out their addresses and weights before y is whole. */
#ifndef MOE_SM90_DECODE_COMBINE_CUH
#define MOE_SM90_DECODE_COMBINE_CUH

#include "decode_call.cuh"

/* Each thread sums vectors of out. The warps of math, which finish last, get the last of them. */
template <class T>
struct Combiner {
    static constexpr int N = VECTOR_LENGTH<T>, BATCH = 8;

    const Decode &call;
    DecodeShared &shared;

    DEVICE uint32_t row_vectors() const { return uint32_t(call.projections[DOWN].columns) / N; }
    DEVICE uint32_t vectors() const { return call.tokens * row_vectors(); }

    /* For one thread of the block. */
    DEVICE void await_y() const {
        if (blockIdx.x * WARP < vectors())
            await_count(&call.counters->down_rows, shared.row_count * call.projections[DOWN].tiles);
        shared.y_whole.arrive();
    }

    DEVICE void run() const {
        const int turn =
            (warp_id() + DECODE_THREADS / WARP - INPUTS_THREAD / WARP) % (DECODE_THREADS / WARP);
#pragma unroll 1
        for (uint32_t at = (turn * gridDim.x + blockIdx.x) * WARP + lane_id(); at < vectors();
             at += gridDim.x * DECODE_THREADS)
            sum(int(at / row_vectors()), int(at % row_vectors()) * N);
    }

    DEVICE void sum(int token, int column) const {
        const int end = (token + 1) * call.top_k;
        float sums[N] = {};
#pragma unroll 1
        for (int slot = token * call.top_k; slot < end; slot += BATCH) {
            bool routed[BATCH];
            float weights[BATCH];
#pragma unroll
            for (int k = 0; k < BATCH; k++) {
                routed[k] = slot + k < end && shared.expert_of_slot[slot + k] >= 0;
                weights[k] = routed[k] ? shared.weight_of_slot[slot + k] : 0.0f;
            }
            const uint16_t *y = call.projections[DOWN].output[slot] + column;
            shared.y_whole.wait(0);
            Vector<T, N> terms[BATCH];
#pragma unroll
            for (int k = 0; k < BATCH; k++)
                terms[k].words = load_or_zeros(routed[k], y + k * call.projections[DOWN].columns);
#pragma unroll
            for (int k = 0; k < BATCH; k++)
#pragma unroll
                for (int i = 0; i < N; i++)
                    sums[i] = fmaf(weights[k], terms[k][i], sums[i]);
        }
        Vector<T, N>::of(sums).store(reinterpret_cast<T *>(call.out[token] + column));
    }
};

#endif

/* The weighted sum of a token's rows, for the combine kernel and for kernels that fuse it. */
#ifndef MOE_PORTABLE_COMBINE_CUH
#define MOE_PORTABLE_COMBINE_CUH

#include "slots.cuh"
#include "tiling.cuh"

template <class T>
struct Combine {
    Rows<T> src, add, out;
    SlotMap map;
    const float *weights;
    int rows, columns;
    uint32_t *fault;
};

template <class T>
Combine<T> combine_of(const moe_combine_args &args, const gpu_device &device) {
    return {rows_of<T>(args.src),         rows_of<T>(args.add),
            rows_of<T>(args.out),         slot_map_of(args.row_of_slot, args.slot_offsets),
            data_of<float>(args.weights), int(args.src.shape[0]),
            int(args.out.shape[1]),       device.fault};
}

/* One thread sums COUNT vectors of N elements, with the loads of BATCH slots in flight. */
template <int N, int COUNT, int BATCH, class T>
DEVICE void combine_piece(const Combine<T> &call, int token, Piece piece) {
    using V = Vector<T, N>;
    const Span owned = call.map.slots_of(token, call.fault);
    float sums[COUNT][N];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const V start =
            call.add.data && piece.has(i) ? V::load(call.add[token] + piece[i] * N) : V();
#pragma unroll
        for (int j = 0; j < N; j++)
            sums[i][j] = start[j];
    }

    for (uint32_t first = owned.begin, end = owned.end; first < end; first += BATCH) {
        int rows[BATCH];
        float weights[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            rows[k] = first + k < end ? call.map.rows[first + k] : -1;
            weights[k] = call.weights && first + k < end ? call.weights[first + k] : 1.0f;
        }
        V terms[BATCH][COUNT];
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            const int row = checked_index(rows[k], call.rows, call.fault);
            weights[k] = row < 0 ? 0.0f : weights[k];
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                terms[k][i] =
                    row >= 0 && piece.has(i) ? V::load(call.src[row] + piece[i] * N) : V();
        }
#pragma unroll
        for (int k = 0; k < BATCH; k++)
#pragma unroll
            for (int i = 0; i < COUNT; i++)
#pragma unroll
                for (int j = 0; j < N; j++)
                    sums[i][j] = fmaf(weights[k], terms[k][i][j], sums[i][j]);
    }

#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (piece.has(i))
            V::of(sums[i]).store(call.out[token] + piece[i] * N);
}

/* Any `threads` threads, of which this is number `thread`, combine a run of tokens whose rows are
 * whole aligned vectors. They use no barrier and no shuffle. */
template <int COUNT, int BATCH, class T>
DEVICE void combine_tokens(const Combine<T> &call, Span tokens, int thread, int threads) {
    constexpr int N = VECTOR_LENGTH<T>;
    const uint32_t vectors = call.columns / N, pieces = ceil_div(vectors, COUNT);
    int token = tokens.begin;
    for (uint32_t piece = thread;; piece += threads) {
        token += int(piece / pieces);
        piece %= pieces;
        if (token >= tokens.end)
            return;
        combine_piece<N, COUNT, BATCH>(call, token, Piece{piece, pieces, vectors});
    }
}

#endif

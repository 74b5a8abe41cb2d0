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
    OwnedRows rows;
    int columns;
    uint32_t *fault;
};

template <class T>
Combine<T> combine_of(const moe_combine_args &args, const gpu_device &device) {
    return {rows_of<T>(args.src),         rows_of<T>(args.add),
            rows_of<T>(args.out),         slot_map_of(args.row_of_slot, args.slot_offsets),
            data_of<float>(args.weights), owned_rows_of(args.offsets, args.src.shape[0]),
            int(args.out.shape[1]),       device.fault};
}

inline int64_t mean_slots(const moe_combine_args &args) {
    return ceil_div(moe_elements(&args.row_of_slot), most(args.out.shape[0], 1));
}

inline bool has_vectors(const moe_combine_args &args) {
    return in_vectors(args.out.shape[1], args.out, args.src, args.add);
}

/* One thread sums COUNT vectors of N elements, with the loads of BATCH slots in flight. Rows past
 * `last_row` count as none. */
template <int N, int COUNT, int BATCH, class T>
DEVICE Held<T, N, COUNT> sum_piece(const Combine<T> &call, int token, Piece piece, int last_row) {
    const Span owned = call.map.slots_of(token, call.fault);
    const Span bounds = call.rows.bounds(call.fault);
    float sums[COUNT * N] = {};
    if (call.add.data) {
        Held<T, N, COUNT> start;
        start.load(call.add[token], piece);
#pragma unroll
        for (int i = 0; i < COUNT * N; i++)
            sums[i] = start[i];
    }

    for (uint32_t first = owned.begin, end = owned.end; first < end; first += BATCH) {
        int rows[BATCH];
        float weights[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            rows[k] = first + k < end ? call.map.rows[first + k] : -1;
            weights[k] = call.weights && first + k < end ? call.weights[first + k] : 1.0f;
        }
        Held<T, N, COUNT> terms[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            const int row = checked_within(rows[k] > last_row ? -1 : rows[k], bounds, call.fault);
            weights[k] = row < 0 ? 0.0f : weights[k];
            terms[k].load(call.src[most(row, 0)], piece, row >= 0);
        }
#pragma unroll
        for (int k = 0; k < BATCH; k++)
#pragma unroll
            for (int i = 0; i < COUNT * N; i++)
                sums[i] = fmaf(weights[k], terms[k][i], sums[i]);
    }
    return Held<T, N, COUNT>::of([&](int i) { return sums[i]; });
}

template <int N, int COUNT, int BATCH, class T>
DEVICE void combine_piece(const Combine<T> &call, int token, Piece piece,
                          int last_row = INT32_MAX) {
    sum_piece<N, COUNT, BATCH>(call, token, piece, last_row).store(call.out[token], piece);
}

#endif

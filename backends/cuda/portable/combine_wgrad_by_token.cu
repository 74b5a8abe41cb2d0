/* combine_wgrad, for many wide rows of whole vectors. A block takes a token, and holds each vector
 * of its dout against the rows of several slots. */
#include "combine_wgrad.cuh"
#include "kernels.h"

namespace {

constexpr int MAX_THREADS = 128;

/* The loads in flight are COUNT vectors of each of BATCH slots. */
constexpr int COUNT = 2, BATCH = 4;

/* Adds this thread's piece of each row's dot product. */
template <class T>
DEVICE void add_piece(const Dots<T> &call, int token, const int (&rows)[BATCH], Piece piece,
                      float (&sums)[BATCH]) {
    constexpr int N = VECTOR_LENGTH<T>;
    Held<T, N, COUNT> dout, src[BATCH];
    dout.load(call.dout[token], piece);
#pragma unroll
    for (int k = 0; k < BATCH; k++)
        src[k].load(call.src[most(rows[k], 0)], piece, rows[k] >= 0);
#pragma unroll
    for (int i = 0; i < COUNT * N; i++)
#pragma unroll
        for (int k = 0; k < BATCH; k++)
            sums[k] = fmaf(src[k][i], dout[i], sums[k]);
}

template <class T>
DEVICE void dot_slots(const Dots<T> &call, int token, uint32_t first, uint32_t end) {
    __shared__ float warp_sums[BATCH][MAX_THREADS / WARP];
    int rows[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; k++)
        rows[k] = first + k < end ? call.map.rows[first + k] : -1;
#pragma unroll
    for (int k = 0; k < BATCH; k++)
        rows[k] = checked_index(rows[k], call.rows, call.fault);

    float sums[BATCH] = {};
    const uint32_t vectors = call.vectors;
    for (uint32_t at = threadIdx.x; at < vectors; at += COUNT * blockDim.x)
        add_piece(call, token, rows, Piece{at, blockDim.x, vectors}, sums);

    __syncthreads();
#pragma unroll
    for (int k = 0; k < BATCH; k++) {
        const float sum = warp_sum(sums[k]);
        if (lane_id() == 0)
            warp_sums[k][warp_id()] = rows[k] < 0 ? 0.0f : sum;
    }
    __syncthreads();
    if (threadIdx.x < BATCH && first + threadIdx.x < end) {
        float sum = 0.0f;
#pragma unroll 1
        for (uint32_t warp = 0; warp < blockDim.x / WARP; warp++)
            sum += warp_sums[threadIdx.x][warp];
        call.dweights[first + threadIdx.x] = sum;
    }
}

template <class T>
__global__ void __launch_bounds__(FILLING_THREADS, 1) dot_by_token(Dots<T> call) {
    await_earlier_kernels();
    for (uint32_t token = blockIdx.x; token < uint32_t(call.tokens); token += gridDim.x) {
        const Span owned = call.map.slots_of(int(token), call.fault);
        for (uint32_t first = owned.begin, end = owned.end; first < end; first += BATCH)
            dot_slots(call, int(token), first, end);
    }
}

/* A query takes absent memory as aligned, so this asks for the scratch of the kernel by slot. */
int64_t accepts(void *device, const moe_op *op) {
    constexpr int FILLING_BYTES = 1024, FILLING_BLOCKS = 4; /* of a row, and on a processor */
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    const bool fills = args.dout.shape[1] * moe_dtype_bytes(args.dout.dtype) >= FILLING_BYTES &&
                       args.dout.shape[0] >= FILLING_BLOCKS * device_of(device).processors &&
                       args.row_of_slot.shape[1] > 1;
    const bool takes = fills && has_vectors(args) && !moe_present(&args.slot_offsets);
    return takes ? portable_combine_wgrad_by_slot.accepts(device, op) : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_combine_wgrad_args>(op);
    return with_float_type(args.dout.dtype, [&](auto tag) {
        using T = typename decltype(tag)::type;
        const Dots<T> call = dots_of<T>(args, VECTOR_LENGTH<T>, device_of(launch));
        const int threads = 1 << shift_for(call.vectors / COUNT, WARP, MAX_THREADS);
        return enqueue(launch, dot_by_token<T>, unsigned(least(args.dout.shape[0], MAX_GRID_X)),
                       threads, 0, call);
    });
}

} // namespace

moe_kernel portable_combine_wgrad_by_token = {"portable.by_token", sizeof(moe_combine_wgrad_args),
                                              accepts, run};

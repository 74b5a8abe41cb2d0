/* The weight gradient of long experts whose matrices are narrow or unaligned. "stream.long" takes
 * the calls that it is expected to end soonest, and "stream.general" is for pinning.
 *
 * A block's warps meet only at the barriers of a ring of stages:
 *
 *   8   math    hold a tile's sums, and write them when an expert ends      math.cuh, results.cuh
 *   8   loads   go through the block's share of the rows, and fill stages   shares.cuh, loads.cuh
 */
#include "estimates/stream_tiles.cuh"
#include "stream/loads.cuh"
#include "stream/math.cuh"

namespace stream {
namespace {

constexpr int THREADS = (MATH_WARPS + 2 * STAGES) * WARP;

/* These share out the 128 registers that a thread has at launch. */
constexpr int MATH_REGISTERS = 200, LOAD_REGISTERS = 56;

template <class T, int NUMBER = 0>
DEVICE void do_math(const Gradient &call, Shared &shared, int warp, Range a, Range b) {
    constexpr int N = WIDTHS[NUMBER];
    if constexpr (N < WIDEST_B)
        if (call.n > N)
            return do_math<T, NUMBER + 1>(call, shared, warp, a, b);
    Math<T, N>(call, shared, warp, a, b).run();
}

DEVICE void do_loads(const Line &line, Shared &shared, int warp, Range a, Range b) {
    const Gradient &call = line.call;
    const int stage = warp % STAGES;
    const SliceBoxes boxes = {shared_address(shared.stages[stage]), call.stage.b_slice_bytes};
    const Slots slots = {boxes.first + call.step_rows.value / SLICE_DEPTH * boxes.bytes,
                         call.stage.a_pitch};
    Share share(line, as_lane_has(shared.first, 0));
    if (warp < STAGES)
        Loads(call.a, shared.notes[stage], a, slots).run(share, stage, call.fault);
    else
        Loads(call.b, shared.notes[stage], b, boxes).run(share, stage, call.fault);
}

template <class T>
__global__ void __launch_bounds__(THREADS, 1)
    stream_gradient(const __grid_constant__ Gradient call) {
    Shared &shared = *aligned_shared<Shared>();
    if (threadIdx.x < STAGES) {
        shared.notes[threadIdx.x].ready.init(2 * WARP);
        shared.notes[threadIdx.x].consumed.init(MATH_WARPS * WARP);
    }
    const int warp = shuffle(warp_id(), 0), along_a = int(call.b_tiles.quotient(blockIdx.y));
    const Range a = call.a.pieces[along_a];
    const Range b = call.b.pieces[int(blockIdx.y - along_a * call.b_tiles.value)];
    await_earlier_kernels();
    const Line line(call);
    line.find_first(shared.first);
    __syncthreads();
    if (warp < MATH_WARPS) {
        grow_registers<MATH_REGISTERS>();
        do_math<T>(call, shared, warp, a, b);
    } else {
        shrink_registers<LOAD_REGISTERS>();
        do_loads(line, shared, warp - MATH_WARPS, a, b);
    }
}

using Args = moe_matmul_wgrad_args;

/* Bytes within a patch of dw are counted in 32 bits. */
bool can_take(const void *device, const Args &args) {
    constexpr int64_t MOST = 1 << 24;
    return is_hopper(device) && is_16_bit(args.g) && moe_elements(&args.dw) > 0 &&
           as_stored(args.dw).stride[1] <= MOST && has_short_stride(args.g) &&
           has_short_stride(args.x);
}

/* Spares most calls the estimate. Wide, aligned matrices are the GEMM's, and short experts would
 * spend their time on ending. */
bool may_suit(const Args &args) {
    constexpr int64_t FEWEST_ROWS = 64, FEWEST_ELEMENTS = 1 << 21, WIDEST = 256;
    const int64_t rows = row_count(args), outs = args.dw.shape[1], ins = args.dw.shape[2];
    return rows >= FEWEST_ROWS * args.dw.shape[0] && rows >= FEWEST_ELEMENTS / (outs + ins) &&
           (least(outs, ins) <= WIDEST || !in_vectors(args.g) || !in_vectors(args.x));
}

/* With several shares, the scratch holds the partials and then the list of pending sums. */
moe_tensor partials_in(moe_mem scratch, const Tiling &tiling, const Args &args) {
    const moe_tensor dw = as_stored(args.dw);
    const int count = pending_sums(nullptr, int(dw.shape[0]), tiling.shares).partials;
    return moe_matrices(scratch, MOE_F32, count, dw.shape[1], in_quads(dw.shape[2]));
}

int64_t scratch_bytes(const Tiling &tiling, const Args &args) {
    if (tiling.microseconds == INFINITY)
        return MOE_DECLINE;
    const moe_tensor partials = partials_in({}, tiling, args);
    const int64_t bytes =
        moe_elements(&partials) * sizeof(float) + tiling.shares * sizeof(PendingSum);
    return most(tiling.shares > 1 ? bytes : 0, bias_gradient_scratch(args));
}

int64_t accepts_any(void *device, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    return can_take(device, args) ? scratch_bytes(Tilings(device, args).best, args) : MOE_DECLINE;
}

int64_t accepts_suited(void *device, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    if (!can_take(device, args) || !may_suit(args))
        return MOE_DECLINE;
    const Tilings tilings(device, args);
    return tilings.beats(sm90_rival_microseconds(device, op)) ? scratch_bytes(tilings.best, args)
                                                              : MOE_DECLINE;
}

Factor factor_of(const moe_tensor &rows, const moe_tensor &index, TilePieces pieces) {
    const Matrices all = matrices_of(rows);
    const auto stride = uint32_t(rows.stride[0] * ELEMENT_BYTES);
    const auto low_bits = [](const void *address) {
        return uint32_t(reinterpret_cast<uintptr_t>(address));
    };
    const int near_end =
        stride > 0 ? least(int(ceil_div(int64_t(VECTOR_BYTES), stride)), all.rows) : all.rows;
    const uint32_t starts = low_bits(all.first.data) | stride | LINE_BYTES |
                            (pieces.count() > 1 ? pieces.length * ELEMENT_BYTES : 0);
    return {.first = data_of<char>(rows),
            .index = data_of<int32_t>(index),
            .stride = stride,
            .rows = all.rows,
            .safe_rows = uint32_t(all.rows - (low_bits(all.end) % VECTOR_BYTES ? near_end : 0)),
            .most_lead = LINE_BYTES - int(starts & -starts),
            .aligned = rows_aligned(rows, VECTOR_BYTES),
            .pieces = pieces};
}

/* All but where any partials go. */
Gradient describe(const gpu_device &device, const Args &args, const Tiling &tiling) {
    const Factor g = factor_of(args.g, args.g_index, tiling.g_is_a ? tiling.a : tiling.b);
    const Factor x = factor_of(args.x, args.x_index, tiling.g_is_a ? tiling.b : tiling.a);
    const Factor &a = tiling.g_is_a ? g : x, &b = tiling.g_is_a ? x : g;
    const int rows = tiling.groups * GROUP_ROWS, m = tiling.a.length, n = tiling.b.length;
    return {.a = a,
            .b = b,
            .b_tiles = Divisor(tiling.b.count()),
            .n = tiling.n,
            .stage = {m, n, b.aligned},
            .steps = runs_of(args.offsets, row_count(args), rows, false),
            .step_rows = Divisor(rows),
            .gap = (2 * m * n / (m + n) + rows / 2) / rows, /* a sum takes two elements' time */
            .dw = matrices_of(as_stored(args.dw)),
            .a_along_rows = tiling.a_along_rows,
            .accumulate = bool(args.accumulate),
            .fault = device.fault};
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    const Tiling tiling = Tilings(launch->device, args).best;
    Gradient call = describe(device_of(launch), args, tiling);
    const moe_tensor partials = partials_in(launch->scratch, tiling, args);
    float *const floats = data_of<float>(partials);
    if (tiling.shares > 1) {
        call.partials = matrices_of(partials);
        call.pending = reinterpret_cast<PendingSum *>(floats + moe_elements(&partials));
    }
    moe_status status =
        enqueue(launch, args.g.dtype == MOE_BF16 ? stream_gradient<bf16> : stream_gradient<f16>,
                dim3(tiling.shares, unsigned(tiling.tiles())), THREADS, sizeof(Shared), call);
    if (status == MOE_OK && call.pending)
        status = add_partials(launch, floats,
                              pending_sums(call.pending, call.steps.experts, tiling.shares),
                              call.dw, call.accumulate);
    return status != MOE_OK ? status : enqueue_bias_gradient(launch, args);
}

} // namespace
} // namespace stream

const sm90_pair sm90_stream_matmul_wgrad = {
    {"stream.long", sizeof(stream::Args), stream::accepts_suited, stream::run},
    {"stream.general", sizeof(stream::Args), stream::accepts_any, stream::run}};

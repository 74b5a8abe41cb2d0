/* The logits of a small batch, whose time is the latency of a few loads.
 *
 * A block takes 16 rows of the weight against up to 32 rows of input, and its warps share k. They
 * load straight into the registers that mma.sync reads. The order of k does not matter so long as
 * both operands agree on it, so each lane takes 16 consecutive bytes of both. */
#include "portable/warp.cuh"
#include "ptx/access.cuh"
#include "ptx/ampere.cuh"
#include "skinny.cuh"

namespace {

constexpr int SKINNY_WARPS = 4; /* few enough to share a multiprocessor with the decode kernel */
constexpr int BATCH = SKINNY_RUN / SKINNY_WARPS, SLAB = 4 * CHUNK, BATCH_SLABS = BATCH / SLAB;
constexpr int OCTET = 8, BLOCK_OUTS = 2 * OCTET, MOST_OCTETS = 4;

/* Each block reads its own copy of the input from L2. Past this many elements of that, or the
 * time that they would take, other kernels win. */
constexpr int64_t MOST_INPUT_READS = 16 << 20;

/* A lane has the weight's rows lane/4 and lane/4 + 8. For the input row 2(lane%4) + j of an octet,
 * sums[j] is with the first of them and sums[j + 2] with the second. */
template <class T>
DEVICE void multiply_slab(float (&sums)[4], uint4 low, uint4 high, uint4 input) {
    const uint32_t weights[2][4] = {{low.x, high.x, low.y, high.y}, {low.z, high.z, low.w, high.w}};
    const uint32_t inputs[2][2] = {{input.x, input.y}, {input.z, input.w}};
#pragma unroll
    for (int half = 0; half < 2; half++)
        multiply_16_by_8<T>(sums, weights[half], inputs[half]);
}

DEVICE void load_batch(uint4 (&slabs)[BATCH_SLABS], const uint16_t *row, int k, int end) {
#pragma unroll
    for (int slab = 0; slab < BATCH_SLABS; slab++)
        slabs[slab] = load_or_zeros(k + slab * SLAB < end, row + k + slab * SLAB);
}

template <class T>
__global__ __launch_bounds__(SKINNY_WARPS *WARP, 3) void skinny_matmul(const SkinnyProduct product,
                                                                       int octets, int warp_depth) {
    __shared__ float warp_sums[MOST_OCTETS][SKINNY_WARPS][4][WARP];
    const int first_out = int(blockIdx.x) * BLOCK_OUTS + lane_id() / 4;
    const int first_row = int(blockIdx.y) * octets * OCTET;
    const int begin = (int(blockIdx.z) * SKINNY_WARPS + warp_id()) * warp_depth;
    const int end = least(begin + warp_depth, product.in);
    const uint16_t *low_row = product.w[least(first_out, product.outs - 1)];
    const uint16_t *high_row = product.w[least(first_out + OCTET, product.outs - 1)];

    /* Earlier kernels may still be writing the weight, but L2 is never stale. */
    constexpr int LINE = 64; /* elements */
    const int line = begin + lane_id() % 4 * LINE;
    if (line < end)
        prefetch(low_row + line), prefetch(high_row + line);
    await_earlier_kernels();

    float sums[MOST_OCTETS][4] = {};
#pragma unroll 1
    for (int base = begin; base < end; base += BATCH) {
        const int k = base + lane_id() % 4 * CHUNK;
        uint4 low[BATCH_SLABS], high[BATCH_SLABS], input[BATCH_SLABS];
        load_batch(low, low_row, k, end);
        load_batch(high, high_row, k, end);
#pragma unroll
        for (int octet = 0; octet < MOST_OCTETS; octet++) {
            if (octet > 0 && octet >= octets)
                break;
            const int row = least(first_row + octet * OCTET + lane_id() / 4, product.rows - 1);
            load_batch(input, product.x[row], k, end);
            sync_warp(); /* keeps all the loads before the first wait */
#pragma unroll
            for (int slab = 0; slab < BATCH_SLABS; slab++)
                multiply_slab<T>(sums[octet], low[slab], high[slab], input[slab]);
        }
    }
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0)
#pragma unroll 1
        for (int at = int(threadIdx.x); at < product.counter_count; at += SKINNY_WARPS * WARP)
            product.counters[at] = 0;
#pragma unroll
    for (int i = 0; i < MOST_OCTETS * 4; i++)
        warp_sums[i / 4][warp_id()][i % 4][lane_id()] = sums[i / 4][i % 4];
    __syncthreads();

    /* Warp i finishes every lane's sums[i]. */
    const int out = first_out + warp_id() / 2 * OCTET;
#pragma unroll 1
    for (int octet = 0; octet < octets; octet++) {
        const int row = first_row + octet * OCTET + lane_id() % 4 * 2 + warp_id() % 2;
        if (row >= product.rows || out >= product.outs)
            break;
        float sum = product.bias && blockIdx.z == 0 ? to_float(T{product.bias[out]}) : 0.0f;
#pragma unroll
        for (const auto &of_warp : warp_sums[octet])
            sum += of_warp[warp_id()][lane_id()];
        product.out[blockIdx.z * product.rows + row][out] = sum;
    }
}

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    const bool fits = is_hopper(device) && !moe_present(&args.offsets) &&
                      !moe_present(&args.index) && args.out.dtype == MOE_F32 &&
                      skinny_operand(args.x) && skinny_operand(args.w) &&
                      args.x.shape[0] <= UINT16_MAX &&
                      args.x.shape[0] * most<int64_t>(args.x.shape[1], SKINNY_RUN) <=
                          MOST_INPUT_READS / ceil_div(args.w.shape[1], BLOCK_OUTS);
    return fits ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    return enqueue_skinny(launch, skinny_product(args.x, args.w, args.bias, args.out),
                          args.x.dtype);
}

} // namespace

moe_status enqueue_skinny(const moe_launch *launch, const SkinnyProduct &product, int32_t dtype) {
    const int columns = most(ceil_div(product.outs, BLOCK_OUTS), 1);
    const auto grid_rows = [&](int octets) {
        return most(ceil_div(product.rows, octets * OCTET), 1);
    };
    int octets = 1;
    while (octets < MOST_OCTETS &&
           int64_t(columns) * grid_rows(octets) * product.runs > 2 * device_of(launch).processors)
        octets *= 2;
    const int warp_depth = ceil_div(product.in, product.runs * SKINNY_WARPS * SLAB) * SLAB;
    return enqueue(launch, dtype == MOE_BF16 ? skinny_matmul<bf16> : skinny_matmul<f16>,
                   dim3(columns, grid_rows(octets), product.runs), SKINNY_WARPS * WARP, 0, product,
                   octets, warp_depth);
}

const moe_kernel sm90_matmul_skinny = {"sm90.skinny", sizeof(moe_matmul_args), accepts, run};

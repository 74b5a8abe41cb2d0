/* The logits of a small batch. A block takes one unit, and its warps share k. */
#include "skinny.cuh"

namespace {

/* Each unit reads its own copy of the input from L2. Past this many elements of that, the GEMM
 * wins. */
constexpr int64_t MOST_INPUT_READS = 16 << 20;

template <class T>
__global__ __launch_bounds__(SKINNY_WARPS *WARP, 4) void skinny_matmul(const SkinnyProduct product,
                                                                       int unit_rows) {
    __shared__ CutSums<SKINNY_WARPS> cut_sums;
    await_earlier_kernels();
    if (product.counters && blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x == 0)
        *product.counters = {};
    if (product.outs == 0)
        return;

    const int run = ceil_div(ceil_div(product.in, SLAB), product.runs) * SLAB,
              begin = int(blockIdx.z) * run;
    const auto weight_row = [&](int row) {
        return row < product.outs ? reinterpret_cast<const T *>(product.w[row]) : nullptr;
    };
    for_each_unit<SKINNY_WARPS>(
        1, {begin, least(begin + run, product.in)}, cut_sums,
        [&](int) {
            const int column = int(blockIdx.x) * UNIT_WEIGHT_ROWS + lane_id() / 4;
            const int first = int(blockIdx.y) * unit_rows;
            return Unit<T>{weight_row(column), weight_row(column + OCTET), first,
                           least(product.rows - first, unit_rows), column};
        },
        [&](int row) { return reinterpret_cast<const T *>(product.x[row]); },
        [&](const Unit<T> &unit, int row, float low, float high) {
            const auto put = [&](int column, float sum) {
                if (column < product.outs)
                    product.out[blockIdx.z * product.rows + row][column] =
                        product.bias && blockIdx.z == 0 ? sum + to_float(T{product.bias[column]})
                                                        : sum;
            };
            put(unit.column, low);
            put(unit.column + OCTET, high);
        });
}

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    const bool fits =
        is_hopper(device) && !moe_present(&args.offsets) && !moe_present(&args.index) &&
        args.out.dtype == MOE_F32 && skinny_operand(args.x) && skinny_operand(args.w) &&
        args.x.shape[0] <= UINT16_MAX &&
        moe_elements(&args.x) <= MOST_INPUT_READS / ceil_div(args.w.shape[1], UNIT_WEIGHT_ROWS);
    return fits ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    return enqueue_skinny(launch, skinny_product(args.x, args.w, args.bias, args.out),
                          args.x.dtype);
}

} // namespace

moe_status enqueue_skinny(const moe_launch *launch, const SkinnyProduct &product, int32_t dtype) {
    const int column_units = most(ceil_div(product.outs, UNIT_WEIGHT_ROWS), 1);
    int unit_rows = OCTET;
    while (unit_rows < UNIT_ROWS && int64_t(column_units) * ceil_div(product.rows, unit_rows) >
                                        2 * device_of(launch).processors)
        unit_rows *= 2;
    return enqueue(launch, dtype == MOE_BF16 ? skinny_matmul<bf16> : skinny_matmul<f16>,
                   dim3(column_units, most(ceil_div(product.rows, unit_rows), 1), product.runs),
                   SKINNY_WARPS * WARP, 0, product, unit_rows);
}

const moe_kernel sm90_matmul_skinny = {"sm90.skinny", sizeof(moe_matmul_args), accepts, run};

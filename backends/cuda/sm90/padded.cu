/* The GEMM for inputs that its loads cannot address, on padded copies of them. */
#include "gemm_setup.cuh"
#include "portable/products/padding.cuh"

namespace {

void pad_rows(moe_tensor &rows, const moe_tensor &index, Padding &padding) {
    if (moe_present(&rows) && !loadable(rows, index))
        padding.widen(rows);
}

void pad_weight(moe_tensor &w, const moe_tensor &x, const moe_tensor &index, Padding &padding) {
    if (!mappable(as_stored(w)) && repays_copy(w, x, index))
        padding.align(w);
}

template <class Args>
void pad_forward(Args &args, Padding &padding) {
    pad_rows(args.x, args.index, padding);
    pad_weight(args.w, args.x, args.index, padding);
    if (!in_pairs(args.bias))
        padding.widen(args.bias);
}

void pad_backward(moe_matmul_act_grad_args &args, Padding &padding) {
    pad_rows(args.g, args.index, padding);
    pad_weight(args.w, args.g, args.index, padding);
}

/* Only A can be gathered, and if that is dw's contiguous axis, an unaligned dw is stored in short
 * lines, at a third of the speed. So where dw is the larger, that factor is gathered beforehand. */
void pad_factors(moe_matmul_wgrad_args &args, Padding &padding) {
    if (moe_present(&args.dw) && !chunked(as_stored(args.dw))) {
        moe_tensor &factor = args.dw.stride[2] != 1 ? args.g : args.x;
        moe_tensor &index = args.dw.stride[2] != 1 ? args.g_index : args.x_index;
        if (moe_present(&index) && 4 * index.shape[0] * factor.shape[1] < moe_elements(&args.dw))
            padding.gather(factor, index);
    }
    pad_rows(args.g, args.g_index, padding);
    pad_rows(args.x, args.x_index, padding);
}

template <const moe_kernel &GEMM>
int64_t accepts(void *device, const moe_op *op) {
    return GEMM.accepts(device, op);
}

template <const moe_kernel &GEMM>
moe_status run(const moe_launch *launch, const moe_op *op) {
    return GEMM.run(launch, op);
}

template <const moe_kernel &GEMM, class Args, void (*PAD)(Args &, Padding &)>
constexpr moe_kernel padded() {
    return Padded<Args, PAD, accepts<GEMM>, run<GEMM>>::named("sm90.padded");
}

} // namespace

const moe_kernel sm90_matmul_padded = padded<sm90_matmul, moe_matmul_args, pad_forward>();
const moe_kernel sm90_matmul_act_padded =
    padded<sm90_matmul_act, moe_matmul_act_args, pad_forward>();
const moe_kernel sm90_matmul_act_grad_padded =
    padded<sm90_matmul_act_grad, moe_matmul_act_grad_args, pad_backward>();
const moe_kernel sm90_matmul_wgrad_padded =
    padded<sm90_matmul_wgrad, moe_matmul_wgrad_args, pad_factors>();

/* The GEMM for inputs that its loads cannot address, on padded copies of them. */
#include "portable/kernels.h"
#include "portable/products/padding.cuh"
#include "row_factors.cuh"
#include "weight_gradient.cuh"

namespace {

/* Calls pad_others(), and copies A if the GEMM would before or after that. Before, its estimate
 * knows that the copies share a launch; after, it decides whether the GEMM takes the call. */
template <class CopiesA, class PadOthers>
void pad_with(moe_tensor &a, Padding &padding, CopiesA copies_a, PadOthers pad_others) {
    const bool copies = copies_a();
    pad_others();
    if (copies || copies_a())
        padding.widen(a);
}

void pad_weight(moe_tensor &w, Padding &padding) {
    if (!mappable(as_stored(w)))
        padding.align(w);
}

template <class Args>
void pad_forward(Args &args, Padding &padding) {
    const auto copies_x = [&] { return RowFactors::of(padding.device, args).cut.copies_a; };
    pad_with(args.x, padding, copies_x, [&] {
        const bool paired = is_paired(args);
        halves_aligned(args.w, paired) ? pad_weight(args.w, padding) : padding.widen_halves(args.w);
        if (!in_pairs(args.bias, paired))
            paired ? padding.widen_halves(args.bias) : padding.widen(args.bias);
    });
}

void pad_backward(moe_matmul_act_grad_args &args, Padding &padding) {
    const auto copies_g = [&] { return RowFactors::of(padding.device, args).cut.copies_a; };
    pad_with(args.g, padding, copies_g, [&] { pad_weight(args.w, padding); });
}

void pad_factors(moe_matmul_wgrad_args &args, Padding &padding) {
    if (!moe_present(&args.dw))
        return;
    const GradientFactors factors = GradientFactors::of(args);
    const bool g_is_a = &factors.a == &args.g;
    moe_tensor &b = g_is_a ? args.x : args.g, &b_index = g_is_a ? args.x_index : args.g_index;
    const auto copies_a = [&] { return WeightGradient(padding.device, args).cut.copies_a; };
    pad_with(g_is_a ? args.g : args.x, padding, copies_a, [&] {
        if (factors.copied_elements() > 0)
            moe_present(&b_index) ? padding.gather(b, b_index, args.offsets) : padding.align(b);
    });
}

template <const moe_kernel &GEMM, class Arguments>
struct Gemm {
    using Args = Arguments;

    static int64_t accepts(void *device, const moe_op *op) { return GEMM.accepts(device, op); }
    static moe_status run(const moe_launch *launch, const moe_op *op) {
        return GEMM.run(launch, op);
    }
};

template <const moe_kernel &GEMM, class Args, void (*PAD)(Args &, Padding &)>
constexpr moe_kernel padded() {
    return Padded<Gemm<GEMM, Args>, PAD>::named("sm90.padded");
}

/* The GEMM gives no dbias, so the portable kernel follows it, in the same scratch. */
struct WeightAndBias {
    using Args = moe_matmul_wgrad_args;
    static constexpr moe_kernel WEIGHT = padded<sm90_matmul_wgrad, Args, pad_factors>();
    Args weight, bias;

    explicit WeightAndBias(const moe_op *op) : weight(args_of<Args>(op)), bias(weight) {
        weight.dbias = bias.dw = {};
    }

    static int64_t accepts(void *device, const moe_op *op) {
        const WeightAndBias call(op);
        const int64_t bytes = WEIGHT.accepts(device, &call.weight.op);
        return bytes == MOE_DECLINE
                   ? bytes
                   : most(bytes, portable_matmul_wgrad_bias.accepts(device, &call.bias.op));
    }

    static moe_status run(const moe_launch *launch, const moe_op *op) {
        const WeightAndBias call(op);
        const moe_status status = WEIGHT.run(launch, &call.weight.op);
        return status != MOE_OK ? status : portable_matmul_wgrad_bias.run(launch, &call.bias.op);
    }
};

} // namespace

const moe_kernel sm90_matmul_padded = padded<sm90_matmul, moe_matmul_args, pad_forward>();
const moe_kernel sm90_matmul_act_padded =
    padded<sm90_matmul_act, moe_matmul_act_args, pad_forward>();
const moe_kernel sm90_matmul_act_grad_padded =
    padded<sm90_matmul_act_grad, moe_matmul_act_grad_args, pad_backward>();
const moe_kernel sm90_matmul_wgrad_padded = {"sm90.padded", sizeof(moe_matmul_wgrad_args),
                                             WeightAndBias::accepts, WeightAndBias::run};

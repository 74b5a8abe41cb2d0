/* The gradients of a weight and its bias, on either main loop. */
#include <initializer_list>

#include "kernels.h"
#include "products/column_product.cuh"
#include "products/fma_kernels.cuh"
#include "products/padding.cuh"
#include "products/tensor_loop.cuh"

namespace {

using Args = moe_matmul_wgrad_args;

void pad(Args &args, Padding &padding) {
    for (moe_tensor *factor : {&args.g, &args.x})
        if (moe_present(factor) && !loads_in_vectors(*factor))
            padding.widen(*factor);
}

int64_t bias_accepts(void *, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    return moe_elements(&args.dw) == 0 ? bias_gradient_scratch(args) : MOE_DECLINE;
}

moe_status bias_run(const moe_launch *launch, const moe_op *op) {
    return enqueue_bias_gradient(launch, args_of<Args>(op));
}

} // namespace

moe_kernel portable_matmul_wgrad_bias = {"portable.bias", sizeof(Args), bias_accepts, bias_run};
moe_kernel portable_matmul_wgrad_tensor =
    Padded<ColumnKernel<TensorLoops<VectorLoader>>, pad>::named("portable.tensor");
moe_kernel portable_matmul_wgrad_fma = FmaColumnKernel::named("portable.fma");

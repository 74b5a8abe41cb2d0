/* h = w[e] x[r] + bias[e] and a = activation(h), in one kernel on either main loop. */
#include "kernels.h"
#include "products/activate.cuh"
#include "products/fma_kernels.cuh"
#include "products/halves.cuh"
#include "products/tensor_loop.cuh"

namespace {

using Args = Activate::Args;
using Tensor = RowKernel<TensorLoops<VectorLoader>, Activate>;

int64_t tensor_accepts(void *device, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    return halves_aligned(args.w, is_paired(args)) ? Tensor::accepts(device, op) : MOE_DECLINE;
}

} // namespace

moe_kernel portable_matmul_act_tensor = {"portable.tensor", sizeof(Args), tensor_accepts,
                                         Tensor::run};
moe_kernel portable_matmul_act_fma = FmaRowKernel<Activate, &Args::x>::named("portable.fma");

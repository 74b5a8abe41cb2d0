/* da = w[e] g[r], and from it dh, scaled_a and dscale, in one kernel on either main loop. */
#include "kernels.h"
#include "products/differentiate.cuh"
#include "products/fma_kernels.cuh"
#include "products/tensor_loop.cuh"

moe_kernel portable_matmul_act_grad_tensor =
    RowKernel<TensorLoops<VectorLoader>, Differentiate>::named("portable.tensor");
moe_kernel portable_matmul_act_grad_fma =
    FmaRowKernel<Differentiate, &Differentiate::Args::g>::named("portable.fma");

/* h = w[e] x[r] + bias[e] and a = activation(h), in one kernel on either main loop. */
#include "kernels.h"
#include "products/activate.cuh"
#include "products/fma_kernels.cuh"
#include "products/tensor_loop.cuh"

moe_kernel portable_matmul_act_tensor =
    RowKernel<TensorLoops<VectorLoader>, Activate>::named("portable.tensor");
moe_kernel portable_matmul_act_fma =
    FmaRowKernel<Activate, &Activate::Args::x>::named("portable.fma");

/* The part of matmul_wgrad that gives dbias. */
#ifndef MOE_PORTABLE_PRODUCTS_BIAS_GRADIENT_CUH
#define MOE_PORTABLE_PRODUCTS_BIAS_GRADIENT_CUH

#include "runs.cuh"

inline int64_t row_count(const moe_matmul_wgrad_args &args) {
    return row_count(args.g, args.g_index);
}

/* Without dbias, these need no scratch and do nothing. */
int64_t bias_gradient_scratch(const moe_matmul_wgrad_args &args);
moe_status enqueue_bias_gradient(const moe_launch *launch, const moe_matmul_wgrad_args &args);

#endif

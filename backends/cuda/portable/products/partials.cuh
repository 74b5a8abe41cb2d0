/* The second half of a sum that several blocks share. Each has written its part to the scratch, in
 * f32, so that the parts can be added in a fixed order, with no atomics. */
#ifndef MOE_PORTABLE_PRODUCTS_PARTIALS_CUH
#define MOE_PORTABLE_PRODUCTS_PARTIALS_CUH

#include "tile.cuh"

/* Enqueues out[e] = the sum of the partials of expert e's runs, or out[e] += that. `partials` holds
 * a contiguous matrix for each run, shaped like those of `out`, from the kernel just before. */
moe_status add_partials(const moe_launch *launch, const float *partials, const Runs &runs,
                        const Matrices &out, bool accumulate);

/* The rows of a tensor [L,n], each as a matrix of one row. */
inline Matrices vectors_of(const moe_tensor &tensor) {
    const int64_t width = tensor.shape[tensor.rank - 1];
    return matrices_of({tensor.mem, tensor.dtype, 3, {0, 1, width}, {tensor.stride[0], width, 1}});
}

#endif

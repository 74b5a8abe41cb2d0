/* What matmul and matmul_wgrad share. */
#ifndef MOE_OPENCL_PRODUCT_H
#define MOE_OPENCL_PRODUCT_H

#include "launch.h"

/* Whether a weight's contiguous axis is its second last. */
static inline bool is_transposed(const moe_tensor *weights) { return weights->stride[2] != 1; }

/* A matrix as a tensor of rank 3, with a new first or second axis of length 1. */
static inline moe_tensor with_axis(moe_tensor matrix, int axis) {
    moe_tensor matrices = moe_matrices(matrix.mem, matrix.dtype, 1, 1, matrix.shape[1]);
    matrices.shape[1 - axis] = matrix.shape[0];
    matrices.stride[1 - axis] = matrix.stride[0];
    return matrices;
}

static inline bool has_aligned_pieces(const moe_tensor *operand) {
    bool aligned = operand->mem.offset % (PIECE * sizeof(cl_half)) == 0;
    for (int axis = 0; axis < operand->rank; axis++) {
        const int64_t *steps = axis == operand->rank - 1 ? operand->shape : operand->stride;
        aligned = aligned && steps[axis] % PIECE == 0;
    }
    return aligned;
}

/* Whether a device has the family, and the family can read both operands of a product. */
static inline bool family_reads(const opencl_device *device, opencl_family family,
                                const moe_tensor *a, const moe_tensor *b) {
    if (family == FAMILY_MMA && !(has_aligned_pieces(a) && has_aligned_pieces(b)))
        return false;
    const bool on_tensor_cores = family == FAMILY_MMA || family == FAMILY_SHIFTED;
    return device->programs[family].lanes && !(on_tensor_cores && a->dtype == MOE_F32);
}

/* parts.c; see kernels/parts.cl. How many parts to cut each of `units` sums into. */
int64_t count_parts(const opencl_device *device, opencl_family family, int64_t units,
                    int64_t depth);
/* Where the parts of an output of rank 3 go. A single part goes to the output itself, and then
 * sum_parts does nothing. */
moe_tensor take_partials(moe_mem *scratch, const moe_tensor *out, int64_t parts);
moe_status sum_parts(const moe_launch *launch, const moe_tensor *partials, const moe_tensor *out,
                     const moe_tensor *segments, int32_t accumulate);

/* Defines one family's kernel, from an `accepts` and a `run` that take the family. */
#define PRODUCT_KERNEL(operation, name, family)                                                    \
    static int64_t name##_accepts(void *device, const moe_op *op) {                                \
        return accepts(family, device, op);                                                        \
    }                                                                                              \
    static moe_status name##_run(const moe_launch *launch, const moe_op *op) {                     \
        return run(family, launch, op);                                                            \
    }                                                                                              \
    static const moe_kernel name = {#name "." #operation, sizeof(moe_##operation##_args),          \
                                    name##_accepts, name##_run}

#endif

/* What matmul and matmul_wgrad share. */
#ifndef MOE_OPENCL_PRODUCT_H
#define MOE_OPENCL_PRODUCT_H

#include "launch.h"

/* Whether a weight's contiguous axis is its second last. */
static inline bool is_transposed(const moe_tensor *weights) { return weights->stride[2] != 1; }

/* Whether a device has the family, and the family can read both operands of a product. mma takes
 * 16-bit types whose rows are whole aligned pieces. */
static inline bool family_reads(const opencl_device *device, opencl_family family,
                                const moe_tensor *a, const moe_tensor *b) {
    const moe_tensor *operands[] = {a, b};
    bool suits_mma = a->dtype != MOE_F32;
    for (int i = 0; i < 2; i++) {
        const moe_tensor *operand = operands[i];
        suits_mma = suits_mma && operand->mem.offset % (PIECE * sizeof(cl_half)) == 0;
        for (int axis = 0; axis < operand->rank; axis++) {
            const int64_t *steps = axis == operand->rank - 1 ? operand->shape : operand->stride;
            suits_mma = suits_mma && steps[axis] % PIECE == 0;
        }
    }
    return device->programs[family].lanes && (family != FAMILY_MMA || suits_mma);
}

#define FAMILY_FUNCTIONS(family, accepts_name, run_name)                                           \
    static int64_t accepts_name(void *device, const moe_op *op) {                                  \
        return accepts(family, device, op);                                                        \
    }                                                                                              \
    static moe_status run_name(const moe_launch *launch, const moe_op *op) {                       \
        return run(family, launch, op);                                                            \
    }

/* Defines a product's kernel for each family, from an `accepts` and a `run` that take the family.
 */
#define PRODUCT_KERNELS(kernels, operation, args_type)                                             \
    FAMILY_FUNCTIONS(FAMILY_MMA, mma_accepts, mma_run)                                             \
    FAMILY_FUNCTIONS(FAMILY_TILED, tiled_accepts, tiled_run)                                       \
    FAMILY_FUNCTIONS(FAMILY_VECTOR, vector_accepts, vector_run)                                    \
    const moe_kernel kernels[FAMILY_COUNT] = {                                                     \
        [FAMILY_MMA] = {"mma." operation, sizeof(args_type), mma_accepts, mma_run},                \
        [FAMILY_TILED] = {"tiled." operation, sizeof(args_type), tiled_accepts, tiled_run},        \
        [FAMILY_VECTOR] = {"vector." operation, sizeof(args_type), vector_accepts, vector_run}}

#endif

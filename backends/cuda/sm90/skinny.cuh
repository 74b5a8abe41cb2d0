/* A dense product with few rows and an f32 result, such as a router's logits. */
#ifndef MOE_SM90_SKINNY_CUH
#define MOE_SM90_SKINNY_CUH

#include "boxes.cuh"
#include "hopper.cuh"
#include "portable/elements.cuh"

/* A block loads this much of k at once. */
constexpr int SKINNY_RUN = 1024;

/* It may be cut along k into runs, whose sums go one after the other. It also zeroes the counters
 * of the kernel after it. */
struct SkinnyProduct {
    Rows<const uint16_t> x, w;
    const uint16_t *bias;
    Rows<float> out;
    int rows, in, outs;
    int runs = 1;
    uint32_t *counters;
    int counter_count;
};

inline SkinnyProduct skinny_product(const moe_tensor &x, const moe_tensor &w,
                                    const moe_tensor &bias, const moe_tensor &out) {
    return {rows_of<const uint16_t>(x),
            {data_of<const uint16_t>(w), w.stride[w.rank - 2]},
            data_of<const uint16_t>(bias),
            rows_of<float>(out),
            int(x.shape[0]),
            int(x.shape[1]),
            int(w.shape[w.rank - 2])};
}

/* Whether a tensor's rows can be an operand. */
inline bool skinny_operand(const moe_tensor &tensor) {
    return is_16_bit(tensor) && tensor.stride[tensor.rank - 1] == 1 &&
           tensor.shape[tensor.rank - 1] % CHUNK == 0 && rows_aligned(tensor, VECTOR_BYTES);
}

moe_status enqueue_skinny(const moe_launch *launch, const SkinnyProduct &product, int32_t dtype);

#endif

/* Toy experts, whose answers are whole numbers. Gate and up are both x and the function is relu, so
 * expert e gives (e + 1) x^2, with a slope of 2 (e + 1) x. */
#ifndef MOE_TEST_TOY_H
#define MOE_TEST_TOY_H

#include "suite.h"

static inline moe_params toy_params(form shape, int64_t experts) {
    const int64_t width = shape.width;
    const moe_params params = {.w1 = FILL(matrices(shape.dtype, experts, 2 * width, width), 0),
                               .w2 = FILL(matrices(shape.dtype, experts, width, width), 0)};
    for (int64_t expert = 0; expert < experts; expert++)
        for (int64_t i = 0; i < width; i++) {
            set(slice(params.w1, expert, 1), i * width + i, 1);
            set(slice(params.w1, expert, 1), (width + i) * width + i, 1);
            set(slice(params.w2, expert, 1), i * width + i, (double)expert + 1);
        }
    return params;
}

/* Inference on x = 1. */
static inline moe_experts_args toy_experts(form shape, int64_t experts, moe_tensor ids) {
    return (moe_experts_args){OP(EXPERTS),
                              .activation = {.function = MOE_RELU},
                              .x = FILL(matrix(shape.dtype, ids.shape[0], shape.width), 1),
                              .ids = ids,
                              .params = toy_params(shape, experts),
                              .out = matrix(shape.dtype, ids.shape[0], shape.width)};
}

#endif

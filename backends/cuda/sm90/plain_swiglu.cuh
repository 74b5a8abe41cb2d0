/* SwiGLU without options, which most models use, in 60% of the instructions. */
#ifndef MOE_SM90_PLAIN_SWIGLU_CUH
#define MOE_SM90_PLAIN_SWIGLU_CUH

#include "portable/activation.cuh"

struct PlainSwiglu {
    __host__ __device__ static bool serves(const moe_activation &options) {
        return options.function == MOE_SILU && options.alpha == 1 && options.beta == 0 &&
               isinf(options.limit);
    }

    DEVICE float value(float g, float u) const { return gradient(g, u, 0.0f).a; }

    DEVICE ActivationGradient gradient(float g, float u, float da) const {
        const Point f = gated_by_sigmoid<true>(g, 0.5f * g, 0.5f);
        return {f.value * u, da * u * f.slope, da * f.value};
    }
};

#endif

/* A token's scores p, from its logits. */
#ifndef MOE_PORTABLE_SCORES_CUH
#define MOE_PORTABLE_SCORES_CUH

#include <math.h>

#include "elements.cuh"
#include "warp.cuh"

constexpr float RENORMALIZE_EPSILON = 1e-20f;

/* One token's row of logits, as a function of the expert. */
struct TokenLogits {
    AnyFloats logits;
    int token;

    DEVICE float operator()(int expert) const { return logits.get(token, expert); }
};

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

DEVICE float sqrt_softplus(float x) { return sqrtf(fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)))); }

/* A term of softmax's denominator. Those that fast_exp2 gets least right count for the least. */
DEVICE float softmax_term(float logit, float peak) {
    constexpr float LOG2_E = 1.44269504f;
    return fast_exp2((logit - peak) * LOG2_E);
}

struct Scores {
    int32_t kind;      /* a moe_score */
    float peak, share; /* for softmax: the largest logit, and its score */

    DEVICE float operator()(float logit) const {
        if (kind == MOE_SOFTMAX)
            return expf(logit - peak) * share;
        return kind == MOE_SIGMOID ? sigmoid(logit) : sqrt_softplus(logit);
    }

    /* The max changes no score. It stops a fused multiply-add from skipping the score's rounding.
     */
    DEVICE float biased(float logit, float bias) const {
        return max_or_nan((*this)(logit), 0.0f) + bias;
    }
};

/* The whole warp calls this; each aligned run of `lanes` lanes reads one token's logits. */
template <class Logits>
DEVICE Scores scores_of(int32_t kind, Logits logit, int experts, int lanes) {
    if (kind != MOE_SOFTMAX)
        return {kind, 0.0f, 1.0f};
    const int lane = lane_id() & (lanes - 1);
    float peak = -INFINITY, sum = 0.0f;
#pragma unroll 4
    for (int expert = lane; expert < experts; expert += lanes)
        peak = fmaxf(peak, logit(expert));
    peak = warp_largest(peak, lanes);
#pragma unroll 4
    for (int expert = lane; expert < experts; expert += lanes)
        sum += softmax_term(logit(expert), peak);
    return {kind, peak, 1.0f / warp_sum(sum, lanes)};
}

#endif

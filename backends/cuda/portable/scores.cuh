/* A token's scores p, from its logits. */
#ifndef MOE_PORTABLE_SCORES_CUH
#define MOE_PORTABLE_SCORES_CUH

#include <float.h>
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

/* Consecutive logits that come in one access, where they are aligned. */
constexpr int LOGIT_RUN = 4;

inline bool runs_aligned(const moe_tensor &tensor) {
    return !moe_present(&tensor) || rows_aligned(tensor, LOGIT_RUN * moe_dtype_bytes(tensor.dtype));
}

/* What a lane loads before it uses any: runs `step` apart, while they start below `end`. */
struct LogitBatch {
    static constexpr int RUNS = 4;
    int first, step, end;

    DEVICE int start(int run) const { return first + run * step; }
    DEVICE bool has(int run) const { return run * step < end - first; }

    /* Calls visit(batch) for this batch and those that follow it. */
    template <int COUNT = RUNS, class Visit>
    DEVICE void onwards(Visit visit) const {
#pragma unroll 1
        for (LogitBatch batch = *this; batch.first < end; batch.first += COUNT * step)
            visit(batch);
    }

    /* Runs of one logit, from any function of the expert. Absent ones are -inf. */
    template <class Logits, int N>
    DEVICE void load(Logits logit, float (&values)[N]) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float nearest = logit(least(start(i), end - 1));
            values[i] = has(i) ? nearest : -INFINITY;
        }
    }

    template <int N>
    DEVICE void load(TokenLogits logit, float (&values)[N]) const {
        logit.logits.get_runs<1>(logit.token, *this, -INFINITY, values);
    }
};

/* The scores are good to two or three units in the last place. The exact division, square root and
 * logarithm all branch, which would keep a lane from working on several scores at once. */
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }

DEVICE float sqrt_softplus(float x) {
    /* log(1 + t) = 2 atanh(s), whose series in s, at most 1/3, needs eight terms. */
    const float t = expf(-fabsf(x)), s = __fdividef(t, 2.0f + t);
    float series = 0.0f;
#pragma unroll
    for (int power = 15; power > 0; power -= 2)
        series = fmaf(series, s * s, 2.0f / float(power));
    const float softplus = fmaf(series, s, fmaxf(x, 0.0f));
    return softplus == 0.0f || softplus == INFINITY ? softplus : softplus * rsqrtf(softplus);
}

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

    /* Sooner for sigmoid, and as close, but not relative to a tiny score. */
    DEVICE float for_key(float logit) const {
        return kind == MOE_SIGMOID ? __fdividef(1.0f, 1.0f + softmax_term(0.0f, logit))
                                   : (*this)(logit);
    }

    /* Turns logits into score + bias. The max changes no score: it keeps a fused multiply-add from
     * skipping the score's rounding. */
    template <int N>
    DEVICE void to_keys(float (&values)[N], const float (&bias)[N]) const {
        const auto convert = [&](int32_t known_kind) {
#pragma unroll
            for (int i = 0; i < N; i++)
                values[i] =
                    max_or_nan(Scores{known_kind, peak, share}.for_key(values[i]), 0.0f) + bias[i];
        };
        if (kind == MOE_SOFTMAX)
            convert(MOE_SOFTMAX);
        else if (kind == MOE_SIGMOID)
            convert(MOE_SIGMOID);
        else
            convert(MOE_SQRT_SOFTPLUS);
    }
};

/* For the whole warp; each aligned run of `lanes` lanes has one token. scan(visit) must call
 * visit(an array of logits) until it has shown all of this lane's. */
template <class Scan>
DEVICE Scores scores_of(int32_t kind, int lanes, Scan scan) {
    if (kind != MOE_SOFTMAX)
        return {kind, 0.0f, 1.0f};
    float peak = -FLT_MAX, sum = 0.0f;
    scan([&](const auto &logits) {
        const float earlier = peak;
#pragma unroll
        for (float logit : logits)
            peak = fmaxf(peak, logit);
        sum *= softmax_term(earlier, peak);
#pragma unroll
        for (float logit : logits)
            sum += softmax_term(logit, peak);
    });
    const float highest = warp_largest(peak, lanes);
    return {kind, highest, __fdividef(1.0f, warp_sum(sum * softmax_term(peak, highest), lanes))};
}

#endif

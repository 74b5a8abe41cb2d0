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

/* The logits that a lane loads before it uses any. */
constexpr int SCORE_BATCH = 4;

/* read(first), read(first + step) and so on, with the last repeated from `end` on. */
template <class Read>
DEVICE void load_batch(Read read, int first, int step, int end, float (&values)[SCORE_BATCH]) {
#pragma unroll
    for (int i = 0; i < SCORE_BATCH; i++)
        values[i] = read(least(first + i * step, end - 1));
}

/* With the dtype known inside the batch, nothing comes between its loads. */
DEVICE void load_batch(TokenLogits logit, int first, int step, int end,
                       float (&values)[SCORE_BATCH]) {
    const auto load = [&](auto *data) {
        const auto *row = data + logit.token * logit.logits.stride;
        load_batch([&](int expert) { return to_float(row[expert]); }, first, step, end, values);
    };
    if (logit.logits.dtype == MOE_F32)
        load(static_cast<float *>(logit.logits.data));
    else if (logit.logits.dtype == MOE_BF16)
        load(static_cast<bf16 *>(logit.logits.data));
    else
        load(static_cast<f16 *>(logit.logits.data));
}

/* Calls visit(expert, its logit) for every `step`-th expert from `first` up to `end`. */
template <class Logits, class Visit>
DEVICE void for_each_logit(Logits logit, int first, int step, int end, Visit visit) {
#pragma unroll 1
    for (; first < end; first += SCORE_BATCH * step) {
        float logits[SCORE_BATCH];
        load_batch(logit, first, step, end, logits);
#pragma unroll
        for (int i = 0; i < SCORE_BATCH; i++)
            if (first + i * step < end)
                visit(first + i * step, logits[i]);
    }
}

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

    /* Turns logits into score + bias. The max changes no score: it keeps a fused multiply-add from
     * skipping the score's rounding. */
    template <int N>
    DEVICE void to_keys(float (&values)[N], const float (&bias)[N]) const {
        const auto convert = [&](int32_t known_kind) {
#pragma unroll
            for (int i = 0; i < N; i++)
                values[i] = max_or_nan(Scores{known_kind, peak, share}(values[i]), 0.0f) + bias[i];
        };
        if (kind == MOE_SOFTMAX)
            convert(MOE_SOFTMAX);
        else if (kind == MOE_SIGMOID)
            convert(MOE_SIGMOID);
        else
            convert(MOE_SQRT_SOFTPLUS);
    }
};

/* The whole warp calls this; each aligned run of `lanes` lanes reads one token's logits. */
template <class Logits>
DEVICE Scores scores_of(int32_t kind, Logits logit, int experts, int lanes) {
    if (kind != MOE_SOFTMAX)
        return {kind, 0.0f, 1.0f};
    const int lane = lane_id() & (lanes - 1);
    float peak = -INFINITY, sum = 0.0f;
    for_each_logit(logit, lane, lanes, experts, [&](int, float x) { peak = fmaxf(peak, x); });
    peak = warp_largest(peak, lanes);
    for_each_logit(logit, lane, lanes, experts,
                   [&](int, float x) { sum += softmax_term(x, peak); });
    return {kind, peak, __fdividef(1.0f, warp_sum(sum, lanes))};
}

#endif

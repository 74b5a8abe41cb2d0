/* A token's scores p, from its logits. */
#ifndef MOE_PORTABLE_ROUTING_SCORES_CUH
#define MOE_PORTABLE_ROUTING_SCORES_CUH

#include <float.h>
#include <math.h>

#include "../elements.cuh"
#include "../warp.cuh"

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

/* One logit, or an aligned run. */
template <int N>
struct alignas(N * sizeof(float)) Floats {
    float values[N];

    struct Whole {
        int first = 0, step = 0;
        DEVICE bool has(int) const { return true; }
    };

    template <class T>
    DEVICE static Floats load(const T *from) {
        Floats run;
        get_runs<N>(from, Whole(), 0.0f, run.values);
        return run;
    }

    template <class T>
    DEVICE void store(T *to) const {
        set_runs<N>(to, Whole(), values);
    }
};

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
DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + expf(-x)); }

/* From t = exp(-|x|). log(1 + t) = 2 atanh(s), whose series in s, at most 1/3, needs eight terms.
 */
DEVICE float softplus(float x, float t) {
    const float s = t * fast_reciprocal(2.0f + t);
    float series = 2.0f / 15;
#pragma unroll
    for (int power = 13; power > 0; power -= 2)
        series = fmaf(series, s * s, 2.0f / float(power));
    return fmaf(series, s, fmaxf(x, 0.0f));
}

DEVICE float sqrt_softplus(float x) {
    const float square = softplus(x, expf(-fabsf(x)));
    return square == 0.0f || square == INFINITY ? square : square * rsqrtf(square);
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

    /* Sooner, and as close, but not relative to a tiny score. */
    DEVICE float for_key(float logit) const {
        if (kind == MOE_SOFTMAX)
            return (*this)(logit);
        return kind == MOE_SIGMOID ? fast_reciprocal(1.0f + softmax_term(0.0f, logit))
                                   : fast_sqrt(softplus(logit, softmax_term(0.0f, fabsf(logit))));
    }

    /* Calls body(these scores), so that no branch comes between several of them. */
    template <class Body>
    DEVICE void with_known_kind(Body body) const {
        if (kind == MOE_SOFTMAX)
            body(Scores{MOE_SOFTMAX, peak, share});
        else if (kind == MOE_SIGMOID)
            body(Scores{MOE_SIGMOID, peak, share});
        else
            body(Scores{MOE_SQRT_SOFTPLUS, peak, share});
    }

    /* Turns logits into score + bias. The max changes no score: it keeps a fused multiply-add from
     * skipping the rounding of softmax's product. */
    template <int N>
    DEVICE void to_keys(float (&values)[N], const float (&bias)[N]) const {
        with_known_kind([&](Scores known) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                const float score = known.for_key(values[i]);
                values[i] = (known.kind == MOE_SOFTMAX ? max_or_nan(score, 0.0f) : score) + bias[i];
            }
        });
    }
};

/* Softmax's denominator over some logits, in units of the largest one's term. */
struct Denominator {
    float peak, sum;

    DEVICE static Denominator empty() { return {-FLT_MAX, 0.0f}; }

    template <int N>
    DEVICE void add(const float (&logits)[N]) {
        const float earlier = peak;
#pragma unroll
        for (float logit : logits)
            peak = fmaxf(peak, logit);
        sum *= softmax_term(earlier, peak);
#pragma unroll
        for (float logit : logits)
            sum += softmax_term(logit, peak);
    }

    /* For the whole warp: that of each aligned run of `lanes` lanes. */
    DEVICE Denominator across(int lanes) const {
        const float highest = warp_largest(peak, lanes);
        return {highest, warp_sum(sum * softmax_term(peak, highest), lanes)};
    }

    DEVICE Scores scores() const { return {MOE_SOFTMAX, peak, fast_reciprocal(sum)}; }
};

/* Of a lane's logits. */
template <class Logits>
DEVICE Denominator denominator_of(Logits logit, LogitBatch experts) {
    Denominator own = Denominator::empty();
    experts.onwards([&](LogitBatch batch) {
        float logits[LogitBatch::RUNS];
        batch.load(logit, logits);
        own.add(logits);
    });
    return own;
}

#endif

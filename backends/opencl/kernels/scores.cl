/* The routers' scores. They are computed in double where the device has it, and rounded once, so
 * that a biased key has the same bits as on other backends and near ties fall the same way. */

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double precise;
#else
typedef float precise;
#endif

REDUCTION(team_precise_sum, precise, PLUS)

enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS }; /* moe_score */
enum { GROUP_MAX, GROUP_TOP2 };           /* moe_group_score */

typedef struct {
    int top_k, score, renormalize;
    float scale;
    int groups, keep_groups, group_score, replay;
} Routing; /* moe_routing */

#define RENORMALIZE_EPSILON 1e-20f

/* What it takes to score any expert of one token. */
typedef struct {
    Tensor logits;
    int token, kind;
    precise largest, sum; /* of a softmax */
} Scores;

/* Those past the last expert read as -inf. */
INLINE float8 load_logits(Tensor logits, int token, int column) {
    const int8 experts = column + (int8)(0, 1, 2, 3, 4, 5, 6, 7);
    return experts < logits.columns ? load_piece(logits, token, column) : (float8)(-INFINITY);
}

/* Only keys need every term of a softmax's sum to be precise. */
INLINE Scores prepare_scores(Team team, Tensor logits, int token, int kind, bool for_keys) {
    Tensor terms = logits;
    terms.columns = kind == SOFTMAX ? logits.columns : 0;
    float largest = -INFINITY;
    EACH_PIECE(team, column, terms) {
        const float8 piece = load_logits(logits, token, column);
        const float4 four = fmax(piece.lo, piece.hi);
        largest = fmax(largest, fmax(fmax(four.x, four.y), fmax(four.z, four.w)));
    }
    largest = team_largest(team, largest);
    precise sum = 0;
    if (for_keys) {
        EACH_IN(team, expert, terms.columns) {
            sum += exp((precise)load(logits, token, expert) - largest);
        }
    } else {
        EACH_PIECE(team, column, terms) {
            sum += sum_of(exp(load_logits(logits, token, column) - largest));
        }
    }
    const Scores scores = {logits, token, kind, largest, team_precise_sum(team, sum)};
    return scores;
}

/* sigmoid(logit), given exp(-|logit|). */
INLINE precise sigmoid_from(precise logit, precise small) {
    return (logit < 0 ? small : 1) / (1 + small);
}

typedef struct {
    precise p;
    precise slope; /* dp/dlogit; for a softmax, with the sum held still */
} Score;

INLINE Score score_of(Scores scores, int expert) {
    const precise logit = load(scores.logits, scores.token, expert);
    const precise power = exp(scores.kind == SOFTMAX ? logit - scores.largest : -fabs(logit));
    Score score;
    if (scores.kind == SOFTMAX) {
        score.p = score.slope = power / scores.sum;
    } else if (scores.kind == SIGMOID) {
        score.p = sigmoid_from(logit, power);
        score.slope = score.p * sigmoid_from(-logit, power);
    } else {
        score.p = sqrt((logit > 0 ? logit : 0) + log1p(power));
        score.slope = score.p == 0 ? 0 : sigmoid_from(logit, power) / (2 * score.p);
    }
    return score;
}

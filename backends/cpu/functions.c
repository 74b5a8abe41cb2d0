#include "functions.h"

#include "elements.h"

#include <math.h>

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double softplus(double x) { return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x)); }

static void softmax(double *values, int64_t count) {
    double largest = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, values[i]);
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        values[i] = exp(values[i] - largest);
        sum += values[i];
    }
    for (int64_t i = 0; i < count; i++)
        values[i] /= sum;
}

void load_scores(int32_t score, const moe_tensor *logits, int64_t token, double *p) {
    const int64_t experts = logits->shape[1];
    load_run(logits, token, (span){0, experts}, p, 1);
    if (score == MOE_SOFTMAX) {
        softmax(p, experts);
        return;
    }
    for (int64_t expert = 0; expert < experts; expert++)
        p[expert] = score == MOE_SIGMOID ? sigmoid(p[expert]) : sqrt(softplus(p[expert]));
}

double score_slope(int32_t score, double logit) {
    if (score == MOE_SIGMOID)
        return sigmoid(logit) * sigmoid(-logit);
    const double p = sqrt(softplus(logit));
    return p == 0 ? 0 : sigmoid(logit) / (2 * p);
}

typedef struct point {
    double value, slope;
} point;

/* silu and both gelus are x times a function that rises from 0 to 1. */
static point times_x(double x, double rise, double rise_slope) {
    return (point){x * rise, rise + x * rise_slope};
}

static point evaluate(const moe_activation *activation, double x) {
    switch (activation->function) {
    case MOE_SILU: {
        const double rise = sigmoid(activation->alpha * x);
        return times_x(x, rise, activation->alpha * rise * (1 - rise));
    }
    case MOE_GELU:
        return times_x(x, erfc(-x / M_SQRT2) / 2, exp(-x * x / 2) / sqrt(2 * M_PI));
    case MOE_GELU_TANH: {
        const double linear = sqrt(2 / M_PI);
        const double cubic = linear * 0.044715;
        const double t = tanh(linear * x + cubic * x * x * x);
        return times_x(x, (1 + t) / 2, (1 - t * t) / 2 * (linear + 3 * cubic * x * x));
    }
    case MOE_RELU:
        return x <= 0 ? (point){0, 0} : (point){x, 1};
    default: /* MOE_RELU2 */
        return x <= 0 ? (point){0, 0} : (point){x * x, 2 * x};
    }
}

activated activate(const moe_activation *activation, const moe_tensor *h, int64_t row,
                   int64_t column) {
    if (activation->gate_layout == MOE_GATE_NONE) {
        const point f = evaluate(activation, load(h, cell(h, row, column)));
        return (activated){.value = f.value, .by_gate = f.slope, .gate_at = column};
    }
    const bool interleaved = activation->gate_layout == MOE_GATE_INTERLEAVED;
    const int64_t gate_at = interleaved ? 2 * column : column;
    const int64_t up_at = interleaved ? gate_at + 1 : gate_at + h->shape[1] / 2;
    const double gate = load(h, cell(h, row, gate_at));
    const double up = load(h, cell(h, row, up_at));

    const double limit = activation->limit;
    const bool gate_clamped = gate > limit;
    const bool up_clamped = fabs(up) > limit;
    const point f = evaluate(activation, gate_clamped ? limit : gate);
    const double factor = (up_clamped ? copysign(limit, up) : up) + activation->beta;
    return (activated){.value = f.value * factor,
                       .by_gate = gate_clamped ? 0 : f.slope * factor,
                       .by_up = up_clamped ? 0 : f.value,
                       .gate_at = gate_at,
                       .up_at = up_at};
}

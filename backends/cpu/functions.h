/* The routers' scores and the experts' activations, with their derivatives. */
#ifndef MOE_CPU_FUNCTIONS_H
#define MOE_CPU_FUNCTIONS_H

#include <moe/ops.h>

/* The scores p[E] of one token. */
void load_scores(int32_t score, const moe_tensor *logits, int64_t token, double *p);

/* dp/dlogit for the scores that depend on one logit each: all but softmax. */
double score_slope(int32_t score, double logit);

/* What renormalization adds to its divisor. */
#define RENORMALIZE_EPSILON 1e-20

/* One element of the activation, and where in h it comes from. Without a gate, `gate_at` is the
 * place of the only input. */
typedef struct activated {
    double value;
    double by_gate, by_up; /* the partial derivatives */
    int64_t gate_at, up_at;
} activated;

activated activate(const moe_activation *activation, const moe_tensor *h, int64_t row,
                   int64_t column);

#endif

/* The gradient of route: from the weights to the scores p, and from those to the logits. */
#include "elements.h"
#include "functions.h"
#include "indices.h"
#include "reference.h"

/* The chosen scores, up to a factor that renormalization removes. */
static void scores_from_weights(const moe_launch *launch, const moe_route_grad_args *args,
                                span slots, double *p) {
    const int64_t experts = args->dlogits.shape[1];
    for (int64_t expert = 0; expert < experts; expert++)
        p[expert] = 0;
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        const int64_t id = lookup_expert(launch, &args->ids, slot, experts);
        if (id >= 0)
            p[id] = load(&args->weights, slot) / args->routing.scale;
    }
}

/* With renormalization, weight[s] = scale * p[s] / divisor and every p[s] is part of the divisor.
 * Returns whether the token has any route. */
static bool score_gradient(const moe_launch *launch, const moe_route_grad_args *args, span slots,
                           const double *p, double *dp) {
    const int64_t experts = args->dlogits.shape[1];
    for (int64_t expert = 0; expert < experts; expert++)
        dp[expert] = 0;

    bool routed = false;
    double sum = 0;
    double weighted_sum = 0;
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        const int64_t id = lookup_expert(launch, &args->ids, slot, experts);
        if (id < 0)
            continue;
        routed = true;
        sum += p[id];
        weighted_sum += p[id] * load(&args->dweights, slot);
    }
    const double divisor = args->routing.renormalize ? sum + RENORMALIZE_EPSILON : 1;
    const double through_divisor = args->routing.renormalize ? weighted_sum / divisor : 0;
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        const int64_t id = lookup_expert(launch, &args->ids, slot, experts);
        if (id >= 0)
            dp[id] +=
                args->routing.scale * (load(&args->dweights, slot) - through_divisor) / divisor;
    }
    return routed;
}

/* Turns dp into the gradient of the logits, in place. */
static void logit_gradient(const moe_route_grad_args *args, int64_t token, const double *p,
                           double *dp) {
    const int64_t experts = args->dlogits.shape[1];
    if (args->routing.score == MOE_SOFTMAX) {
        double mean = 0;
        for (int64_t expert = 0; expert < experts; expert++)
            mean += p[expert] * dp[expert];
        for (int64_t expert = 0; expert < experts; expert++)
            dp[expert] = p[expert] * (dp[expert] - mean);
        return;
    }
    for (int64_t expert = 0; expert < experts; expert++)
        if (dp[expert] != 0) /* the logit of an expert that was not chosen may be NaN */
            dp[expert] *= score_slope(args->routing.score,
                                      load(&args->logits, cell(&args->logits, token, expert)));
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    const moe_route_grad_args *args = (const moe_route_grad_args *)op;
    return 2 * args->dlogits.shape[1] * (int64_t)sizeof(double);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_route_grad_args *args = (const moe_route_grad_args *)op;
    const int64_t experts = args->dlogits.shape[1];
    const int64_t top_k = args->ids.shape[1];
    double *p = moe_address(launch->scratch);
    double *gradient = p + experts;

    for (int64_t token = 0; token < args->dlogits.shape[0]; token++) {
        const span slots = {token * top_k, (token + 1) * top_k};
        if (moe_present(&args->logits))
            load_scores(args->routing.score, &args->logits, token, p);
        else
            scores_from_weights(launch, args, slots, p);
        if (score_gradient(launch, args, slots, p, gradient))
            logit_gradient(args, token, p, gradient);
        for (int64_t expert = 0; expert < experts; expert++)
            store(&args->dlogits, cell(&args->dlogits, token, expert),
                  load_or(&args->add, cell(&args->add, token, expert), 0) + gradient[expert]);
    }
    return MOE_OK;
}

const moe_kernel cpu_route_grad = {"reference", sizeof(moe_route_grad_args), accepts, run};

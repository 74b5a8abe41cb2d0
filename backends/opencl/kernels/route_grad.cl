/* The gradient of route; a unit is a token. Each expert looks through the token's slots for itself,
 * so repeated ids add up in slot order. */

/* What all the slots of a token have in common. */
typedef struct {
    precise gain;    /* dp = gain * (dweight - through) */
    precise through; /* the part of every gradient that passes through the divisor */
    precise mean;    /* the sum of p * dp, which a softmax takes from every expert */
    bool routed;
} Totals;

INLINE Totals slot_totals(Team team, Scores scores, Tensor ids, Tensor dweights, Routing routing) {
    precise sum = 0, weighted = 0;
    float routes = 0;
    for (int k = LANE; k < ids.columns; k += LANES) {
        const int slot = scores.token * ids.columns + k;
        const int id = lookup_expert(ids, slot, scores.logits.columns);
        if (id >= 0) {
            const precise p = score_of(scores, id).p;
            sum += p;
            weighted += p * floats(dweights, 0)[slot];
            routes++;
        }
    }
    sum = team_precise_sum(team, sum);
    weighted = team_precise_sum(team, weighted);
    const precise divisor = routing.renormalize ? sum + RENORMALIZE_EPSILON : 1;
    const precise gain = routing.scale / divisor;
    const precise through = routing.renormalize ? weighted / divisor : 0;
    const precise mean = gain * (routing.renormalize ? through * RENORMALIZE_EPSILON : weighted);
    const Totals totals = {gain, through, mean, team_sum(team, routes) > 0};
    return totals;
}

INLINE float logit_gradient(Scores scores, Totals totals, Tensor ids, Tensor dweights, int expert) {
    precise dp = 0;
    for (int k = 0; k < ids.columns; k++)
        if (load_int(ids, scores.token * ids.columns + k) == expert)
            dp += totals.gain * (floats(dweights, scores.token)[k] - totals.through);
    const bool softmax = scores.kind == SOFTMAX;
    if (softmax ? !totals.routed : dp == 0) /* a logit that played no part may be NaN */
        return 0;
    return score_of(scores, expert).slope * (softmax ? dp - totals.mean : dp);
}

KERNEL(LANES)
route_grad(LAUNCH, TENSOR(logits), TENSOR(ids), TENSOR(dweights), TENSOR(add), TENSOR(dlogits),
           Routing routing) {
    OPEN(logits);
    OPEN(ids);
    OPEN(dweights);
    OPEN(add);
    OPEN(dlogits);
    TEAM(team);
    EACH_UNIT(token) {
        const Scores scores = prepare_scores(team, logits, token, routing.score);
        const Totals totals = slot_totals(team, scores, ids, dweights, routing);
        for (int expert = LANE; expert < logits.columns; expert += LANES) {
            const float sum = logit_gradient(scores, totals, ids, dweights, expert) +
                              (present(add) ? floats(add, token)[expert] : 0);
            if (dlogits.type == F32)
                floats(dlogits, token)[expert] = sum;
            else
                *address(dlogits, token, expert) = as_ushort16(narrow(sum, dlogits.type)).s0;
        }
    }
}

/* The gradient of route; a unit is a token. Every expert gets the gradient of one that was not
 * chosen, and then the chosen ones get their own. Repeated ids add up in slot order. */

/* What all the slots of a token have in common. */
typedef struct {
    precise gain;    /* dp = gain * (dweight - through) */
    precise through; /* the part of every gradient that passes through the divisor */
    precise mean;    /* the sum of p * dp, which a softmax takes from every expert */
    bool routed;
} Totals;

/* `weights`, if present, stand in for the logits. */
INLINE Totals slot_totals(Team team, Scores scores, Tensor ids, Tensor weights, Tensor dweights,
                          int experts, Routing routing) {
    precise sum = 0, weighted = 0;
    float routes = 0;
    for (int k = LANE; k < ids.columns; k += LANES) {
        const int slot = scores.token * ids.columns + k;
        const int id = lookup_expert(ids, slot, experts);
        if (id >= 0) {
            const precise p = present(weights) ? floats(weights, 0)[slot] / (precise)routing.scale
                                               : score_of(scores, id).p;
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

/* The gradient of the score that slot k chose, from all slots with its id. False if an earlier slot
 * has that id too. */
INLINE bool score_gradient(Totals totals, Tensor ids, Tensor dweights, int token, int k,
                           precise *dp) {
    const int first = token * ids.columns;
    const long id = load_int(ids, first + k);
    bool earliest = true;
    *dp = 0;
    for (int other = 0; other < ids.columns; other++)
        if (load_int(ids, first + other) == id) {
            earliest &= other >= k;
            *dp += totals.gain * (floats(dweights, token)[other] - totals.through);
        }
    return earliest;
}

/* `p` is the expert's score, for use without logits. */
INLINE void store_gradient(Scores scores, Totals totals, Tensor add, Tensor dlogits, int expert,
                           precise p, precise dp) {
    const bool softmax = scores.kind == SOFTMAX;
    float sum = 0;
    if (!present(scores.logits))
        sum = p * dp;
    else if (softmax ? totals.routed : dp != 0) /* a logit that played no part may be NaN */
        sum = score_of(scores, expert).slope * (softmax ? dp - totals.mean : dp);
    sum += present(add) ? floats(add, scores.token)[expert] : 0;
    if (dlogits.type == F32)
        floats(dlogits, scores.token)[expert] = sum;
    else
        *address(dlogits, scores.token, expert) = as_ushort16(narrow(sum, dlogits.type)).s0;
}

KERNEL(LANES)
route_grad(LAUNCH, TENSOR(logits), TENSOR(ids), TENSOR(dweights), TENSOR(add), TENSOR(dlogits),
           TENSOR(weights), Routing routing) {
    OPEN(logits);
    OPEN(ids);
    OPEN(dweights);
    OPEN(add);
    OPEN(dlogits);
    OPEN(weights);
    TEAM(team);
    EACH_UNIT(token) {
        const Scores scores = prepare_scores(team, logits, token, routing.score);
        const Totals totals =
            slot_totals(team, scores, ids, weights, dweights, dlogits.columns, routing);
        for (int expert = LANE; expert < dlogits.columns; expert += LANES)
            store_gradient(scores, totals, add, dlogits, expert, 0, 0);
        team_sync();
        for (int k = LANE; k < ids.columns; k += LANES) {
            const int expert = lookup_expert(ids, token * ids.columns + k, dlogits.columns);
            precise dp;
            if (expert >= 0 && score_gradient(totals, ids, dweights, token, k, &dp))
                store_gradient(scores, totals, add, dlogits, expert,
                               factor_at(weights, token * ids.columns + k) / routing.scale, dp);
        }
    }
}

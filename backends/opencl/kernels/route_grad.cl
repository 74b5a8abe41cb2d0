/* The gradient of route; a unit is a token. Every expert gets the gradient of one that was not
 * chosen, and then the chosen ones get their own. Repeated ids add up in slot order: a slot looks
 * for them within its window of SLOT_WINDOW slots, and `sums` carries each expert's share from one
 * window to the next. */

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
    EACH_IN(team, k, ids.columns) {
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

/* The gradient of the score that slot k chose, from all slots of the window with its id. False if
 * an earlier slot has that id too. */
INLINE bool score_gradient(Totals totals, Tensor ids, Tensor dweights, int token, Span window,
                           int k, precise *dp) {
    const int first = token * ids.columns;
    const long id = load_int(ids, first + k);
    bool earliest = true;
    *dp = 0;
    for (int other = window.begin; other < window.end; other++)
        if (load_int(ids, first + other) == id) {
            earliest &= other >= k;
            *dp += totals.gain * (floats(dweights, token)[other] - totals.through);
        }
    return earliest;
}

/* Gives every expert the gradient of one that was not chosen, which only a softmax has. */
INLINE void store_unchosen(Team team, Scores scores, Totals totals, Tensor add, Tensor dlogits) {
    const bool softmax = present(scores.logits) && scores.kind == SOFTMAX && totals.routed;
    const float factor = -totals.mean / scores.sum, largest = scores.largest;
    EACH_PIECE(team, column, dlogits) {
        float8 sums = present(add) ? load_piece(add, scores.token, column) : 0;
        if (softmax)
            sums += factor * exp(load_piece(scores.logits, scores.token, column) - largest);
        store_piece(dlogits, scores.token, column, sums);
    }
}

/* `p` is the expert's score, for use without logits. */
INLINE void store_chosen(Scores scores, Totals totals, Tensor add, Tensor dlogits, int expert,
                         precise p, precise dp) {
    const bool softmax = scores.kind == SOFTMAX;
    float sum = 0;
    if (!present(scores.logits))
        sum = p * dp;
    else if (softmax || dp != 0) /* a logit that played no part may be NaN */
        sum = score_of(scores, expert).slope * (softmax ? dp - totals.mean : dp);
    sum += present(add) ? floats(add, scores.token)[expert] : 0;
    store(dlogits, scores.token, expert, sum);
}

KERNEL(LANES)
route_grad(LAUNCH, TENSOR(logits), TENSOR(ids), TENSOR(dweights), TENSOR(add), TENSOR(dlogits),
           TENSOR(weights), TENSOR(sums), Routing routing) {
    OPEN(logits);
    OPEN(ids);
    OPEN(dweights);
    OPEN(add);
    OPEN(dlogits);
    OPEN(weights);
    OPEN(sums);
    TEAM(team);
    EACH_TEAM_UNIT(team, token) {
        const Scores scores = prepare_scores(team, logits, token, routing.score, false);
        const Totals totals =
            slot_totals(team, scores, ids, weights, dweights, dlogits.columns, routing);
        global precise *so_far = (global precise *)floats(sums, token);
        EACH_IN(team, expert, sums.columns) { so_far[expert] = 0; }
        store_unchosen(team, scores, totals, add, dlogits);
        for (long first = 0; first < ids.columns; first += SLOT_WINDOW) {
            const Span window = {first, min(first + SLOT_WINDOW, (long)ids.columns)};
            team_sync();
            EACH_IN(team, i, window.end - window.begin) {
                const int k = window.begin + i, slot = token * ids.columns + k;
                const int expert = lookup_expert(ids, slot, dlogits.columns);
                precise dp;
                if (expert < 0 || !score_gradient(totals, ids, dweights, token, window, k, &dp))
                    continue;
                if (present(sums))
                    dp = so_far[expert] += dp;
                store_chosen(scores, totals, add, dlogits, expert,
                             factor_at(weights, slot) / routing.scale, dp);
            }
        }
    }
}

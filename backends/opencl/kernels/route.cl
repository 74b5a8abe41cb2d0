/* Logits to ids and weights; a unit is a token. Key and id pack into one integer rank, so the k-th
 * choice is the best rank below the one before it, and nothing is marked or sorted. */

/* A higher rank is better. Every rank is above 0 and below ULONG_MAX. */
INLINE ulong rank_of(float key, int id) {
    const uint bits = as_uint(key) == 0x80000000 ? 0 : as_uint(key);
    const uint ordered = isnan(key) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
    return upsample(ordered, ~(uint)id);
}

INLINE int id_of(ulong rank) { return ~(uint)rank; }

/* The best rank below a ceiling, among the keys of one token that this lane looks at. */
INLINE ulong best_below(Tensor keys, int token, int first, int end, int step, ulong ceiling) {
    ulong best = 0;
    for (int id = first; id < end; id += step) {
        const ulong rank = rank_of(load(keys, token, id), id);
        best = rank < ceiling ? max(best, rank) : best;
    }
    return best;
}

INLINE float group_key(Tensor keys, int token, int group, Routing routing) {
    const int size = keys.columns / routing.groups, first = group * size;
    const ulong best = best_below(keys, token, first, first + size, 1, ULONG_MAX);
    const float key = load(keys, token, id_of(best));
    if (routing.group_score == GROUP_MAX || size == 1)
        return key;
    return key + load(keys, token, id_of(best_below(keys, token, first, first + size, 1, best)));
}

/* Writes the groups' keys, and returns the rank of the worst group that is kept. */
INLINE ulong rank_groups(Team team, Tensor keys, Tensor group_keys, int token, Routing routing) {
    for (int group = LANE; group < group_keys.columns; group += LANES)
        floats(group_keys, token)[group] = group_key(keys, token, group, routing);
    team_sync();
    ulong last = ULONG_MAX;
    for (int kept = 0; kept < (present(group_keys) ? routing.keep_groups : 0); kept++)
        last = team_best(team, best_below(group_keys, token, LANE, routing.groups, LANES, last));
    return last;
}

INLINE void choose_ids(Team team, Tensor keys, Tensor group_keys, Tensor ids, int token,
                       Routing routing) {
    const ulong worst_kept = rank_groups(team, keys, group_keys, token, routing);
    const int group_size = keys.columns / routing.groups;
    ulong last = ULONG_MAX;
    for (int k = 0; k < (routing.replay ? 0 : ids.columns); k++) {
        ulong best = 0;
        for (int id = LANE; id < keys.columns; id += LANES) {
            const int group = present(group_keys) ? id / group_size : -1;
            if (group < 0 || rank_of(floats(group_keys, token)[group], group) >= worst_kept)
                best = max(best, best_below(keys, token, id, id + 1, 1, last));
        }
        last = team_best(team, best);
        if (LANE == 0)
            store_int(ids, token * ids.columns + k, id_of(last));
    }
    team_sync();
}

INLINE void weigh(Team team, Scores scores, Tensor ids, Tensor weights, Routing routing) {
    const int first = scores.token * ids.columns, experts = scores.logits.columns;
    precise sum = 0;
    for (int k = LANE; k < (routing.renormalize ? ids.columns : 0); k += LANES) {
        const int id = lookup_expert(ids, first + k, experts);
        sum += id < 0 ? 0 : score_of(scores, id).p;
    }
    sum = team_precise_sum(team, sum);
    const precise divisor = routing.renormalize ? sum + RENORMALIZE_EPSILON : 1;
    for (int k = LANE; k < ids.columns; k += LANES) {
        const int id = lookup_expert(ids, first + k, experts);
        floats(weights, 0)[first + k] =
            id < 0 ? 0 : score_of(scores, id).p / divisor * routing.scale;
    }
}

/* `keys` is scratch when they are scores, and absent when the logits are the keys. */
KERNEL(LANES)
route(LAUNCH, TENSOR(logits), TENSOR(bias), TENSOR(keys), TENSOR(group_keys), TENSOR(ids),
      TENSOR(weights), Routing routing) {
    OPEN(logits);
    OPEN(bias);
    OPEN(keys);
    OPEN(group_keys);
    OPEN(ids);
    OPEN(weights);
    TEAM(team);
    EACH_UNIT(token) {
        const Scores scores = prepare_scores(team, logits, token, routing.score);
        for (int expert = LANE; expert < keys.columns; expert += LANES)
            floats(keys, token)[expert] =
                (float)score_of(scores, expert).p + (present(bias) ? floats(bias, 0)[expert] : 0);
        team_sync();
        choose_ids(team, present(keys) ? keys : logits, group_keys, ids, token, routing);
        weigh(team, scores, ids, weights, routing);
    }
}

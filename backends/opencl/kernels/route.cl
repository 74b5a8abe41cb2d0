/* Logits to ids and weights; a unit is a token. Key and id pack into one integer rank. A team
 * finds each choice in a pass of its own, and a single work-item finds them all in one. */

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

/* The experts that a token may choose. */
typedef struct {
    Tensor keys, group_keys;
    int token, group_size;
    ulong worst_kept;
} Candidates;

/* 0 for an expert whose group is dropped. */
INLINE ulong candidate_rank(Candidates all, int id) {
    const int group = present(all.group_keys) ? id / all.group_size : -1;
    if (group >= 0 && rank_of(floats(all.group_keys, all.token)[group], group) < all.worst_kept)
        return 0;
    return rank_of(load(all.keys, all.token, id), id);
}

#if LANES == 1

/* The token's ids hold a heap with the worst at its root. -1 marks a place that is still free. */
INLINE ulong rank_in_heap(Candidates all, Tensor ids, int place) {
    const int id = load_int(ids, all.token * ids.columns + place);
    return id < 0 ? 0 : rank_of(load(all.keys, all.token, id), id);
}

INLINE void replace_root(Candidates all, Tensor ids, int size, ulong rank) {
    const int first = all.token * ids.columns;
    int place = 0;
    for (int child = 1; child < size; place = child, child = 2 * child + 1) {
        const ulong left = rank_in_heap(all, ids, child);
        const ulong right = child + 1 < size ? rank_in_heap(all, ids, child + 1) : ULONG_MAX;
        if (rank < min(left, right))
            break;
        child += right < left;
        store_int(ids, first + place, id_of(min(left, right)));
    }
    store_int(ids, first + place, id_of(rank));
}

INLINE void choose_ids(Team team, Candidates all, Tensor ids, int count) {
    const int first = all.token * ids.columns;
    for (int k = 0; k < count; k++)
        store_int(ids, first + k, -1);
    ulong worst = 0;
    for (int id = 0; id < (count ? all.keys.columns : 0); id++) {
        const ulong rank = candidate_rank(all, id);
        if (rank > worst) {
            replace_root(all, ids, count, rank);
            worst = rank_in_heap(all, ids, 0);
        }
    }
    for (int size = count - 1; size > 0; size--) {
        const ulong last = rank_in_heap(all, ids, size);
        store_int(ids, first + size, load_int(ids, first));
        replace_root(all, ids, size, last);
    }
}

#else

/* The k-th choice is the best rank below the one before it, so nothing is marked or sorted. */
INLINE void choose_ids(Team team, Candidates all, Tensor ids, int count) {
    ulong last = ULONG_MAX;
    for (int k = 0; k < count; k++) {
        ulong best = 0;
        for (int id = LANE; id < all.keys.columns; id += LANES) {
            const ulong rank = candidate_rank(all, id);
            best = rank < last ? max(best, rank) : best;
        }
        last = team_best(team, best);
        if (LANE == 0)
            store_int(ids, all.token * ids.columns + k, id_of(last));
    }
    team_sync();
}

#endif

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
      TENSOR(weights), TENSOR(slot_numbers), Routing routing) {
    OPEN(logits);
    OPEN(bias);
    OPEN(keys);
    OPEN(group_keys);
    OPEN(ids);
    OPEN(weights);
    OPEN(slot_numbers);
    TEAM(team);
    EACH_UNIT(token) {
        const Scores scores = prepare_scores(team, logits, token, routing.score);
        for (int expert = LANE; expert < keys.columns; expert += LANES)
            floats(keys, token)[expert] =
                (float)score_of(scores, expert).p + (present(bias) ? floats(bias, 0)[expert] : 0);
        team_sync();
        const Tensor ranked = present(keys) ? keys : logits;
        const Candidates all = {ranked, group_keys, token, logits.columns / routing.groups,
                                rank_groups(team, ranked, group_keys, token, routing)};
        choose_ids(team, all, ids, routing.replay ? 0 : ids.columns);
        weigh(team, scores, ids, weights, routing);
        for (int k = LANE; k < slot_numbers.columns; k += LANES)
            ints(slot_numbers, token)[k] = k * ids.rows + token;
    }
}

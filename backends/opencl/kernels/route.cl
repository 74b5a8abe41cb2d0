/* Logits to ids and weights; a unit is a token. Key and id pack into one integer rank. The best
 * groups, and then the best experts, are chosen by a team in a tournament, and by a single
 * work-item with a heap. */

/* A higher rank is better. Every rank is above 0 and below ULONG_MAX. */
INLINE ulong rank_of(float key, int id) {
    const uint bits = as_uint(key) == 0x80000000 ? 0 : as_uint(key);
    const uint ordered = isnan(key) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
    return upsample(ordered, ~(uint)id);
}

INLINE int id_of(ulong rank) { return ~(uint)rank; }

/* The experts, or the groups, that a token may choose. */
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

/* The best rank below a ceiling, among some of the candidates. */
INLINE ulong best_below(Candidates all, long first, int end, int step, ulong ceiling) {
    ulong best = 0;
    for (int id = min(first, (long)end); id < end; id += step) {
        const ulong rank = candidate_rank(all, id);
        best = rank < ceiling ? max(best, rank) : best;
    }
    return best;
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

/* Each lane stands for a stripe of the candidates, and holds the best that is left of it. After a
 * choice only the winner's stripe is read again, by the whole team. Nothing is marked: what is left
 * is what ranks below the last choice. */
INLINE void choose_ids(Team team, Candidates all, Tensor ids, int count) {
    const int end = count ? all.keys.columns : 0;
    ulong own = best_below(all, team.lane, end, team.lanes, ULONG_MAX);
    ulong last = 0, share = 0;
    int stripe = -1;
    for (int k = 0; k < count; k++) {
        if (k > 0)
            share = best_below(all, stripe + (long)team.lane * team.lanes, end,
                               team.lanes * team.lanes, last);
        const ulong2 best = team_best2(team, (ulong2)(team.lane == stripe ? 0 : own, share));
        own = team.lane == stripe ? best.y : own;
        last = max(best.x, best.y);
        stripe = id_of(last) & (team.lanes - 1);
        if (team.lane == 0)
            store_int(ids, all.token * ids.columns + k, id_of(last));
    }
    team_sync();
}

#endif

INLINE float group_key(Candidates all, int group, Routing routing) {
    const int first = group * all.group_size, end = first + all.group_size;
    const ulong best = best_below(all, first, end, 1, ULONG_MAX);
    const float key = load(all.keys, all.token, id_of(best));
    if (routing.group_score == GROUP_MAX || all.group_size == 1)
        return key;
    return key + load(all.keys, all.token, id_of(best_below(all, first, end, 1, best)));
}

/* The experts of the best groups; without group_keys, all of them. */
INLINE Candidates keep_groups(Team team, Tensor keys, Tensor group_keys, Tensor kept, int token,
                              Routing routing) {
    Candidates experts = {keys, group_keys, token, keys.columns / routing.groups, 0};
    experts.group_keys.type = NONE;
    EACH_IN(team, group, group_keys.columns) {
        floats(group_keys, token)[group] = group_key(experts, group, routing);
    }
    team_sync();
    Candidates groups = experts;
    groups.keys = group_keys;
    choose_ids(team, groups, kept, kept.columns);
    if (present(kept))
        experts.worst_kept = candidate_rank(groups, ints(kept, token)[kept.columns - 1]);
    experts.group_keys = group_keys;
    return experts;
}

INLINE void weigh(Team team, Scores scores, Tensor ids, Tensor weights, Routing routing) {
    const int first = scores.token * ids.columns, experts = scores.logits.columns;
    precise sum = 0;
    EACH_IN(team, k, routing.renormalize ? ids.columns : 0) {
        const int id = lookup_expert(ids, first + k, experts);
        sum += id < 0 ? 0 : score_of(scores, id).p;
    }
    sum = team_precise_sum(team, sum);
    const precise divisor = routing.renormalize ? sum + RENORMALIZE_EPSILON : 1;
    EACH_IN(team, k, ids.columns) {
        const int id = lookup_expert(ids, first + k, experts);
        floats(weights, 0)[first + k] =
            id < 0 ? 0 : score_of(scores, id).p / divisor * routing.scale;
    }
}

/* `keys` is scratch when they are scores, and absent when the logits are the keys. */
KERNEL(LANES)
route(LAUNCH, TENSOR(logits), TENSOR(bias), TENSOR(keys), TENSOR(group_keys), TENSOR(kept_groups),
      TENSOR(ids), TENSOR(weights), TENSOR(slot_numbers), Routing routing) {
    OPEN(logits);
    OPEN(bias);
    OPEN(keys);
    OPEN(group_keys);
    OPEN(kept_groups);
    OPEN(ids);
    OPEN(weights);
    OPEN(slot_numbers);
    TEAM(team);
    EACH_TEAM_UNIT(team, token) {
        const Scores scores = prepare_scores(team, logits, token, routing.score, present(keys));
        EACH_IN(team, expert, keys.columns) {
            floats(keys, token)[expert] =
                (float)score_of(scores, expert).p + (present(bias) ? floats(bias, 0)[expert] : 0);
        }
        team_sync();
        const Candidates experts = keep_groups(team, present(keys) ? keys : logits, group_keys,
                                               kept_groups, token, routing);
        choose_ids(team, experts, ids, routing.replay ? 0 : ids.columns);
        weigh(team, scores, ids, weights, routing);
        EACH_IN(team, k, slot_numbers.columns) {
            ints(slot_numbers, token)[k] = k * ids.rows + token;
        }
    }
}

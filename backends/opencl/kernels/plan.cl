/* A stable counting sort of slots by local expert, without atomics. Slots are cut into batches, and
 * tally[batch][expert] goes from a batch's own count to the count in all earlier batches. */

typedef struct {
    int align, capacity;
    int batch_slots; /* a multiple of LANES */
    int experts;     /* L; the tally goes on with one for each id, if unrouted slots are kept */
} Layout;

/* The rows of `places`, which has a column for each slot. */
enum { EXPERT_OF_SLOT, PLACE_IN_BATCH };

INLINE int expert_of_slot(Tensor ids, Tensor tokens, Tensor expert_map, int token_count,
                          int experts, int slot) {
    const int id = lookup_expert(ids, slot, present(expert_map) ? expert_map.columns : experts);
    if (present(tokens)) {
        const long token = load_int(tokens, slot);
        const bool in_range = token >= 0 && token < token_count;
        if (!in_range || (slot > 0 && token < load_int(tokens, slot - 1)))
            raise_fault(tokens);
        if (!in_range)
            return -1;
    }
    if (id < 0 || !present(expert_map))
        return id;
    return checked(expert_map, load_int(expert_map, id), experts);
}

/* For a plan that keeps unrouted slots. */
INLINE int key_of_slot(Tensor ids, Tensor expert_map, int experts, int slot) {
    const long id = load_int(ids, slot);
    if (id < 0 || id >= (present(expert_map) ? expert_map.columns : experts))
        return experts;
    const int expert =
        present(expert_map) ? checked(expert_map, load_int(expert_map, id), experts) : id;
    return expert < 0 ? experts + id : expert;
}

/* Counts one slot from each lane, and returns how many of its expert's slots came before it. */
INLINE int take_place(Team team, global int *counts, int expert) {
#if LANES == 1
    return expert < 0 ? 0 : counts[expert]++;
#else
    local int *experts = (local int *)team;
    experts[LANE] = expert;
    team_sync();
    const int counted = expert < 0 ? 0 : counts[expert];
    int earlier = 0, alike = 0;
    for (int lane = 0; lane < LANES; lane++) {
        earlier = lane == LANE ? alike : earlier;
        alike += experts[lane] == expert;
    }
    team_sync();
    if (expert >= 0 && earlier == 0)
        counts[expert] = counted + alike;
    return counted + earlier;
#endif
}

/* A unit is a batch. */
KERNEL(LANES)
plan_count(LAUNCH, TENSOR(ids), TENSOR(tokens), TENSOR(expert_map), TENSOR(slot_offsets),
           TENSOR(tally), TENSOR(places), Layout layout) {
    OPEN(ids);
    OPEN(tokens);
    OPEN(expert_map);
    OPEN(slot_offsets);
    OPEN(tally);
    OPEN(places);
    TEAM(team);
    EACH_UNIT(batch) {
        for (int expert = LANE; expert < tally.columns; expert += LANES)
            ints(tally, batch)[expert] = 0;
        for (int base = 0; base < layout.batch_slots; base += LANES) {
            const long slot = batch * layout.batch_slots + base + LANE;
            int expert = -1;
            if (slot < places.columns)
                expert = tally.columns > layout.experts
                             ? key_of_slot(ids, expert_map, layout.experts, slot)
                             : expert_of_slot(ids, tokens, expert_map, slot_offsets.columns - 1,
                                              tally.columns, slot);
            const int place = take_place(team, ints(tally, batch), expert);
            if (slot < places.columns) {
                ints(places, EXPERT_OF_SLOT)[slot] = expert;
                ints(places, PLACE_IN_BATCH)[slot] = place;
            }
        }
    }
}

/* A unit is an expert. */
KERNEL(LANES) plan_total(LAUNCH, TENSOR(tally), TENSOR(counts)) {
    OPEN(tally);
    OPEN(counts);
    TEAM(team);
    EACH_UNIT(expert) {
        long total = 0;
        for (int base = 0; base < tally.rows; base += LANES) {
            const int batch = base + LANE;
            const int count = batch < tally.rows ? ints(tally, batch)[expert] : 0;
            const int before = sum_before(team, count, &total);
            if (batch < tally.rows)
                ints(tally, batch)[expert] = before;
        }
        if (LANE == 0)
            ints(counts, 0)[expert] = total;
    }
}

/* One team lays the experts end to end. */
KERNEL(LANES)
plan_offsets(LAUNCH, TENSOR(totals), TENSOR(starts), TENSOR(counts), TENSOR(offsets),
             TENSOR(offsets_copy), Layout layout) {
    OPEN(totals);
    OPEN(starts);
    OPEN(counts);
    OPEN(offsets);
    OPEN(offsets_copy);
    TEAM(team);
    long end = 0;
    for (int base = 0; base < starts.columns; base += LANES) {
        const int expert = base + LANE;
        const int count = expert < totals.columns ? ints(totals, 0)[expert] : 0;
        const long rows =
            layout.capacity ? layout.capacity : ceil_div(count, layout.align) * layout.align;
        const long offset = sum_before(team, rows, &end);
        if (expert < starts.columns)
            ints(starts, 0)[expert] = offset;
        if (expert < counts.columns)
            ints(counts, 0)[expert] = count;
        if (expert < offsets.columns) {
            ints(offsets, 0)[expert] = offset;
            store_int(offsets_copy, expert, offset);
        }
    }
}

INLINE bool has_slot(Tensor counts, Tensor offsets, int row) {
    const int expert = run_containing(ints(offsets, 0), offsets.columns, row);
    return expert < counts.columns && row - ints(offsets, 0)[expert] < ints(counts, 0)[expert];
}

/* Work-item i gives slot i its row, marks row i if no slot fills it, and finds token i's slots. */
KERNEL(LANES)
plan_maps(LAUNCH, TENSOR(ids), TENSOR(tokens), TENSOR(tally), TENSOR(places), TENSOR(counts),
          TENSOR(offsets), TENSOR(row_of_slot), TENSOR(slot_of_row), TENSOR(token_of_row),
          TENSOR(slot_offsets), Layout layout) {
    OPEN(ids);
    OPEN(tokens);
    OPEN(tally);
    OPEN(places);
    OPEN(counts);
    OPEN(offsets);
    OPEN(row_of_slot);
    OPEN(slot_of_row);
    OPEN(token_of_row);
    OPEN(slot_offsets);
    EACH_UNIT(unit) {
        const long i = unit * LANES + LANE;
        if (i < places.columns) {
            const int slot = i, expert = ints(places, EXPERT_OF_SLOT)[slot];
            int row = -1;
            if (expert >= 0) {
                const int place = ints(tally, slot / layout.batch_slots)[expert] +
                                  ints(places, PLACE_IN_BATCH)[slot];
                if (layout.capacity == 0 || place < layout.capacity)
                    row = ints(offsets, 0)[expert] + place;
            }
            store_int(row_of_slot, slot, row);
            if (row >= 0 && expert < layout.experts) {
                store_int(slot_of_row, row, slot);
                store_int(token_of_row, row,
                          present(tokens) ? load_int(tokens, slot) : slot / ids.columns);
            }
        }
        if (i < max(slot_of_row.columns, token_of_row.columns) && !has_slot(counts, offsets, i)) {
            store_int(slot_of_row, i, -1);
            store_int(token_of_row, i, -1);
        }
        if (i < slot_offsets.columns)
            ints(slot_offsets, 0)[i] = count_below(tokens, i);
    }
}

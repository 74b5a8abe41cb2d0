/* A stable radix sort of slots by key, without atomics. A key is a local expert; or, for a slot
 * that is kept without one, L + its id; or the last of all, for a slot that gets no row. It is one
 * digit, unless there are more than MOST_DIGITS keys. Slots are cut into batches, and the scan of
 * tally[digit][batch] says where each batch's slots of each digit go. */

typedef struct {
    int align, capacity, top_k;
    int experts; /* L */
    int last_key;
    int digit_shift, digit_mask;
    int batch_slots; /* a multiple of LANES */
} Layout;

/* The rows of `places`, which lists the slots in the order that a pass meets them. `sorted` has the
 * first two, in the order that it leaves them, and is absent if one pass is enough. */
enum { KEY, SLOT, PLACE_IN_BATCH };

INLINE int digit_of(Layout layout, int key) {
    return key >> layout.digit_shift & layout.digit_mask;
}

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
INLINE int kept_key(Tensor ids, Tensor expert_map, int experts, int slot) {
    const long id = load_int(ids, slot);
    if (id < 0 || id >= (present(expert_map) ? expert_map.columns : experts))
        return experts;
    const int expert =
        present(expert_map) ? checked(expert_map, load_int(expert_map, id), experts) : id;
    return expert < 0 ? experts + id : expert;
}

/* Counts one slot from each lane, and returns how many slots of its digit came before it. */
INLINE int take_place(Team team, SHARED int *counts, int digit) {
#if LANES == 1
    return digit < 0 ? 0 : counts[digit]++;
#else
    local int *digits = (local int *)team.room;
    digits[LANE] = digit;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int counted = digit < 0 ? 0 : counts[digit];
    int earlier = 0, alike = 0;
    for (int lane = 0; lane < LANES; lane++) {
        earlier = lane == LANE ? alike : earlier;
        alike += digits[lane] == digit;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (digit >= 0 && earlier == 0)
        counts[digit] = counted + alike;
    return counted + earlier;
#endif
}

/* A unit is a batch. */
KERNEL(LANES)
plan_count(LAUNCH, TENSOR(ids), TENSOR(tokens), TENSOR(expert_map), TENSOR(slot_offsets),
           TENSOR(sorted), TENSOR(tally), TENSOR(places), Layout layout) {
    OPEN(ids);
    OPEN(tokens);
    OPEN(expert_map);
    OPEN(slot_offsets);
    OPEN(sorted);
    OPEN(tally);
    OPEN(places);
    TEAM(team);
    SHARED int counts[MOST_DIGITS];
    const bool first_pass = layout.digit_shift == 0;
    EACH_UNIT(batch) {
        for (int digit = LANE; digit < tally.rows; digit += LANES)
            counts[digit] = 0;
        for (int base = 0;
             base < layout.batch_slots && batch * layout.batch_slots + base < places.columns;
             base += LANES) {
            const long i = batch * layout.batch_slots + base + LANE;
            int digit = -1;
            if (i < places.columns) {
                int key = !first_pass ? ints(sorted, KEY)[i]
                          : layout.last_key > layout.experts
                              ? kept_key(ids, expert_map, layout.experts, i)
                              : expert_of_slot(ids, tokens, expert_map, slot_offsets.columns - 1,
                                               layout.experts, i);
                key = key < 0 ? layout.last_key : key;
                digit = digit_of(layout, key);
                ints(places, KEY)[i] = key;
                ints(places, SLOT)[i] = first_pass ? i : ints(sorted, SLOT)[i];
            }
            const int place = take_place(team, counts, digit);
            if (i < places.columns)
                ints(places, PLACE_IN_BATCH)[i] = place;
        }
        team_sync();
        for (int digit = LANE; digit < tally.rows; digit += LANES)
            ints(tally, digit)[batch] = counts[digit];
    }
}

/* Where the pass puts the i-th slot that it met. */
INLINE int position_of(Layout layout, Tensor tally, Tensor places, int i) {
    const int digit = digit_of(layout, ints(places, KEY)[i]);
    return ints(tally, digit)[i / layout.batch_slots] + ints(places, PLACE_IN_BATCH)[i];
}

/* A unit is LANES slots. */
KERNEL(LANES) plan_reorder(LAUNCH, TENSOR(tally), TENSOR(places), TENSOR(sorted), Layout layout) {
    OPEN(tally);
    OPEN(places);
    OPEN(sorted);
    EACH_UNIT(unit) {
        const long i = unit * LANES + LANE;
        if (i >= places.columns)
            continue;
        const int position = position_of(layout, tally, places, i);
        ints(sorted, KEY)[position] = ints(places, KEY)[i];
        ints(sorted, SLOT)[position] = ints(places, SLOT)[i];
    }
}

INLINE int first_position(Tensor tally, Tensor sorted, int key) {
    return present(sorted) ? count_below(sorted, key) : ints(tally, key)[0];
}

/* Finds each key's first position and first row; a unit is LANES keys. An aligned plan gets the
 * number of rows instead, for the scan. */
KERNEL(LANES)
plan_starts(LAUNCH, TENSOR(tally), TENSOR(sorted), TENSOR(firsts), TENSOR(starts), TENSOR(counts),
            Layout layout) {
    OPEN(tally);
    OPEN(sorted);
    OPEN(firsts);
    OPEN(starts);
    OPEN(counts);
    EACH_UNIT(unit) {
        const int key = unit * LANES + LANE;
        if (key > layout.last_key)
            continue;
        const int first = first_position(tally, sorted, key);
        const int count =
            key < layout.last_key ? first_position(tally, sorted, key + 1) - first : 0;
        ints(firsts, 0)[key] = first;
        ints(starts, 0)[key] = layout.align > 1  ? ceil_div(count, layout.align) * layout.align
                               : layout.capacity ? key * layout.capacity
                                                 : first;
        if (key < counts.columns)
            ints(counts, 0)[key] = count;
    }
}

INLINE bool has_slot(Layout layout, Tensor firsts, Tensor starts, int row) {
    const global int *first = ints(firsts, 0), *start = ints(starts, 0);
    if (layout.align == 1 && layout.capacity == 0)
        return row < start[layout.last_key];
    const int key = run_containing(start, starts.columns, row);
    return key < layout.last_key && row - start[key] < first[key + 1] - first[key];
}

/* Work-item i gives a slot its row, marks row i if no slot fills it, finds token i's slots, and
 * writes offset i. */
KERNEL(LANES)
plan_maps(LAUNCH, TENSOR(tokens), TENSOR(tally), TENSOR(places), TENSOR(firsts), TENSOR(starts),
          TENSOR(offsets), TENSOR(offsets_copy), TENSOR(row_of_slot), TENSOR(slot_of_row),
          TENSOR(token_of_row), TENSOR(slot_offsets), Layout layout) {
    OPEN(tokens);
    OPEN(tally);
    OPEN(places);
    OPEN(firsts);
    OPEN(starts);
    OPEN(offsets);
    OPEN(offsets_copy);
    OPEN(row_of_slot);
    OPEN(slot_of_row);
    OPEN(token_of_row);
    OPEN(slot_offsets);
    EACH_UNIT(unit) {
        const long i = unit * LANES + LANE;
        if (i < places.columns) {
            const int slot = ints(places, SLOT)[i], key = ints(places, KEY)[i];
            const int place = position_of(layout, tally, places, i) - ints(firsts, 0)[key];
            const bool placed =
                key < layout.last_key && (layout.capacity == 0 || place < layout.capacity);
            const int row = placed ? ints(starts, 0)[key] + place : -1;
            store_int(row_of_slot, slot, row);
            if (placed && key < layout.experts) {
                store_int(slot_of_row, row, slot);
                store_int(token_of_row, row,
                          present(tokens) ? load_int(tokens, slot) : slot / layout.top_k);
            }
        }
        if (i < max(slot_of_row.columns, token_of_row.columns) &&
            !has_slot(layout, firsts, starts, i)) {
            store_int(slot_of_row, i, -1);
            store_int(token_of_row, i, -1);
        }
        if (i < slot_offsets.columns)
            ints(slot_offsets, 0)[i] = count_below(tokens, i);
        if (i < offsets.columns) {
            store_int(offsets, i, ints(starts, 0)[i]);
            store_int(offsets_copy, i, ints(starts, 0)[i]);
        }
    }
}

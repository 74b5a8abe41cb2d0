/* The maps of a finished sort: they are cleared, and then a work-item takes one place of the order.
 */

INLINE void set_entry(Tensor map, long at, int value) {
    if (at < elements(map))
        ints(map, 0)[at] = value;
}

KERNEL(LANES)
plan_sorted_clear(LAUNCH, TENSOR(row_of_slot), TENSOR(slot_of_row), TENSOR(token_of_row)) {
    OPEN(row_of_slot);
    OPEN(slot_of_row);
    OPEN(token_of_row);
    EACH_UNIT(unit) {
        set_entry(row_of_slot, unit * LANES + LANE, -1);
        set_entry(slot_of_row, unit * LANES + LANE, -1);
        set_entry(token_of_row, unit * LANES + LANE, -1);
    }
}

/* Run number `run`, given where each run ends or else their common length. */
INLINE Span run_of(Tensor ends, int length, int run) {
    const long begin = length || run == 0 ? run * length : load_int(ends, run - 1);
    const long end = length ? begin + length : load_int(ends, run);
    const bool ascends = begin >= 0 && begin <= end && end <= INT_MAX;
    if (!ascends)
        raise_fault(ends);
    const Span found = {ascends ? begin : 0, ascends ? end : 0};
    return found;
}

/* -1 for a place that gets no row. */
INLINE int row_at(Tensor ends, Tensor row_ends, int capacity, int place) {
    if (!present(ends))
        return place;
    const int expert = count_below(ends, place + 1);
    if (expert == ends.columns)
        return -1;
    const Span places = run_of(ends, 0, expert), rows = run_of(row_ends, capacity, expert);
    const int rank = place - places.begin;
    return rank >= 0 && place < places.end && rank < rows.end - rows.begin ? rows.begin + rank : -1;
}

/* The first work-items also check one expert's ends each. */
KERNEL(LANES)
plan_sorted_place(LAUNCH, TENSOR(order), TENSOR(ends), TENSOR(row_ends), TENSOR(row_of_slot),
                  TENSOR(slot_of_row), TENSOR(token_of_row), int capacity) {
    OPEN(order);
    OPEN(ends);
    OPEN(row_ends);
    OPEN(row_of_slot);
    OPEN(slot_of_row);
    OPEN(token_of_row);
    EACH_UNIT(unit) {
        const long place = unit * LANES + LANE;
        if (place < ends.columns) {
            run_of(ends, 0, place);
            run_of(row_ends, capacity, place);
        }
        const int row = place < order.columns ? row_at(ends, row_ends, capacity, place) : -1;
        const int slot = row < 0 ? -1 : checked(order, load_int(order, place), order.columns);
        if (slot < 0)
            continue;
        set_entry(slot_of_row, row, slot);
        set_entry(token_of_row, row, slot / row_of_slot.columns);
        if (atomic_xchg(ints(row_of_slot, 0) + slot, row) != -1)
            raise_fault(order);
    }
}

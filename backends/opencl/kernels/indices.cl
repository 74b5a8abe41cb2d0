/* Every index that a kernel reads from memory passes through here, and comes out safe to use. */

/* The host compares this count with the last one it saw, so it never has to write it. */
INLINE void raise_fault(Tensor culprit) { atomic_inc(culprit.fault); }

/* An index from `map` if it is below the limit, else -1 for "none". */
INLINE int checked(Tensor map, long index, long limit) {
    if (index >= -1 && index < limit)
        return index;
    raise_fault(map);
    return -1;
}

/* An entry of an i32 map, not yet checked. An absent map is the identity. */
INLINE int peek(Tensor map, long at) { return present(map) ? ints(map, 0)[at] : at; }

INLINE int lookup(Tensor map, long at, long limit) { return checked(map, peek(map, at), limit); }

/* Among ids, the number of experts also means "none". */
INLINE int lookup_expert(Tensor ids, long slot, int experts) {
    const int id = checked(ids, load_int(ids, slot), experts + 1);
    return id == experts ? -1 : id;
}

INLINE int clamped(Tensor offsets, int at, int low, int high) {
    const int offset = ints(offsets, 0)[at];
    if (offset < low || offset > high)
        raise_fault(offsets);
    return clamp(offset, low, high);
}

typedef struct {
    int begin, end;
} Span;

INLINE bool within(Span span, int at) { return at >= span.begin && at < span.end; }

/* The rows from offsets[0] up to offsets[L], or all of them without offsets. */
INLINE Span bounded_rows(Tensor offsets, int row_count) {
    Span rows = {0, row_count};
    if (present(offsets)) {
        rows.begin = clamped(offsets, 0, 0, row_count);
        rows.end = clamped(offsets, offsets.columns - 1, rows.begin, row_count);
    }
    return rows;
}

INLINE Span token_slots(Tensor row_of_slot, Tensor slot_offsets, int token) {
    Span slots = {token * row_of_slot.columns, (token + 1) * row_of_slot.columns};
    if (present(slot_offsets)) {
        slots.begin = clamped(slot_offsets, token, 0, elements(row_of_slot));
        slots.end = clamped(slot_offsets, token + 1, slots.begin, elements(row_of_slot));
    }
    return slots;
}

/* The last row that a row_count leaves in use. */
INLINE int last_counted_row(Tensor row_count) {
    return present(row_count) ? clamp(load_int(row_count, 0), 0L, INT_MAX + 1L) - 1 : INT_MAX;
}

/* The rows of four slots from `first` on, so that their loads can be in flight together. Those past
 * `last_row` count as none. */
INLINE void lookup_rows(Tensor row_of_slot, long first, Span slots, Span bounds, int last_row,
                        int rows[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        rows[i] = first + i < slots.end ? ints(row_of_slot, 0)[first + i] : -1;
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (rows[i] > last_row) {
            rows[i] = -1;
        } else if (rows[i] != -1 && !within(bounds, rows[i])) {
            raise_fault(row_of_slot);
            rows[i] = -1;
        }
}

/* The last of `count` ascending starts that is not past `at`. */
INLINE int run_containing(const global int *starts, int count, int at) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = low + (high - low) / 2;
        if (starts[middle] <= at)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* How many entries are less than `bound`. */
INLINE int count_below(Tensor ascending, int bound) {
    int low = 0, high = ascending.columns;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (load_int(ascending, middle) < bound)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A table of segments has a column for each of: the unowned rows before the first expert, the L
 * experts, the unowned rows after them, and the end. These are its two rows. */
enum { FIRST_ROW, FIRST_TILE };

INLINE int expert_count(Tensor segments) { return segments.columns - 3; }

INLINE Span expert_rows(Tensor segments, int expert) {
    const global int *first = ints(segments, FIRST_ROW) + expert + 1;
    const Span rows = {first[0], first[1]};
    return rows;
}

/* Without segments, every row is owned. */
INLINE bool owned(Tensor segments, int row) {
    const global int *first = ints(segments, FIRST_ROW);
    return !present(segments) || (row >= first[1] && row < first[segments.columns - 2]);
}

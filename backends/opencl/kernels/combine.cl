/* out[t] = add[t] + the weighted sum of the rows of token t, in slot order; a unit is a token. */

KERNEL(LANES)
combine(LAUNCH, TENSOR(src), TENSOR(row_of_slot), TENSOR(slot_offsets), TENSOR(weights),
        TENSOR(add), TENSOR(out), TENSOR(offsets), TENSOR(row_count)) {
    OPEN(src);
    OPEN(row_of_slot);
    OPEN(slot_offsets);
    OPEN(weights);
    OPEN(add);
    OPEN(out);
    OPEN(offsets);
    OPEN(row_count);
    TEAM(team);
    const Span bounds = bounded_rows(offsets, src.rows);
    const int last_row = last_counted_row(row_count);
    EACH_TEAM_UNIT(team, token) {
        const Span slots = token_slots(row_of_slot, slot_offsets, token);
        EACH_PIECE(team, column, out) {
            float8 sum = present(add) ? load_piece(add, token, column) : 0;
            for (long first = slots.begin; first < slots.end; first += 4) {
                int rows[4];
                Bits bits[4];
                lookup_rows(row_of_slot, first, slots, bounds, last_row, rows);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    bits[i] = fetch(src, rows[i], column);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (rows[i] >= 0)
                        sum += factor_at(weights, first + i) * widen(bits[i], src.type);
            }
            store_piece(out, token, column, sum);
        }
    }
}

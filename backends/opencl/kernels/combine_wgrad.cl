/* dweights[s] = dot(the slot's row of src, its token's row of dout). A unit is four slots of a
 * token, or all of them with slot_offsets. */

INLINE float4 four_dots(Team team, Tensor src, const int rows[4], Tensor dout, int token) {
    float dots[4] = {0, 0, 0, 0};
    EACH_PIECE(team, column, dout) {
        Bits bits[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            bits[i] = fetch(src, rows[i], column);
        const float8 gradient = load_piece(dout, token, column);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (rows[i] >= 0)
                dots[i] += sum_of(gradient * widen(bits[i], src.type));
    }
    return (float4)(dots[0], dots[1], dots[2], dots[3]);
}

INLINE void zero_slots(Tensor dweights, int begin, int end) {
    for (long slot = (long)begin + LANE; slot < end; slot += LANES)
        floats(dweights, 0)[slot] = 0;
}

/* With slot_offsets, one more unit zeroes the slots before the first token's and after the last
 * one's. */
KERNEL(LANES)
combine_wgrad(LAUNCH, TENSOR(src), TENSOR(row_of_slot), TENSOR(slot_offsets), TENSOR(dout),
              TENSOR(dweights), int token_units) {
    OPEN(src);
    OPEN(row_of_slot);
    OPEN(slot_offsets);
    OPEN(dout);
    OPEN(dweights);
    TEAM(team);
    const int slot_count = elements(dweights);
    const Span bounds = {0, src.rows};
    EACH_TEAM_UNIT(team, unit) {
        const int token = (uint)unit / token_units, quad = (uint)unit % token_units;
        Span slots = {0, 0};
        if (token < dout.rows) {
            slots = token_slots(row_of_slot, slot_offsets, token);
        } else {
            zero_slots(dweights, 0, clamped(slot_offsets, 0, 0, slot_count));
            zero_slots(dweights, clamped(slot_offsets, dout.rows, 0, slot_count), slot_count);
        }
        for (long first = slots.begin + 4 * quad; first < slots.end; first += 4L * token_units) {
            int rows[4];
            lookup_rows(row_of_slot, first, slots, bounds, INT_MAX, rows);
            const float4 dots = team_sum4(team, four_dots(team, src, rows, dout, token));
            EACH_IN(team, i, min(slots.end - first, 4L)) {
                floats(dweights, 0)[first + i] = ((const float *)&dots)[i];
            }
        }
    }
}

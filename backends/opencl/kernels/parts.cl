/* Sums that are cut into parts, to fill the device. Each matrix of the output then has that many
 * consecutive f32 matrices in the scratch, and sum_parts adds them up. */

#define PART_STEP 64 /* a multiple of every family's DEPTH */

/* The terms that one part takes, out of `count`. */
INLINE Span part_of(int count, int part, int parts) {
    const long length = ((uint)count + parts * PART_STEP - 1) / (parts * PART_STEP) * PART_STEP;
    const Span terms = {min(part * length, (long)count), min((part + 1) * length, (long)count)};
    return terms;
}

/* An expert with no rows keeps the bits of a gradient that accumulates. */
INLINE bool left_alone(Tensor segments, int expert, bool accumulate) {
    const Span rows = expert_rows(segments, expert);
    return accumulate && rows.begin == rows.end;
}

/* Adds up the lanes' sums into a piece of one expert's matrix. */
INLINE void finish_piece(Team team, float8 sums, Tensor segments, int expert, Tensor out, int row,
                         int column, bool accumulate) {
    sums = team_sum8(team, sums);
    if (team.lane == 0 && !left_alone(segments, expert, accumulate))
        store_piece(out, row, column, accumulate ? load_piece(out, row, column) + sums : sums);
}

/* out = the sum of its parts; see parts.cl. A unit is a piece, and the lanes share the parts. */

KERNEL(LANES) sum_parts(LAUNCH, TENSOR(partials), TENSOR(segments), TENSOR(out), int accumulate) {
    OPEN(partials);
    OPEN(segments);
    OPEN(out);
    TEAM(team);
    const int parts = partials.matrices / out.matrices, pieces = ceil_div(out.columns, PIECE);
    EACH_TEAM_UNIT(team, unit) {
        const int matrix = unit / pieces / out.rows, row = unit / pieces % out.rows;
        const int column = unit % pieces * PIECE;
        float8 sums = 0;
        EACH_IN(team, part, parts) {
            sums += load_piece(matrix_of(partials, matrix * parts + part), row, column);
        }
        finish_piece(team, sums, segments, matrix, matrix_of(out, matrix), row, column, accumulate);
    }
}

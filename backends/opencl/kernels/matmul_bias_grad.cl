/* dbias[e] = the sum of scale[r] g[r] over the expert's rows, as a matrix of one row. A unit is one
 * piece of one part of that sum, and the lanes share the rows. */

KERNEL(LANES)
matmul_bias_grad(LAUNCH, TENSOR(g), TENSOR(g_index), TENSOR(scale), TENSOR(segments), TENSOR(dbias),
                 int accumulate) {
    OPEN(g);
    OPEN(g_index);
    OPEN(scale);
    OPEN(segments);
    OPEN(dbias);
    TEAM(team);
    const int parts = dbias.matrices / expert_count(segments);
    const int pieces = ceil_div(dbias.columns, PIECE);
    EACH_TEAM_UNIT(team, unit) {
        const int matrix = unit / pieces, expert = matrix / parts, column = unit % pieces * PIECE;
        const Span rows = expert_rows(segments, expert);
        const Span own = part_of(rows.end - rows.begin, matrix % parts, parts);
        float8 sums = 0;
        for (long row = (long)rows.begin + own.begin + team.lane; row < rows.begin + own.end;
             row += team.lanes)
            sums += factor_at(scale, row) * load_piece(g, lookup(g_index, row, g.rows), column);
        finish_piece(team, sums, segments, expert, matrix_of(dbias, matrix), 0, column, accumulate);
    }
}

/* dbias[e] = the sum of scale[r] g[r] over the expert's rows. A unit is one piece of one expert's
 * dbias, and the lanes share the rows. */

KERNEL(LANES)
matmul_bias_grad(LAUNCH, TENSOR(g), TENSOR(g_index), TENSOR(scale), TENSOR(segments), TENSOR(dbias),
                 int accumulate) {
    OPEN(g);
    OPEN(g_index);
    OPEN(scale);
    OPEN(segments);
    OPEN(dbias);
    TEAM(team);
    const int pieces = ceil_div(dbias.columns, PIECE);
    EACH_UNIT(unit) {
        const int expert = unit / pieces, column = unit % pieces * PIECE;
        const Span rows = expert_rows(segments, expert);
        float8 sums = 0;
        for (long row = (long)rows.begin + LANE; row < rows.end; row += LANES)
            sums += factor_at(scale, row) * load_piece(g, lookup(g_index, row, g.rows), column);
        sums.lo = team_sum4(team, sums.lo);
        sums.hi = team_sum4(team, sums.hi);
        if (LANE == 0 && !(accumulate && rows.begin == rows.end))
            store_piece(dbias, expert, column,
                        accumulate ? load_piece(dbias, expert, column) + sums : sums);
    }
}

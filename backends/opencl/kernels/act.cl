/* a = activation(h); a unit is a row. */

KERNEL(LANES) act(LAUNCH, TENSOR(h), TENSOR(segments), TENSOR(a), Activation activation) {
    OPEN(h);
    OPEN(segments);
    OPEN(a);
    TEAM(team);
    EACH_TEAM_UNIT(team, row) {
        if (owned(segments, row))
            EACH_PIECE(team, column, a) {
                store_piece(a, row, column, activate(activation, h, row, column).value);
            }
    }
}

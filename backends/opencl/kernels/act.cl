/* a = activation(h); a unit is a row. */

KERNEL(LANES) act(LAUNCH, TENSOR(h), TENSOR(segments), TENSOR(a), Activation activation) {
    OPEN(h);
    OPEN(segments);
    OPEN(a);
    EACH_UNIT(row) {
        if (owned(segments, row))
            EACH_PIECE(column, a) {
                store_piece(a, row, column, activate(activation, h, row, column).value);
            }
    }
}

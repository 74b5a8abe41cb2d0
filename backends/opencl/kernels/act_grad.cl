/* The gradient of scale[r] * activation(h[r]), for h and for the scale; a unit is a row. */

INLINE void store_dh(Activation activation, Tensor dh, int row, long column, float8 dgate,
                     float8 dup) {
    float16 both = (float16)(dgate, dup);
    if (activation.gate_layout == INTERLEAVED) {
        both.even = dgate;
        both.odd = dup;
    }
    const long2 at = columns_of_h(activation, dh, column);
    store_piece(gates_of(activation, dh), row, at.x, both.lo);
    store_piece(dh, row, at.y, both.hi);
}

KERNEL(LANES)
act_grad(LAUNCH, TENSOR(h), TENSOR(da), TENSOR(scale), TENSOR(segments), TENSOR(dh),
         TENSOR(scaled_a), TENSOR(dscale), Activation activation) {
    OPEN(h);
    OPEN(da);
    OPEN(scale);
    OPEN(segments);
    OPEN(dh);
    OPEN(scaled_a);
    OPEN(dscale);
    TEAM(team);
    EACH_TEAM_UNIT(team, row) {
        float8 products = 0;
        if (owned(segments, row)) {
            const float factor = factor_at(scale, row);
            EACH_PIECE(team, column, da) {
                const Bits gradient_bits = fetch(da, row, column);
                const Activated a = activate(activation, h, row, column);
                const float8 gradient = widen(gradient_bits, da.type);
                store_dh(activation, dh, row, column, factor * gradient * a.by_gate,
                         factor * gradient * a.by_up);
                if (present(scaled_a))
                    store_piece(scaled_a, row, column, factor * a.value);
                products += gradient * a.value;
            }
        }
        const float total = team_sum(team, sum_of(products));
        if (team.lane == 0 && present(dscale))
            floats(dscale, 0)[row] = total;
    }
}

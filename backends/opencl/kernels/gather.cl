/* out[r] = src[index[r]] * weight. Without weights the host presents rows as 16-bit words, or as
 * bytes if they are odd. A lane loads IN_FLIGHT pieces before it stores any, to cover latency. */

typedef struct {
    int token; /* -1 for a row of zeros */
    float weight;
} Origin;

INLINE Origin origin_of(Tensor src, Tensor index, Tensor weights, Tensor slot_of_row,
                        int slot_count, int row) {
    const int token = lookup(index, row, src.rows);
    const int slot = present(slot_of_row) ? lookup(slot_of_row, row, slot_count) : row;
    const Origin origin = {slot < 0 ? -1 : token,
                           slot < 0 || token < 0 ? 0 : factor_at(weights, slot)};
    return origin;
}

INLINE void put_weighted(Tensor out, int row, long column, Bits bits, Tensor weights,
                         float weight) {
    put(out, row, column,
        present(weights) ? narrow(widen(bits, out.type) * weight, out.type) : bits);
}

/* A unit is LANES * IN_FLIGHT consecutive pieces of the output, so narrow rows fill a team too. */
KERNEL(LANES)
gather_rows(LAUNCH, TENSOR(src), TENSOR(index), TENSOR(weights), TENSOR(slot_of_row), TENSOR(out),
            int slot_count) {
    OPEN(src);
    OPEN(index);
    OPEN(weights);
    OPEN(slot_of_row);
    OPEN(out);
    const uint row_pieces = ceil_div(out.columns, PIECE);
    EACH_UNIT(unit) {
        const long first = unit * LANES * IN_FLIGHT, first_row = first / row_pieces;
        long rows[IN_FLIGHT];
        int columns[IN_FLIGHT];
        Origin origins[IN_FLIGHT];
        Bits bits[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const uint piece = first - first_row * row_pieces + i * LANES + LANE;
            rows[i] = first_row + piece / row_pieces;
            columns[i] = piece % row_pieces * PIECE;
            origins[i] = origin_of(src, index, weights, slot_of_row, slot_count,
                                   min(rows[i], out.rows - 1L));
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            bits[i] = fetch(src, origins[i].token, columns[i]);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (rows[i] < out.rows)
                put_weighted(out, rows[i], columns[i], bits[i], weights, origins[i].weight);
    }
}

/* A unit is a row. */
KERNEL(LANES)
gather_bytes(LAUNCH, TENSOR(src), TENSOR(index), TENSOR(weights), TENSOR(slot_of_row), TENSOR(out),
             int slot_count) {
    OPEN(src);
    OPEN(index);
    OPEN(weights);
    OPEN(slot_of_row);
    OPEN(out);
    EACH_UNIT(row) {
        const int token = origin_of(src, index, weights, slot_of_row, slot_count, row).token;
        for (long i = LANE; i < out.columns; i += LANES)
            out.data[row * out.row_stride + i] =
                token < 0 ? 0 : src.data[token * src.row_stride + i];
    }
}

/* A unit reads one token and writes all its rows. It also looks through an equal share of the
 * output for rows that have no token, and zeroes them. */
KERNEL(LANES)
gather_tokens(LAUNCH, TENSOR(src), TENSOR(index), TENSOR(weights), TENSOR(slot_of_row), TENSOR(out),
              TENSOR(row_of_slot), TENSOR(slot_offsets), int slot_count) {
    OPEN(src);
    OPEN(index);
    OPEN(weights);
    OPEN(slot_of_row);
    OPEN(out);
    OPEN(row_of_slot);
    OPEN(slot_offsets);
    const long share = ceil_div(out.rows, units);
    EACH_UNIT(token) {
        const Span slots = token_slots(row_of_slot, slot_offsets, token);
        for (long column = LANE * PIECE; column < out.columns;
             column += IN_FLIGHT * LANES * PIECE) {
            Bits bits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                bits[i] = fetch(src, token, column + i * LANES * PIECE);
            for (int slot = slots.begin; slot < slots.end; slot++) {
                const int row = lookup(row_of_slot, slot, out.rows);
                if (row < 0)
                    continue;
                const Origin origin = origin_of(src, index, weights, slot_of_row, slot_count, row);
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++)
                    if (origin.token == token)
                        put_weighted(out, row, column + i * LANES * PIECE, bits[i], weights,
                                     origin.weight);
            }
        }
        for (long row = token * share; row < min((token + 1) * share, (long)out.rows); row++)
            if (origin_of(src, index, weights, slot_of_row, slot_count, row).token < 0)
                EACH_PIECE(column, out) put(out, row, column, 0);
    }
}

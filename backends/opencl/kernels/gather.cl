/* out[r] = src[index[r]] * weight. Without weights the host presents rows as 16-bit words, or as
 * bytes if they are odd. A lane loads IN_FLIGHT pieces before it stores any, to cover latency. */

typedef struct {
    int slot_count;
    int band_pieces; /* gather_rows finishes this many pieces of every row before the next ones */
} Gathering;

#define GATHER_PARAMETERS                                                                          \
    LAUNCH, TENSOR(src), TENSOR(index), TENSOR(weights), TENSOR(slot_of_row), TENSOR(row_of_slot), \
        TENSOR(slot_offsets), TENSOR(out), TENSOR(offsets), TENSOR(row_count), TENSOR(writers),    \
        Gathering gathering
#define OPEN_GATHER                                                                                \
    OPEN(src);                                                                                     \
    OPEN(index);                                                                                   \
    OPEN(weights);                                                                                 \
    OPEN(slot_of_row);                                                                             \
    OPEN(row_of_slot);                                                                             \
    OPEN(slot_offsets);                                                                            \
    OPEN(out);                                                                                     \
    OPEN(offsets);                                                                                 \
    OPEN(row_count);                                                                               \
    OPEN(writers);                                                                                 \
    TEAM(team);                                                                                    \
    const int end_row = min(out.rows - 1, last_counted_row(row_count)) + 1;                        \
    const Origins origins = {index,                                                                \
                             weights,                                                              \
                             slot_of_row,                                                          \
                             src.rows,                                                             \
                             gathering.slot_count,                                                 \
                             bounded_rows(offsets, out.rows)}

typedef struct {
    Tensor index, weights, slot_of_row;
    int token_count, slot_count;
    Span bounds;
} Origins;

typedef struct {
    int token; /* -1 for a row of zeros */
    float weight;
} Origin;

INLINE Origin origin_of(Origins origins, int row) {
    const int token = lookup(origins.index, row, origins.token_count);
    const int slot =
        present(origins.slot_of_row) ? lookup(origins.slot_of_row, row, origins.slot_count) : row;
    const bool zeros = slot < 0 || token < 0 || !within(origins.bounds, row);
    const Origin origin = {zeros ? -1 : token, zeros ? 0 : factor_at(origins.weights, slot)};
    return origin;
}

INLINE void put_weighted(Tensor out, int row, long column, Bits bits, Tensor weights,
                         float weight) {
    put(out, row, column,
        present(weights) ? narrow(widen(bits, out.type) * weight, out.type) : bits);
}

INLINE void copy_row(Team team, Tensor src, Origins origins, Tensor out, int row) {
    const Origin from = origin_of(origins, row);
    EACH_PIECE(team, column, out) {
        put_weighted(out, row, column, fetch(src, from.token, column), origins.weights,
                     from.weight);
    }
}

#if LANES == 1

/* A unit is a row. */
KERNEL(LANES) gather_rows(GATHER_PARAMETERS) {
    OPEN_GATHER;
    EACH_UNIT(row) {
        if (row < end_row)
            copy_row(team, src, origins, out, row);
    }
}

#else

/* A unit is LANES * IN_FLIGHT consecutive pieces of a band, so narrow rows fill a team too. */
KERNEL(LANES) gather_rows(GATHER_PARAMETERS) {
    OPEN_GATHER;
    const uint width = gathering.band_pieces;
    const long band_units = ceil_div((long)out.rows * width, LANES * IN_FLIGHT);
    EACH_UNIT(unit) {
        const long first = unit % band_units * LANES * IN_FLIGHT, first_row = first / width;
        long rows[IN_FLIGHT], columns[IN_FLIGHT];
        Origin from[IN_FLIGHT];
        Bits bits[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const uint piece = first - first_row * width + i * LANES + LANE;
            rows[i] = first_row + piece / width;
            columns[i] = (unit / band_units * width + piece % width) * PIECE;
            from[i] = rows[i] < end_row ? origin_of(origins, rows[i]) : (Origin){-1, 0};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            bits[i] = fetch(src, from[i].token, columns[i]);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (rows[i] < end_row)
                put_weighted(out, rows[i], columns[i], bits[i], weights, from[i].weight);
    }
}

#endif

/* A unit is a row. */
KERNEL(LANES) gather_bytes(GATHER_PARAMETERS) {
    OPEN_GATHER;
    EACH_TEAM_UNIT(team, row) {
        if (row >= end_row)
            continue;
        const int token = origin_of(origins, row).token;
        for (long i = team.lane; i < out.columns; i += team.lanes)
            out.data[row * out.row_stride + i] =
                token < 0 ? 0 : src.data[token * src.row_stride + i];
    }
}

/* Like token_slots. The inverse map is only a hint, and so has no faults. */
INLINE Span hinted_slots(Tensor row_of_slot, Tensor slot_offsets, int token) {
    if (!present(slot_offsets))
        return token_slots(row_of_slot, slot_offsets, token);
    const global int *bounds = ints(slot_offsets, 0) + token;
    const Span slots = {max(bounds[0], 0), min(bounds[1], (int)elements(row_of_slot))};
    return slots;
}

/* A unit reads one token and writes the rows that both maps give it, noting the slot of each in
 * `writers`. gather_missed follows, for the other rows, so the result is that of the index even if
 * row_of_slot is not its inverse. */
KERNEL(LANES) gather_tokens(GATHER_PARAMETERS) {
    OPEN_GATHER;
    EACH_UNIT(token) {
        const Span slots = hinted_slots(row_of_slot, slot_offsets, token);
#if LANES == 1 /* the cache holds the token */
        for (int slot = slots.begin; slot < slots.end; slot++) {
            const int row = peek(row_of_slot, slot);
            if (row >= 0 && row < end_row && origin_of(origins, row).token == token) {
                ints(writers, 0)[row] = slot;
                copy_row(team, src, origins, out, row);
            }
        }
#else
        for (long column = LANE * PIECE; column < out.columns;
             column += IN_FLIGHT * LANES * PIECE) {
            Bits bits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                bits[i] = fetch(src, token, column + i * LANES * PIECE);
            for (int slot = slots.begin; slot < slots.end; slot++) {
                const int row = peek(row_of_slot, slot);
                if (row < 0 || row >= end_row)
                    continue;
                const Origin from = origin_of(origins, row);
                if (from.token != token)
                    continue;
                if (column == 0)
                    ints(writers, 0)[row] = slot;
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; i++)
                    put_weighted(out, row, column + i * LANES * PIECE, bits[i], weights,
                                 from.weight);
            }
        }
#endif
    }
}

/* A row that no token wrote has anything for its writer, but never a slot that leads to it. */
INLINE bool inverse_reaches(Tensor row_of_slot, Tensor slot_offsets, Tensor writers, int token,
                            int row) {
    const int slot = ints(writers, 0)[row];
    return within(hinted_slots(row_of_slot, slot_offsets, token), slot) &&
           peek(row_of_slot, slot) == row;
}

/* A unit is LANES rows. Each lane looks up one, and the work-group writes those that no token did.
 */
KERNEL(LANES) gather_missed(GATHER_PARAMETERS) {
    OPEN_GATHER;
    EACH_UNIT(unit) {
        const long own = unit * LANES + LANE;
        const int token = own < end_row ? origin_of(origins, own).token : -1;
        const bool missed =
            own < end_row &&
            (token < 0 || !inverse_reaches(row_of_slot, slot_offsets, writers, token, own));
        for (ulong lanes = team_any(team, (ulong)missed << LANE); lanes; lanes &= lanes - 1)
            copy_row(team, src, origins, out, unit * LANES + popcount(~lanes & (lanes - 1)));
    }
}

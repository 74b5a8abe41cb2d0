/* out[r] = w[e] x[r] + bias[e]. A unit is one part of a tile of one segment's rows. There are
 * enough units for any routing, and the spare ones do nothing. Unowned rows are a product of depth
 * 0. */

INLINE Product matmul_tile(Tensor x, Tensor index, Tensor segments, Tensor w, bool w_deep,
                           Tensor bias, Tensor out, int row_tile, int column) {
    const global int *first_tiles = ints(segments, FIRST_TILE);
    const int segment = run_containing(first_tiles, segments.columns - 1, row_tile);
    const int expert = segment - 1;
    const bool has_expert = expert >= 0 && expert < w.matrices;
    const Span rows = expert_rows(segments, expert);
    const int row = rows.begin + (row_tile - first_tiles[segment]) * TILE_ROWS;

    Tensor in_order = index;
    in_order.type = NONE;
    out.rows = rows.end;
    bias.type = has_expert ? bias.type : NONE;
    const int w_rows = has_expert ? w.rows : 0;
    const Product product = {make_operand(x, index, row, has_expert ? rows.end : row, 0),
                             make_operand(matrix_of(w, expert), in_order,
                                          w_deep && has_expert ? column : 0, w_rows,
                                          w_deep ? 0 : column),
                             has_expert ? x.columns : 0,
                             from_corner(out, row, column),
                             from_corner(bias, expert, column),
                             false};
    return product;
}

#define MATMUL(name, w_deep)                                                                       \
    KERNEL(PRODUCT_LANES)                                                                          \
    name(LAUNCH, TENSOR(x), TENSOR(index), TENSOR(segments), TENSOR(w), TENSOR(bias),              \
         TENSOR(out)) {                                                                            \
        OPEN(x);                                                                                   \
        OPEN(index);                                                                               \
        OPEN(segments);                                                                            \
        OPEN(w);                                                                                   \
        OPEN(bias);                                                                                \
        OPEN(out);                                                                                 \
        STAGE(stage);                                                                              \
        const int parts = out.matrices, row_units = ceil_div(out.columns, TILE) * parts;           \
        EACH_UNIT(unit) {                                                                          \
            const int row_tile = unit / row_units, within_row = unit % row_units;                  \
            if (row_tile >= ints(segments, FIRST_TILE)[segments.columns - 1])                      \
                return;                                                                            \
            const int part = within_row % parts, column = within_row / parts * TILE;               \
            const Product tile = matmul_tile(x, index, segments, w, w_deep, bias,                  \
                                             matrix_of(out, part), row_tile, column);              \
            multiply(cut_product(tile, true, w_deep, part, parts), true, w_deep, stage);           \
        }                                                                                          \
    }

MATMUL(matmul_plain, true)       /* w is [L,out,in] */
MATMUL(matmul_transposed, false) /* w is [L,in,out] */

/* dw[e] = the sum of g[r] x[r]^T over the expert's rows. A unit is one part of a tile of one
 * expert's dw, and sums its rows in order. For a transposed dw the host swaps g and x. */

KERNEL(PRODUCT_LANES)
matmul_wgrad(LAUNCH, TENSOR(g), TENSOR(g_index), TENSOR(x), TENSOR(x_index), TENSOR(segments),
             TENSOR(dw), int accumulate) {
    OPEN(g);
    OPEN(g_index);
    OPEN(x);
    OPEN(x_index);
    OPEN(segments);
    OPEN(dw);
    STAGE(stage);
    const int row_tiles = ceil_div(dw.rows, TILE), column_tiles = ceil_div(dw.columns, TILE);
    const int parts = dw.matrices / expert_count(segments);
    Tensor no_bias = dw;
    no_bias.type = NONE;
    EACH_UNIT(unit) {
        const int matrix = unit / column_tiles / row_tiles, expert = matrix / parts;
        const int m = unit / column_tiles % row_tiles * TILE, n = unit % column_tiles * TILE;
        const Span rows = expert_rows(segments, expert);
        Product product = {make_operand(g, g_index, rows.begin, rows.end, m),
                           make_operand(x, x_index, rows.begin, rows.end, n),
                           rows.end - rows.begin,
                           from_corner(matrix_of(dw, matrix), m, n),
                           no_bias,
                           accumulate};
        if (left_alone(segments, expert, accumulate))
            product.out.rows = 0;
        multiply(cut_product(product, false, false, matrix % parts, parts), false, false, stage);
    }
}

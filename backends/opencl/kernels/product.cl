/* One tile of a product, as matmul and matmul_wgrad describe it to a family's `multiply`:
 *
 *     out[m][n] = the sum over k of a(m, k) * b(n, k),   for m below TILE_ROWS and n below TILE.
 *
 * The rows of an operand run along k ("deep"), or else k counts its rows ("wide"). Either way they
 * may be read through an index. Whatever lies outside an operand reads as zeros.
 *
 * A family defines multiply(product, a_deep, b_deep, stage), PRODUCT_LANES and STAGE. */

typedef struct {
    Tensor matrix; /* from the tile's first column on */
    Tensor index;
    int first_row, rows;
} Operand;

typedef struct {
    Operand a, b;
    int depth;
    Tensor out;  /* from the tile's corner on */
    Tensor bias; /* one row, from the tile's first column on */
    bool accumulate;
} Product;

/* The part of a matrix that starts at a row and a column. */
INLINE Tensor from_corner(Tensor matrix, int row, int column) {
    matrix.data = (global uchar *)address(matrix, row, column);
    matrix.rows -= row;
    matrix.columns -= column;
    return matrix;
}

INLINE Operand make_operand(Tensor matrix, Tensor index, int first_row, int end_row, int column) {
    const Operand operand = {from_corner(matrix, 0, column), index, first_row, end_row - first_row};
    return operand;
}

INLINE Operand cut_operand(Operand operand, bool deep, Span terms) {
    if (deep) {
        operand.matrix = from_corner(operand.matrix, 0, terms.begin);
        operand.matrix.columns = terms.end - terms.begin;
    } else {
        operand.first_row += terms.begin;
        operand.rows = terms.end - terms.begin;
    }
    return operand;
}

/* One part of a product's depth; see parts.cl. The first has the bias. */
INLINE Product cut_product(Product product, bool a_deep, bool b_deep, int part, int parts) {
    const Span terms = part_of(product.depth, part, parts);
    product.a = cut_operand(product.a, a_deep, terms);
    product.b = cut_operand(product.b, b_deep, terms);
    product.depth = terms.end - terms.begin;
    product.bias.type = part == 0 ? product.bias.type : NONE;
    return product;
}

/* Reading an index and checking it are apart, so that a main loop can read it a step early. */
INLINE int peek_source(Operand operand, uint row) {
    return row < operand.rows ? peek(operand.index, operand.first_row + row) : -1;
}

INLINE int checked_source(Operand operand, int source) {
    return checked(operand.index, source, operand.matrix.rows);
}

/* Writes a piece of the tile, if it lies within the output. */
INLINE void finish(Product product, int m, int n, float8 sums) {
    if (m >= product.out.rows)
        return;
    if (present(product.bias))
        sums += load_piece(product.bias, 0, n);
    if (product.accumulate)
        sums += load_piece(product.out, m, n);
    store_piece(product.out, m, n, sums);
}

#if LANES > 1
INLINE void finish_element(Product product, int m, int n, float sum) {
    if (present(product.bias))
        sum += load(product.bias, 0, n);
    if (product.accumulate)
        sum += load(product.out, m, n);
    store(product.out, m, n, sum);
}

/* Writes a band of the tile's rows that the work-group has just put in local memory. Going through
 * it makes the stores contiguous, whatever part of the tile a work-item summed: pieces if the rows
 * are aligned, and single elements if not. */
INLINE void finish_band(Product product, int first, int rows, const local float *band, int pitch) {
    rows = min(rows, product.out.rows - first);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (vector_address(address(product.out, 0, 0)) && product.out.row_stride % sizeof(uint4) == 0) {
#pragma unroll 1
        for (int piece = LANE; piece < rows * (TILE / PIECE); piece += get_local_size(0)) {
            const int m = piece / (TILE / PIECE), n = piece % (TILE / PIECE) * PIECE;
            const local float4 *sums = (const local float4 *)(band + m * pitch + n);
            finish(product, first + m, n, (float8)(sums[0], sums[1]));
        }
    } else if (LANE % TILE < product.out.columns) {
#pragma unroll 1
        for (int m = LANE / TILE; m < rows; m += get_local_size(0) / TILE)
            finish_element(product, first + m, LANE % TILE, band[m * pitch + LANE % TILE]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
#endif

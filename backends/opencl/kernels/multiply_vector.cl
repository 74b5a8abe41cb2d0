/* A tile on one vector core, with no local memory. DEPTH values of k at a time, both operands are
 * widened to f32 panels in private memory, and swept in blocks of 4 by 16 sums. Those are eight
 * independent vectors of 8, enough to fill two multiply-add pipelines. */

#define PRODUCT_LANES 1
#define STAGE(stage) const int stage = 0
#define DEPTH 32

typedef float8 Panel[DEPTH][TILE / PIECE];

/* Three perfect shuffles transpose 8 vectors of 8. */
INLINE void transpose(float8 block[PIECE]) {
#pragma unroll
    for (int round = 0; round < 3; round++) {
        float16 pairs[PIECE / 2];
#pragma unroll
        for (int i = 0; i < PIECE / 2; i++)
            pairs[i] = (float16)(block[2 * i], block[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < PIECE / 2; i++) {
            block[i] = pairs[i].even;
            block[i + PIECE / 2] = pairs[i].odd;
        }
    }
}

/* Fills panel[k][m] for k below `depth` and m below `width`, in whole blocks of 8 by 8. */
INLINE void pack(Operand operand, bool deep, int first_k, int depth, int width, Panel panel) {
    for (int row = 0; row < (deep ? width : depth); row += PIECE) {
        int sources[PIECE];
        for (int i = 0; i < PIECE; i++)
            sources[i] =
                checked_source(operand, peek_source(operand, (deep ? 0 : first_k) + row + i));
        for (int column = 0; column < (deep ? depth : width); column += PIECE) {
            float8 block[PIECE];
            for (int i = 0; i < PIECE; i++)
                block[i] = load_piece(operand.matrix, sources[i], (deep ? first_k : 0) + column);
            if (deep)
                transpose(block);
            for (int i = 0; i < PIECE; i++)
                panel[(deep ? column : row) + i][(deep ? row : column) / PIECE] = block[i];
        }
    }
}

INLINE void sweep(Panel a, Panel b, int depth, int m, int piece, float8 sums[TILE][TILE / PIECE]) {
    float8 left[4], right[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        left[i] = sums[m + i][piece];
        right[i] = sums[m + i][piece + 1];
    }
    for (int k = 0; k < depth; k++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float factor = ((const float *)a[k])[m + i];
            left[i] += factor * b[k][piece];
            right[i] += factor * b[k][piece + 1];
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        sums[m + i][piece] = left[i];
        sums[m + i][piece + 1] = right[i];
    }
}

INLINE void multiply(Product product, bool a_deep, bool b_deep, int stage) {
    const int rows = min(product.out.rows, TILE), columns = min(product.out.columns, TILE);
    const int pieces = 2 * ceil_div(columns, 2 * PIECE);
    float8 sums[TILE][TILE / PIECE];
    for (int m = 0; m < 4 * ceil_div(rows, 4); m++)
        for (int piece = 0; piece < pieces; piece++)
            sums[m][piece] = 0;

    for (long k = 0; k < product.depth; k += DEPTH) {
        const int depth = min(product.depth - k, (long)DEPTH);
        Panel a, b;
        pack(product.a, a_deep, k, depth, rows, a);
        pack(product.b, b_deep, k, depth, pieces * PIECE, b);
        for (int m = 0; m < rows; m += 4)
            for (int piece = 0; piece < pieces; piece += 2)
                sweep(a, b, depth, m, piece, sums);
    }

    for (int m = 0; m < rows; m++)
        for (int piece = 0; piece < pieces; piece++)
            finish(product, m, piece * PIECE, sums[m][piece]);
}

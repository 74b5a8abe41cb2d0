/* A tile of a few rows, whose time is that of reading the weights. Nothing is staged: the
 * work-group reads 64 by 64 weights at a time, each work-item 8 by 8 of them, and multiplies them
 * as they come. So eight work-items, one for each slice of k, have a share of each sum. */

#define PRODUCT_LANES 64
#define DEPTH 64
#define SLICES (DEPTH / PIECE)
#define STAGE(stage) local float8 stage[SLICES * TILE_ROWS * TILE / PIECE]

INLINE void sweep(int type, int rows, const Bits a[TILE_ROWS], const Bits b[PIECE], bool b_deep,
                  float sums[TILE_ROWS][PIECE]) {
    float x[PIECE], w[PIECE][PIECE];
#pragma unroll
    for (int i = 0; i < PIECE; i++)
        vstore8(widen(b[i], type), 0, w[i]);
#pragma unroll
    for (int m = 0; m < TILE_ROWS; m++) {
        if (m >= rows)
            continue;
        vstore8(widen(a[m], type), 0, x);
#pragma unroll
        for (int i = 0; i < PIECE; i++)
#pragma unroll
            for (int j = 0; j < PIECE; j++)
                sums[m][b_deep ? i : j] += x[b_deep ? j : i] * w[i][j];
    }
}

INLINE void multiply(Product product, bool a_deep, bool b_deep, local float8 *stage) {
    const int down = LANE / PIECE, across = LANE % PIECE;
    const int slice = b_deep ? across : down, piece = b_deep ? down : across;
    int sources[TILE_ROWS];
    float sums[TILE_ROWS][PIECE];
#pragma unroll
    for (int m = 0; m < TILE_ROWS; m++) {
        sources[m] = checked_source(product.a, peek_source(product.a, m));
        vstore8((float8)0, 0, sums[m]);
    }

#pragma unroll 1
    for (uint k = 0; k < product.depth; k += DEPTH) {
        Bits a[TILE_ROWS], b[PIECE];
#pragma unroll
        for (int i = 0; i < PIECE; i++)
            b[i] =
                fetch(product.b.matrix, peek_source(product.b, (b_deep ? 0 : k) + down * PIECE + i),
                      (b_deep ? k : 0) + across * PIECE);
#pragma unroll
        for (int m = 0; m < TILE_ROWS; m++)
            a[m] = fetch(product.a.matrix, sources[m], k + slice * PIECE);
        sweep(product.a.matrix.type, product.out.rows, a, b, b_deep, sums);
    }

#pragma unroll
    for (int m = 0; m < TILE_ROWS; m++)
        stage[(slice * TILE_ROWS + m) * PIECE + piece] = vload8(0, sums[m]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (down < TILE_ROWS) {
        float8 total = 0;
        for (int i = 0; i < SLICES; i++)
            total += stage[i * TILE_ROWS * PIECE + LANE];
        finish(product, down, across * PIECE, total);
    }
    /* Without this, PoCL 3.1 sends every work-item the way that the first one takes. */
    barrier(CLK_LOCAL_MEM_FENCE);
}

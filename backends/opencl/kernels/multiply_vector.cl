/* A tile on one vector core, with no local memory. DEPTH values of k at a time, both operands are
 * widened to f32 in private memory, and swept in blocks of sums that stay in registers. b must have
 * its positions along the vectors, so a deep one is transposed. For a few rows that would take
 * longer than the arithmetic, and their sums are dot products instead. */

#define PRODUCT_LANES 1
#define STAGE(stage) const int stage = 0

enum {
    RUN = 16, /* the elements of a vector */
    DEPTH = TILE / 2,
    TILE_RUNS = TILE / RUN,
    DEPTH_RUNS = DEPTH / RUN,
    SWEPT_ROWS = 4, /* by SWEPT_RUNS, which the host fits to the registers */
    MOST_DOTTED_ROWS = 16
};

/* An operand is deep, [TILE][DEPTH_RUNS], or else wide, [DEPTH][TILE_RUNS]. */
typedef float16 Panel[TILE * DEPTH_RUNS];
typedef float16 Sums[TILE][TILE_RUNS];

typedef struct __attribute__((packed)) {
    ushort16 words;
} UnalignedRun;

INLINE float16 widen_run(const global ushort *at, int type) {
    const global UnalignedRun *runs = (const global UnalignedRun *)at;
    if (type == F32)
        return (float16)(as_float8(runs[0].words), as_float8(runs[1].words));
    if (type == BF16)
        return as_float16(convert_uint16(runs->words) << 16);
    return vload_half16(0, (const global half *)at);
}

/* Some runs of a row, from a column on. Row -1, and columns past the end, read as zeros. */
INLINE void widen_runs(Tensor matrix, int row, int column, int count, float16 *to) {
    const global ushort *at = address(matrix, row, column);
    const int whole = row < 0 ? 0 : clamp((matrix.columns - column) / RUN, 0, count);
    for (int i = 0; i < whole; i++)
        to[i] = widen_run(at + i * RUN * words_per_element(matrix), matrix.type);
    for (long i = whole; i < count; i++)
        to[i] = (float16)(load_piece(matrix, row, column + i * RUN),
                          load_piece(matrix, row, column + i * RUN + PIECE));
}

/* Fills `rows` rows of a panel, which are `pitch` runs apart. */
CALLED void pack(const Operand *from, int first_row, int rows, int column, int runs, float16 *panel,
                 int pitch) {
    const Operand operand = *from;
    for (int row = 0; row < rows; row++)
        widen_runs(operand.matrix, checked_source(operand, peek_source(operand, first_row + row)),
                   column, runs, panel + row * pitch);
}

/* Four perfect shuffles transpose 16 vectors of 16. */
INLINE void transpose(const float16 *from, int from_pitch, float16 *to, int to_pitch) {
    float16 block[RUN], next[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++)
        block[i] = from[i * from_pitch];
#pragma unroll
    for (int round = 0; round < 4; round++) {
#pragma unroll
        for (int i = 0; i < RUN / 2; i++) {
            next[i] = (float16)(block[2 * i].even, block[2 * i + 1].even);
            next[i + RUN / 2] = (float16)(block[2 * i].odd, block[2 * i + 1].odd);
        }
#pragma unroll
        for (int i = 0; i < RUN; i++)
            block[i] = next[i];
    }
#pragma unroll
    for (int i = 0; i < RUN; i++)
        to[i * to_pitch] = block[i];
}

/* Makes a wide panel of a deep operand. */
INLINE void pack_transposed(const Operand *operand, int first_k, int depth, int runs, Panel panel) {
    const int depth_runs = ceil_div(depth, RUN);
    for (int run = 0; run < runs; run++) {
        float16 lines[RUN * DEPTH_RUNS];
        pack(operand, run * RUN, RUN, first_k, depth_runs, lines, DEPTH_RUNS);
        for (int i = 0; i < depth_runs; i++)
            transpose(lines + i, DEPTH_RUNS, panel + i * RUN * TILE_RUNS + run, TILE_RUNS);
    }
}

/* Adds to the sums of all rows in `width` runs, a constant. */
INLINE void sweep(const float *a, bool a_deep, const float16 *b, int rows, int depth, int width,
                  float16 *sums) {
    for (long m = 0; m < rows; m += SWEPT_ROWS) {
        float16 block[SWEPT_ROWS][SWEPT_RUNS];
#pragma unroll
        for (int i = 0; i < SWEPT_ROWS * width; i++)
            block[i / width][i % width] = sums[(m + i / width) * TILE_RUNS + i % width];
        for (long k = 0; k < depth; k++) {
#pragma unroll
            for (int i = 0; i < SWEPT_ROWS * width; i++) {
                const long row = m + i / width;
                block[i / width][i % width] +=
                    a[a_deep ? row * DEPTH + k : k * TILE + row] * b[k * TILE_RUNS + i % width];
            }
        }
#pragma unroll
        for (int i = 0; i < SWEPT_ROWS * width; i++)
            sums[(m + i / width) * TILE_RUNS + i % width] = block[i / width][i % width];
    }
}

INLINE void add_by_sweeps(Product product, bool a_deep, bool b_deep, int rows, int runs, Panel a,
                          Panel b, Sums sums) {
    for (long k = 0; k < product.depth; k += DEPTH) {
        const int depth = min(product.depth - k, (long)DEPTH);
        if (a_deep)
            pack(&product.a, 0, ceil_div(rows, SWEPT_ROWS) * SWEPT_ROWS, k, ceil_div(depth, RUN), a,
                 DEPTH_RUNS);
        else
            pack(&product.a, k, depth, 0, ceil_div(rows, RUN), a, TILE_RUNS);
        if (b_deep)
            pack_transposed(&product.b, k, depth, runs, b);
        else
            pack(&product.b, k, depth, 0, runs, b, TILE_RUNS);
        int run = 0;
        for (; run + SWEPT_RUNS <= runs; run += SWEPT_RUNS)
            sweep((const float *)a, a_deep, b + run, rows, depth, SWEPT_RUNS, sums[0] + run);
        for (; run < runs; run++)
            sweep((const float *)a, a_deep, b + run, rows, depth, 1, sums[0] + run);
    }
}

/* For deep operands. The panels hold long rows: all of a's, and four of b's at a time. */
INLINE void add_by_dots(Product product, int rows, int columns, Panel a, Panel b, Sums sums) {
    const long pitch = TILE * DEPTH_RUNS / max(rows, 4);
    for (long k = 0; k < product.depth; k += pitch * RUN) {
        const int runs = min(ceil_div(product.depth - k, RUN), pitch);
        pack(&product.a, 0, rows, k, runs, a, pitch);
        for (int n = 0; n < columns; n += 4) {
            pack(&product.b, n, 4, k, runs, b, pitch);
            for (int m = 0; m < rows; m++) {
                float16 dots[4] = {0};
                for (int run = 0; run < runs; run++)
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        dots[i] += a[m * pitch + run] * b[i * pitch + run];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    ((float *)sums[m])[n + i] += sum_of(dots[i].lo + dots[i].hi);
            }
        }
    }
}

INLINE void multiply(Product product, bool a_deep, bool b_deep, int stage) {
    const int rows = min(product.out.rows, TILE), columns = min(product.out.columns, TILE);
    const int runs = ceil_div(columns, RUN);
    Panel a, b;
    Sums sums;
    for (int m = 0; m < ceil_div(rows, SWEPT_ROWS) * SWEPT_ROWS; m++)
        for (int run = 0; run < runs; run++)
            sums[m][run] = 0;

    if (a_deep && b_deep && rows <= MOST_DOTTED_ROWS)
        add_by_dots(product, rows, columns, a, b, sums);
    else
        add_by_sweeps(product, a_deep, b_deep, rows, runs, a, b, sums);

    for (int m = 0; m < rows; m++)
        for (int run = 0; run < runs; run++) {
            finish(product, m, run * RUN, sums[m][run].lo);
            finish(product, m, run * RUN + PIECE, sums[m][run].hi);
        }
}

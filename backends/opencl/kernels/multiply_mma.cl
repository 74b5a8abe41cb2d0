/* A tile of 128 by 128 on NVIDIA's tensor cores. Each of four warps sums 64 by 64 outputs. Operands
 * are copied to local memory as they lie, DEPTH values of k at a time, into a ring of STAGES pairs
 * of panels; a wide operand is transposed as it is read from there. The copies of a are under way
 * during the first half of a step's arithmetic, and those of b during the second. */

#define PRODUCT_LANES 128
#define DEPTH 32
#define STAGES 3
#define PANEL_BYTES (TILE * DEPTH * 2)
#define STAGE(stage) local uint4 stage[STAGES * 2 * PANEL_BYTES / 16]

/* Where a piece lies in a panel. The swizzle puts the same piece of 8 consecutive rows in different
 * banks. */
INLINE uint panel_offset(bool deep, uint row, uint piece) {
    if (deep)
        return row * DEPTH * 2 + (piece ^ row / 2 % 4) * 16;
    return row * TILE * 2 + (piece ^ row % 8) * 16;
}

/* A work-item copies four pieces of a panel: one from each of four rows of a deep operand, or two
 * from each of two rows of a wide one. Its neighbours copy the rest of the same cache line. */
typedef struct {
    const global ushort *rows[4]; /* of a deep operand; null for zeros */
    int next_sources[2];          /* of a wide one */
    Copy copies[4];
} Loader;

INLINE const global ushort *piece_of(Operand operand, uint source, uint piece) {
    return (const global ushort *)(operand.matrix.data + source * operand.matrix.row_stride) +
           piece * PIECE;
}

INLINE void start_loader(Loader *loader, Operand operand, bool deep) {
    const uint lane = LANE;
    if (deep) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int source = checked_source(operand, peek_source(operand, lane / 4 + 32 * i));
            loader->rows[i] = source < 0 ? 0 : piece_of(operand, source, lane % 4);
        }
    } else {
#pragma unroll
        for (int i = 0; i < 2; i++)
            loader->next_sources[i] = peek_source(operand, lane / 8 + 16 * i);
    }
}

INLINE void begin_panel(Loader *loader, Operand operand, bool deep, uint k, uint panel) {
    const uint lane = LANE, columns = operand.matrix.columns;
    if (deep) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            loader->copies[i] = begin_copy(panel + panel_offset(true, lane / 4 + 32 * i, lane % 4),
                                           loader->rows[i] + k,
                                           loader->rows[i] ? columns - k - lane % 4 * PIECE : 0);
        return;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const uint row = lane / 8 + 16 * i;
        const int source = checked_source(operand, loader->next_sources[i]);
        loader->next_sources[i] = peek_source(operand, k + DEPTH + row);
#pragma unroll
        for (int line = 0; line < 2; line++) {
            const uint piece = lane % 8 + 8 * line;
            loader->copies[2 * i + line] = begin_copy(panel + panel_offset(false, row, piece),
                                                      piece_of(operand, source, piece),
                                                      source >= 0 ? columns - piece * PIECE : 0);
        }
    }
}

INLINE void end_panel(const Loader *loader) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        end_copy(loader->copies[i]);
}

/* Loads 16 by 16 elements from (m, k) on. The instruction wants the four quarters of a with m
 * changing first, and those of b with k changing first. */
INLINE void load_fragment(uint fragment[4], uint panel, bool deep, bool k_first, uint m, uint k) {
    const uint first = LANE / 8 % 2 * 8, second = LANE / 16 % 2 * 8;
    m += k_first ? second : first;
    k += k_first ? first : second;
    const uint offset = deep ? panel_offset(true, m + LANE % 8, k / PIECE)
                             : panel_offset(false, k + LANE % 8, m / PIECE);
    load_matrices(fragment, panel + offset, !deep);
}

/* A warp has 16 rows of every 32, and half of the columns. */
INLINE uint warp_row(void) { return LANE / 32 % 2 * 16; }
INLINE uint warp_column(void) { return LANE / 64 % 2 * 64; }

INLINE void sweep(int type, uint pair, bool a_deep, bool b_deep, uint k, float sums[4][8][4]) {
    uint a[4][4], b[4][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        load_fragment(a[i], pair, a_deep, false, warp_row() + 32 * i, k);
        load_fragment(b[i], pair + PANEL_BYTES, b_deep, true, warp_column() + 16 * i, k);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
        for (int j = 0; j < 8; j++)
            multiply_add(type, sums[i][j], a[i], b[j / 2] + j % 2 * 2);
}

INLINE void main_loop(int type, Product product, bool a_deep, bool b_deep, uint ring,
                      float sums[4][8][4]) {
    Loader a, b;
    start_loader(&a, product.a, a_deep);
    start_loader(&b, product.b, b_deep);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
        begin_panel(&a, product.a, a_deep, stage * DEPTH, ring + 2 * stage * PANEL_BYTES);
        begin_panel(&b, product.b, b_deep, stage * DEPTH, ring + (2 * stage + 1) * PANEL_BYTES);
        commit_copies();
        end_panel(&a);
        end_panel(&b);
    }
    const uint last = ring + (STAGES - 1) * 2 * PANEL_BYTES;
    uint pair = ring, vacant = last;
#pragma unroll 1
    for (uint k = 0; k < product.depth; k += DEPTH) {
        await_copies(STAGES - 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        begin_panel(&a, product.a, a_deep, k + (STAGES - 1) * DEPTH, vacant);
        sweep(type, pair, a_deep, b_deep, 0, sums);
        end_panel(&a);
        begin_panel(&b, product.b, b_deep, k + (STAGES - 1) * DEPTH, vacant + PANEL_BYTES);
        commit_copies();
        sweep(type, pair, a_deep, b_deep, 16, sums);
        end_panel(&b);
        vacant = pair;
        pair = pair == last ? ring : pair + 2 * PANEL_BYTES;
    }
    await_copies(0);
    barrier(CLK_LOCAL_MEM_FENCE);
}

#define BAND_ROWS (TILE / 2)
#define BAND_PITCH (TILE + 8) /* puts the rows of a fragment in different banks */

INLINE void stage_band(float sums[2][8][4], local float *band) {
    local float *corner =
        band + (warp_row() + LANE / 4 % 8) * BAND_PITCH + warp_column() + LANE % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
        for (int j = 0; j < 8; j++) {
            local float *at = corner + 32 * i * BAND_PITCH + 8 * j;
            *(local float2 *)at = (float2)(sums[i][j][0], sums[i][j][1]);
            *(local float2 *)(at + 8 * BAND_PITCH) = (float2)(sums[i][j][2], sums[i][j][3]);
        }
}

INLINE void multiply(Product product, bool a_deep, bool b_deep, local uint4 *stage) {
    float sums[4][8][4];
#pragma unroll
    for (int i = 0; i < 4 * 8 * 4; i++)
        sums[i / 32][i / 4 % 8][i % 4] = 0;
    if (product.a.matrix.type == BF16)
        main_loop(BF16, product, a_deep, b_deep, shared_address(stage), sums);
    else
        main_loop(F16, product, a_deep, b_deep, shared_address(stage), sums);

    local float *band = (local float *)stage;
    stage_band(sums, band);
#pragma unroll 1
    for (int first = 0; first < min(product.out.rows, TILE); first += BAND_ROWS) {
        if (first > 0)
            stage_band(sums + 2, band);
        finish_band(product, first, BAND_ROWS, band, BAND_PITCH);
    }
}

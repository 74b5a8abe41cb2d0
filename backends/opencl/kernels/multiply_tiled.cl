/* A tile on one work-group, in plain f32 arithmetic. Each work-item sums ITEM_ROWS by 8 outputs in
 * registers. Operands pass through local memory as f32 panels [k][m], DEPTH values of k at a time.
 * There are two pairs of panels, so the next pair loads under the arithmetic of this one. */

#define ITEM_ROWS 8
#define ROW_LANES (TILE / ITEM_ROWS)
#define PRODUCT_LANES (ROW_LANES * TILE / PIECE)
#define DEPTH 16
#define PANEL (DEPTH * TILE)
#define LANE_PIECES (PANEL / PIECE / PRODUCT_LANES)
#define STAGE(stage) local float4 stage[PANEL]

/* A work-item's share of the next panel of one operand. */
typedef struct {
    int sources[LANE_PIECES];
    Bits bits[LANE_PIECES];
} Loader;

/* The row and column, within the operand's part of a panel, of a work-item's i-th piece. */
INLINE int2 piece_place(bool deep, int i) {
    const int row_pieces = (deep ? DEPTH : TILE) / PIECE, piece = i * PRODUCT_LANES + LANE;
    return (int2)(piece / row_pieces, piece % row_pieces * PIECE);
}

/* The later half of the depth is swizzled, so that transposing stores meet no bank conflict. */
INLINE int panel_offset(bool deep, int k, int m) {
    return k * TILE + (deep && k >= PIECE ? m ^ 16 : m);
}

INLINE void start_loader(Loader *loader, Operand operand, bool deep) {
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++)
        loader->sources[i] = checked_source(operand, peek_source(operand, piece_place(deep, i).x));
}

INLINE void fetch_panel(Loader *loader, Operand operand, bool deep, uint k) {
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        const int2 place = piece_place(deep, i);
        if (deep) {
            loader->bits[i] = fetch(operand.matrix, loader->sources[i], k + place.y);
        } else {
            loader->bits[i] =
                fetch(operand.matrix, checked_source(operand, loader->sources[i]), place.y);
            loader->sources[i] = peek_source(operand, k + DEPTH + place.x);
        }
    }
}

INLINE void stage_panel(const Loader *loader, int type, bool deep, local float *panel) {
#pragma unroll
    for (int i = 0; i < LANE_PIECES; i++) {
        const int2 place = piece_place(deep, i);
        const float8 values = widen(loader->bits[i], type);
        if (deep) {
            local float *to = panel + panel_offset(true, place.y, place.x);
            const float each[PIECE] = {values.s0, values.s1, values.s2, values.s3,
                                       values.s4, values.s5, values.s6, values.s7};
#pragma unroll
            for (int k = 0; k < PIECE; k++)
                to[k * TILE] = each[k];
        } else {
            local float4 *to = (local float4 *)(panel + panel_offset(false, place.x, place.y));
            to[0] = values.lo;
            to[1] = values.hi;
        }
    }
}

/* A work-item has four rows in each band of the tile. Neighbours form squares of 2 by 2 that share
 * their reads of local memory. */
#define BAND_ROWS (4 * ROW_LANES)
INLINE int item_row(void) { return LANE / 2 % ROW_LANES * 4; }
INLINE int item_column(void) { return (LANE / (2 * ROW_LANES) * 2 + LANE % 2) * PIECE; }

INLINE void sweep(const local float *a, bool a_deep, const local float *b, bool b_deep,
                  float8 sums[ITEM_ROWS]) {
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
        const local float4 *halves =
            (const local float4 *)(b + panel_offset(b_deep, k, item_column()));
        const float8 across = (float8)(halves[0], halves[1]);
#pragma unroll
        for (int i = 0; i < ITEM_ROWS; i += 4) {
            const float4 down =
                *(const local float4 *)(a + panel_offset(a_deep, k, item_row()) + i * ROW_LANES);
            sums[i] += down.x * across;
            sums[i + 1] += down.y * across;
            sums[i + 2] += down.z * across;
            sums[i + 3] += down.w * across;
        }
    }
}

INLINE void multiply(Product product, bool a_deep, bool b_deep, local float4 *stage) {
    local float *panels = (local float *)stage;
    float8 sums[ITEM_ROWS];
#pragma unroll
    for (int i = 0; i < ITEM_ROWS; i++)
        sums[i] = 0;

    Loader a, b;
    start_loader(&a, product.a, a_deep);
    start_loader(&b, product.b, b_deep);
    fetch_panel(&a, product.a, a_deep, 0);
    fetch_panel(&b, product.b, b_deep, 0);
#pragma unroll 1
    for (uint k = 0; k < product.depth; k += DEPTH) {
        local float *pair = panels + k / DEPTH % 2 * 2 * PANEL;
        stage_panel(&a, product.a.matrix.type, a_deep, pair);
        stage_panel(&b, product.a.matrix.type, b_deep, pair + PANEL);
        fetch_panel(&a, product.a, a_deep, k + DEPTH);
        fetch_panel(&b, product.b, b_deep, k + DEPTH);
        barrier(CLK_LOCAL_MEM_FENCE);
        sweep(pair, a_deep, pair + PANEL, b_deep, sums);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll
    for (int i = 0; i < ITEM_ROWS; i += 4) {
#pragma unroll
        for (int row = 0; row < 4; row++) {
            local float4 *to = (local float4 *)(panels + (item_row() + row) * TILE + item_column());
            to[0] = sums[i + row].lo;
            to[1] = sums[i + row].hi;
        }
        finish_band(product, i * ROW_LANES, BAND_ROWS, panels, TILE);
    }
}

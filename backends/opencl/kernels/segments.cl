/* Turns the caller's offsets into a table of segments that later kernels can trust: rows that
 * ascend within 0..R, and the number of row tiles before each segment. One work-group does it all,
 * and each lane takes a run of the columns. */

typedef struct {
    int rows, tile_rows, skip_unowned;
} Tiling;

/* Where the offsets say that a segment starts. */
INLINE int given_start(Tensor offsets, Span bounds, int rows, int segment) {
    if (present(offsets) && segment >= 1 && segment <= offsets.columns)
        return clamped(offsets, segment - 1, 0, bounds.end);
    return segment <= 1 ? 0 : rows;
}

KERNEL(LANES) find_segments(LAUNCH, TENSOR(offsets), TENSOR(segments), Tiling tiling) {
    OPEN(offsets);
    OPEN(segments);
    TEAM(team);
    const int last = segments.columns - 1, run = last / LANES + 1;
    const Span own = {LANE * run, min((LANE + 1) * run, last + 1)};
    const Span bounds = bounded_rows(offsets, tiling.rows);

    int highest = 0;
    for (int i = own.begin; i < own.end; i++)
        highest = max(highest, given_start(offsets, bounds, tiling.rows, i));
    long all_rows = 0, all_tiles = 0;
    int row = largest_before(team, highest, &all_rows), tiles = 0;

    for (int i = own.begin; i < own.end; i++) {
        const int start = given_start(offsets, bounds, tiling.rows, i);
        if (start < row)
            raise_fault(offsets);
        if (start > row && !(tiling.skip_unowned && (i == 1 || i == last)))
            tiles += (start - row - 1) / tiling.tile_rows + 1;
        row = max(row, start);
        ints(segments, FIRST_ROW)[i] = row;
        ints(segments, FIRST_TILE)[i] = tiles;
    }
    const int earlier_tiles = sum_before(team, tiles, &all_tiles);
    for (int i = own.begin; i < own.end; i++)
        ints(segments, FIRST_TILE)[i] += earlier_tiles;
}

/* Turns the caller's offsets into a table of segments that later kernels can trust: rows that
 * ascend within 0..R, and the number of row tiles before each segment. One team does it all. */

typedef struct {
    int rows, tile_rows, skip_unowned;
} Tiling;

KERNEL(LANES) find_segments(LAUNCH, TENSOR(offsets), TENSOR(segments), Tiling tiling) {
    OPEN(offsets);
    OPEN(segments);
    TEAM(team);
    const int last = segments.columns - 1;
    const Span bounds = bounded_rows(offsets, tiling.rows);
    long highest = 0, tiles = 0;
    for (int base = 0; base <= last; base += LANES) {
        const int i = base + LANE;
        int offset = i <= 1 ? 0 : tiling.rows;
        if (present(offsets) && i >= 1 && i < last)
            offset = clamped(offsets, i - 1, 0, bounds.end);

        const int previous = largest_before(team, offset, &highest);
        if (offset < previous)
            raise_fault(offsets);
        const int first_row = max(offset, previous);
        const bool skipped = tiling.skip_unowned && (i == 1 || i == last);
        const int previous_tiles = skipped ? 0 : ceil_div(first_row - previous, tiling.tile_rows);
        const int first_tile = sum_before(team, previous_tiles, &tiles) + previous_tiles;
        if (i <= last) {
            ints(segments, FIRST_ROW)[i] = first_row;
            ints(segments, FIRST_TILE)[i] = first_tile;
        }
    }
}

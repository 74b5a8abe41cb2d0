/* The maps of a reordering of runs of rows: one team checks the chunks and finds where each starts,
 * then every destination row looks up its own chunk. */

/* The rows of `table`, which has a column for each chunk and one for the rows after them all. That
 * last column of TIMES_ORDERED says whether the chunks are broken. */
enum { SOURCE_START, DESTINATION_START, TIMES_ORDERED };

KERNEL(LANES) plan_chunks_starts(LAUNCH, TENSOR(sizes), TENSOR(order), TENSOR(table), int rows) {
    OPEN(sizes);
    OPEN(order);
    OPEN(table);
    TEAM(team);
    const int chunks = sizes.columns;
    bool broken = false;

    long end = 0;
    for (long base = 0; base <= chunks; base += LANES) {
        const long chunk = base + LANE;
        const long size = chunk < chunks ? load_int(sizes, chunk) : 0;
        broken |= size < 0 || size > rows;
        const long start = sum_before(team, broken ? 0 : size, &end);
        if (chunk <= chunks) {
            ints(table, SOURCE_START)[chunk] = start;
            ints(table, TIMES_ORDERED)[chunk] = 0;
        }
    }
    broken |= end > rows;
    team_sync();

    end = 0;
    for (long base = 0; base <= chunks; base += LANES) {
        const long place = base + LANE;
        long size = 0;
        if (place < chunks) {
            const long chunk = load_int(order, place);
            if (chunk < 0 || chunk >= chunks || atomic_inc(ints(table, TIMES_ORDERED) + chunk))
                broken = true;
            else
                size = (int)load_int(sizes, chunk);
        }
        const long start = sum_before(team, size, &end);
        if (place <= chunks)
            ints(table, DESTINATION_START)[place] = start;
    }

    broken = team_any(team, broken);
    if (LANE == 0) {
        ints(table, TIMES_ORDERED)[chunks] = broken;
        if (broken)
            raise_fault(order);
    }
}

KERNEL(LANES)
plan_chunks_maps(LAUNCH, TENSOR(order), TENSOR(table), TENSOR(destination), TENSOR(source)) {
    OPEN(order);
    OPEN(table);
    OPEN(destination);
    OPEN(source);
    const int chunks = order.columns;
    EACH_UNIT(unit) {
        const long to = unit * LANES + LANE;
        if (to >= source.columns)
            continue;
        if (ints(table, TIMES_ORDERED)[chunks]) {
            ints(source, 0)[to] = ints(destination, 0)[to] = -1;
            continue;
        }
        const int place = run_containing(ints(table, DESTINATION_START), table.columns, to);
        const int chunk = place < chunks ? load_int(order, place) : chunks;
        const int from =
            ints(table, SOURCE_START)[chunk] + (to - ints(table, DESTINATION_START)[place]);
        ints(source, 0)[to] = from;
        ints(destination, 0)[from] = to;
    }
}

/* The maps of a reordering of runs of rows. The chunks' sizes are listed in both orders and
 * scanned, and then every destination row looks up its own chunk. A unit is LANES chunks or rows.
 */

/* The rows of `starts`, which has a column for each chunk and one for the rows after them all. */
enum { SOURCE_START, DESTINATION_START };

/* -1 if it is out of range. */
INLINE int chunk_at(Tensor order, long place) {
    const long chunk = load_int(order, place);
    return chunk >= 0 && chunk < order.columns ? chunk : -1;
}

/* Of several places that name one chunk, only one finds its claim standing afterwards. */
KERNEL(LANES) plan_chunks_claim(LAUNCH, TENSOR(order), TENSOR(claims)) {
    OPEN(order);
    OPEN(claims);
    EACH_UNIT(unit) {
        const long place = unit * LANES + LANE;
        const int chunk = place < order.columns ? chunk_at(order, place) : -1;
        if (chunk >= 0)
            atomic_xchg(ints(claims, 0) + chunk, place);
    }
}

/* What is wrong gets a size of -1, which is too much for the scan. */
KERNEL(LANES)
plan_chunks_sizes(LAUNCH, TENSOR(sizes), TENSOR(order), TENSOR(claims), TENSOR(starts)) {
    OPEN(sizes);
    OPEN(order);
    OPEN(claims);
    OPEN(starts);
    EACH_UNIT(unit) {
        const long i = unit * LANES + LANE;
        if (i >= sizes.columns)
            continue;
        const int chunk = chunk_at(order, i);
        const long size = chunk >= 0 && ints(claims, 0)[chunk] == i ? load_int(sizes, chunk) : -1;
        ints(starts, SOURCE_START)[i] = load_int(sizes, i);
        ints(starts, DESTINATION_START)[i] = size < 0 || size > INT_MAX ? -1 : size;
    }
}

KERNEL(LANES)
plan_chunks_maps(LAUNCH, TENSOR(order), TENSOR(starts), TENSOR(destination), TENSOR(source)) {
    OPEN(order);
    OPEN(starts);
    OPEN(destination);
    OPEN(source);
    const int chunks = order.columns, total = ints(starts, DESTINATION_START)[chunks];
    EACH_UNIT(unit) {
        const long to = unit * LANES + LANE;
        if (to >= source.columns)
            continue;
        if (total < 0 || total > source.columns) {
            if (to == 0)
                raise_fault(order);
            ints(source, 0)[to] = ints(destination, 0)[to] = -1;
            continue;
        }
        const int place = run_containing(ints(starts, DESTINATION_START), starts.columns, to);
        const int chunk = place < chunks ? load_int(order, place) : chunks;
        const int from =
            ints(starts, SOURCE_START)[chunk] + (to - ints(starts, DESTINATION_START)[place]);
        ints(source, 0)[to] = from;
        ints(destination, 0)[from] = to;
    }
}

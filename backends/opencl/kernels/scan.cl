/* Replaces each entry of a table by the sum of those before it in its row, or by -1 if that is past
 * INT_MAX. Entries count as unsigned. A unit is a part of one row. If a row has several,
 * scan_totals adds up each, and scan_parts starts from the totals before its own. */

#define SCAN_RUN 8 /* the entries that a lane takes at a time */

INLINE ulong load_run(const global int *row, long first, long end, uint run[SCAN_RUN]) {
    ulong sum = 0;
#pragma unroll
    for (int i = 0; i < SCAN_RUN; i++) {
        run[i] = first + i < end ? row[first + i] : 0;
        sum += run[i];
    }
    return sum;
}

KERNEL(LANES) scan_totals(LAUNCH, TENSOR(table), TENSOR(totals), int part_length) {
    OPEN(table);
    OPEN(totals);
    TEAM(team);
    EACH_UNIT(unit) {
        const long begin = unit % totals.columns * part_length;
        const long end = min(begin + part_length, (long)table.columns);
        long own = 0, total = 0;
        uint run[SCAN_RUN];
        for (long first = begin + LANE * SCAN_RUN; first < end; first += LANES * SCAN_RUN)
            own += load_run(ints(table, unit / totals.columns), first, end, run);
        sum_before(team, own, &total);
        if (LANE == 0)
            ((global long *)totals.data)[unit] = total;
    }
}

KERNEL(LANES) scan_parts(LAUNCH, TENSOR(table), TENSOR(totals), int part_length) {
    OPEN(table);
    OPEN(totals);
    TEAM(team);
    EACH_UNIT(unit) {
        global int *row = ints(table, unit / totals.columns);
        const int part = unit % totals.columns;
        long own = 0, total = 0;
        for (int earlier = LANE; earlier < part; earlier += LANES)
            own += load_int(totals, unit - part + earlier);
        sum_before(team, own, &total);

        const long begin = (long)part * part_length;
        const long end = min(begin + part_length, (long)table.columns);
        for (long base = begin; base < end; base += LANES * SCAN_RUN) {
            const long first = base + LANE * SCAN_RUN;
            uint run[SCAN_RUN];
            long sum = sum_before(team, load_run(row, first, end, run), &total);
#pragma unroll
            for (int i = 0; i < SCAN_RUN; i++) {
                if (first + i < end)
                    row[first + i] = sum > INT_MAX ? -1 : sum;
                sum += run[i];
            }
        }
    }
}

/* How a product divides its rows: into runs of at most `length`, each within one expert.
 *
 * The offsets lie on the device, so a grid has a block for as many runs as the worst routing gives,
 * and those past the last run end at once. */
#ifndef MOE_PORTABLE_PRODUCTS_RUNS_CUH
#define MOE_PORTABLE_PRODUCTS_RUNS_CUH

#include "../elements.cuh"
#include "../warp.cuh"

struct Range {
    int begin, count;
};

/* A range less its first elements. It may be left with fewer than none, and `begin` may then wrap.
 */
DEVICE Range after(Range range, int skipped) {
    return {int(unsigned(range.begin) + skipped), range.count - skipped};
}

struct Run {
    int expert; /* -1 for rows that no expert owns */
    Range rows; /* none, past the last run */
};

/* The rows form experts + 2 groups: those before the first expert, each expert's, and the rest. */
struct Runs {
    bool grouped; /* or else one expert owns every row, and there are no offsets and no tables */
    const int32_t *offsets;
    int32_t *first_row; /* of each group, and one entry more */
    int32_t *first_run; /* likewise */
    int experts, rows, length;
    bool with_unowned; /* whether the first and last groups have runs */
    int limit;         /* the most runs there can be */

    /* A whole warp asks together. */
    DEVICE Run operator[](int run) const {
        if (!grouped)
            return {0, run < limit ? piece({0, rows}, run) : Range{}};
        /* The last group that starts at or before the run. Each round divides the range by 32. */
        int group = 0;
        for (int range = experts + 3; range > 1;) {
            const int step = ceil_div(range, WARP), ahead = lane_id() * step;
            const bool started = ahead < range && first_run[group + ahead] <= run;
            const int passed = (__popc(warp_ballot(started)) - 1) * step;
            group += passed;
            range = least(step, range - passed);
        }
        if (group == experts + 2)
            return {};
        return {group <= experts ? group - 1 : -1,
                piece(entry(first_row, group), run - first_run[group])};
    }

    DEVICE Range rows_of(int expert) const {
        return grouped ? entry(first_row, expert + 1) : Range{0, rows};
    }

    DEVICE Range runs_of(int expert) const {
        return grouped ? entry(first_run, expert + 1) : Range{0, limit};
    }

    /* The tables' share of the scratch. */
    int64_t table_bytes() const {
        return grouped ? ceil_div(2 * (experts + 3) * int64_t(sizeof(int32_t)), 256) * 256 : 0;
    }

    /* The scratch that follows the tables. */
    float *after_tables(const moe_launch *launch) const {
        return static_cast<float *>(moe_address(launch->scratch)) + table_bytes() / sizeof(float);
    }

    /* Enqueues the kernel that fills the tables, at the start of the scratch. */
    moe_status tabulate(const moe_launch *launch);

  private:
    DEVICE static Range entry(const int32_t *table, int group) {
        return {table[group], table[group + 1] - table[group]};
    }

    DEVICE Range piece(Range whole, int number) const {
        return {whole.begin + number * length, least(length, whole.count - number * length)};
    }
};

inline Runs runs_of(const moe_tensor &offsets, int64_t rows, int length, bool with_unowned) {
    Runs runs = {};
    runs.grouped = moe_present(&offsets);
    runs.offsets = data_of<int32_t>(offsets);
    runs.experts = runs.grouped ? int(offsets.shape[0] - 1) : 1;
    runs.rows = int(rows);
    runs.length = length;
    runs.with_unowned = with_unowned;
    const int64_t groups = runs.grouped ? runs.experts + (with_unowned ? 2 : 0) : 1;
    runs.limit = int((rows + least(groups, rows) * (length - 1)) / length);
    return runs;
}

/* A grid of at least this many blocks. HIP allows fewer than 2^32 threads along an axis. */
inline dim3 grid_of(int64_t blocks) {
    const int64_t height = most(ceil_div(blocks, int64_t(1) << 23), 1);
    return dim3(unsigned(ceil_div(blocks, height)), unsigned(height));
}

DEVICE unsigned block_number() { return blockIdx.y * gridDim.x + blockIdx.x; }

#endif

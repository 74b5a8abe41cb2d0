/* How a product divides its rows: into runs of at most `length`, each within one expert.
 *
 * The offsets lie on the device, so a grid has a block for as many runs as the worst routing gives,
 * and those past the last run end at once. */
#ifndef MOE_PORTABLE_PRODUCTS_RUNS_CUH
#define MOE_PORTABLE_PRODUCTS_RUNS_CUH

#include <math.h>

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

constexpr int MOST_WALKED = 1024;                  /* experts */
constexpr int WALK_BYTES = 2 * WARP * sizeof(int); /* of shared memory */

/* `join` over the values of the block's earlier threads, and 0. `totals` has room for its warps. */
template <class Join>
DEVICE int join_earlier(int value, int *totals, Join join) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        const int earlier = shuffle(value, (lane_id() - step) & (WARP - 1));
        value = lane_id() >= step ? join(value, earlier) : value;
    }
    if (lane_id() == WARP - 1)
        totals[warp_id()] = value;
    value = shuffle(value, (lane_id() - 1) & (WARP - 1));
    value = lane_id() > 0 ? value : 0;
    __syncthreads();
    for (int warp = 0; warp < warp_id(); warp++)
        value = join(value, totals[warp]);
    return value;
}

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
        return {expert_of(group), piece(entry(first_row, group), run - first_run[group])};
    }

    /* The whole block goes through the offsets, and calls visit(group, its rows, its runs) once for
     * each group. An offset is clamped to 0..R, to the last and to those before it. The start of
     * the block's dynamic shared memory is used. */
    template <class Visit>
    DEVICE void walk(uint32_t *fault, Visit visit) const {
        const int groups = experts + 2, share = int(ceil_div(unsigned(groups), blockDim.x));
        const int begin = least(int(threadIdx.x) * share, groups),
                  end = least(begin + share, groups);
        const int last = least(offsets[experts], rows);
        const auto each_group = [&](int row, int run, auto body) {
#pragma unroll 1
            for (int group = begin; group < end; group++) {
                const int stated = group <= experts ? offsets[group] : rows;
                const int next = most(row, group <= experts ? least(stated, last) : rows);
                const bool counts = with_unowned || expert_of(group) >= 0;
                const int runs = counts ? int(ceil_div(unsigned(next - row), unsigned(length))) : 0;
                body(group, Range{row, next - row}, Range{run, runs}, next != stated);
                row = next, run += runs;
            }
            return run;
        };
        int highest = 0;
#pragma unroll 4
        for (int group = begin; group < least(end, experts + 1); group++)
            highest = most(highest, least(offsets[group], last));
        int *const scratch = reinterpret_cast<int *>(dynamic_shared());
        const int row = join_earlier(highest, scratch, [](int a, int b) { return most(a, b); });
        const int own_runs = each_group(row, 0, [](auto...) {});
        const int run = join_earlier(own_runs, scratch + WARP, [](int a, int b) { return a + b; });
        each_group(row, run, [&](int group, Range own, Range runs, bool clamped) {
            if (clamped)
                raise_fault(fault);
            visit(group, own, runs);
        });
    }

    /* Whether each block can walk the offsets for itself in less time than the tables' launch. */
    bool can_walk() const { return experts <= MOST_WALKED && limit > 0; }

    /* Like [], with or without tables. The whole block asks together, before it uses its dynamic
     * shared memory. */
    DEVICE Run find(int run, uint32_t *fault) const {
        if (!grouped || first_row)
            return (*this)[run];
        return search(fault, [&](int group, Range own, Range runs, Run &found) {
            if (unsigned(run - runs.begin) < unsigned(runs.count))
                found = {expert_of(group), piece(own, run - runs.begin)};
        });
    }

    /* Likewise an expert's rows. */
    DEVICE Range find_rows(int expert, uint32_t *fault) const {
        if (!grouped || first_row)
            return grouped ? entry(first_row, expert + 1) : Range{0, rows};
        const auto is_wanted = [&](int group, Range own, Range, Run &found) {
            if (group == expert + 1)
                found.rows = own;
        };
        return search(fault, is_wanted).rows;
    }

    DEVICE Range runs_of(int expert) const {
        return grouped ? entry(first_run, expert + 1) : Range{0, limit};
    }

    /* About how many runs a random routing gives. */
    int64_t likely() const {
        const double used = -experts * expm1(-double(rows) / experts);
        return least<int64_t>(llround(fmax(used, double(rows) / length + used / 2)), limit);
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
    DEVICE int expert_of(int group) const { return group <= experts ? group - 1 : -1; }

    template <class Visit>
    DEVICE Run search(uint32_t *fault, Visit visit) const {
        Run &shared = *reinterpret_cast<Run *>(dynamic_shared() + WALK_BYTES);
        if (threadIdx.x == 0)
            shared = {};
        walk(fault, [&](int group, Range own, Range runs) { visit(group, own, runs, shared); });
        __syncthreads();
        const Run found = shared;
        __syncthreads();
        return found;
    }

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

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

/* From lane 0, the compiler knows that it is the same for all. */
DEVICE Run as_lane_has(Run run, int lane) {
    return {shuffle(run.expert, lane),
            {shuffle(run.rows.begin, lane), shuffle(run.rows.count, lane)}};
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

    DEVICE int expert_of(int group) const { return group <= experts ? group - 1 : -1; }

    /* The rows of one of a group's runs. */
    DEVICE Range piece(Range whole, int number) const {
        return {whole.begin + number * length, least(length, whole.count - number * length)};
    }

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

    /* A team of `size` threads goes through the offsets, and each `member` calls visit(group, its
     * rows, its runs) for one group a turn, which may be past the last. An offset is clamped to
     * 0..R, to the last and to those before it. join_members is the team's lanes_scan. */
    template <class JoinMembers, class Visit>
    DEVICE void walk(int member, int size, JoinMembers join_members, uint32_t *fault,
                     Visit visit) const {
        const auto end_of = [&](int group) { return group <= experts ? offsets[group] : rows; };
        const int last = least(offsets[experts], rows);
        int later = end_of(member), row = 0, run = 0;
#pragma unroll 1
        for (int first = 0; first < experts + 2; first += size) {
            const int group = first + member, stated = later;
            later = end_of(group + size);
            const int end = most(row, group <= experts ? least(stated, last) : rows);
            const Scan<int> ends = join_members(end, [](int a, int b) { return most(a, b); });
            const int begin = most(row, ends.before), count = most(end - begin, 0);
            const bool has_runs = with_unowned || expert_of(group) >= 0;
            const int own = has_runs ? int(ceil_div(unsigned(count), unsigned(length))) : 0;
            const Scan<int> runs = join_members(own, Add());
            if (begin + count != stated)
                raise_fault(fault);
            visit(group, Range{begin, count}, Range{run + runs.before, own});
            row = ends.total, run += runs.total;
        }
    }

    template <class Visit>
    DEVICE void walk_by_warp(uint32_t *fault, Visit visit) const {
        const auto join = [](int value, auto pair) { return lanes_scan(value, pair); };
        walk(lane_id(), WARP, join, fault, visit);
    }

    template <class Visit>
    DEVICE void walk_by_block(uint32_t *fault, Visit visit) const {
        const auto join = [](int value, auto pair) { return block_scan(value, pair); };
        walk(int(threadIdx.x), int(blockDim.x), join, fault, visit);
    }

    /* Like [], with or without tables. With SOLE, the expert is -1 unless it has no other run. */
    template <bool SOLE = false>
    DEVICE Run find(int run, uint32_t *fault) const {
        if (!grouped || first_row) {
            Run found = (*this)[run];
            if (SOLE && (grouped ? entry(first_run, found.expert + 1).count : limit) > 1)
                found.expert = -1;
            return as_lane_has(found, 0);
        }
        return search(fault, [&](int group, Range own, Range runs, Run &found) {
            if (unsigned(run - runs.begin) < unsigned(runs.count))
                found = {SOLE && runs.count > 1 ? -1 : expert_of(group),
                         piece(own, run - runs.begin)};
        });
    }

    /* Likewise an expert's rows, and its runs. */
    DEVICE Range find_rows(int expert, uint32_t *fault) const {
        return grouped ? find_range<false>(expert, fault) : Range{0, rows};
    }
    DEVICE Range find_runs(int expert, uint32_t *fault) const {
        return grouped ? find_range<true>(expert, fault) : Range{0, limit};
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

    /* Says where the tables of grouped rows are to be. */
    void place_tables(moe_mem place) {
        first_row = static_cast<int32_t *>(moe_address(place));
        first_run = first_row + experts + 3;
    }

    /* Enqueues the kernel that fills the tables, at the start of the scratch. */
    moe_status tabulate(const moe_launch *launch);

    /* Likewise, unless this many blocks can walk the offsets in less time than that launch. */
    moe_status prepare(const moe_launch *launch, int64_t blocks);

  private:
    /* The warp walks the offsets, and at most one lane finds any rows. */
    template <class Visit>
    DEVICE Run search(uint32_t *fault, Visit visit) const {
        Run found = {};
        walk_by_warp(fault,
                     [&](int group, Range own, Range runs) { visit(group, own, runs, found); });
        const int finder = __popc(warp_ballot(found.rows.count > 0) - 1) % WARP;
        return as_lane_has(as_lane_has(found, finder), 0);
    }

    template <bool RUNS>
    DEVICE Range find_range(int expert, uint32_t *fault) const {
        if (first_row)
            return as_lane_has({0, entry(RUNS ? first_run : first_row, expert + 1)}, 0).rows;
        const auto is_wanted = [&](int group, Range own, Range runs, Run &found) {
            if (group == expert + 1)
                found.rows = RUNS ? runs : own;
        };
        return search(fault, is_wanted).rows;
    }

    DEVICE static Range entry(const int32_t *table, int group) {
        return {table[group], table[group + 1] - table[group]};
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

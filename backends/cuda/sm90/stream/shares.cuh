/* Which rows a block takes. All take as many, whatever the routing.
 *
 * The experts' steps are laid along a line, with a gap after each expert, and the line is cut into
 * equal shares. An expert that lies within one share goes straight to dw. Any other leaves a
 * partial in each, and is listed as a pending sum. */
#ifndef MOE_SM90_STREAM_SHARES_CUH
#define MOE_SM90_STREAM_SHARES_CUH

#include "layout.cuh"

namespace stream {

/* The list has an entry for each expert, or for each share if those are fewer: no two experts that
 * are cut begin in the same. An entry's partials are numbered from its own number plus that of its
 * first share, so they follow those of the entry before. */
inline PendingSums pending_sums(const PendingSum *entries, int experts, int shares) {
    const int count = least(experts, shares);
    return {entries, count, count + shares - 1};
}

/* It clamps the offsets as Runs::walk does, and so does Share. */
struct Line {
    const Gradient &call;
    int first_row = 0, last_row = call.steps.rows;
    int share; /* its length */

    DEVICE explicit Line(const Gradient &call) : call(call) {
        const Runs &steps = call.steps;
        if (steps.grouped) {
            last_row = most(least(steps.offsets[steps.experts], last_row), 0);
            first_row = most(least(steps.offsets[0], last_row), 0);
        }
        share = int(ceil_div(unsigned(start_of(steps.experts, last_row) - call.gap), gridDim.x));
    }

    /* Of an expert whose rows begin here. Even one with none has a step. */
    DEVICE int start_of(int expert, int row) const {
        return int(call.step_rows.quotient(row - first_row)) + expert * (call.gap + 1);
    }

    DEVICE int own_start() const { return int(blockIdx.x) * share; }

    /* For the whole block, which then has to meet. Past the line's end, it finds no expert. */
    DEVICE void find_first(Run &first) const {
        if (threadIdx.x == 0)
            first = {call.steps.grouped ? call.steps.experts : 0, {0, last_row}};
        if (!call.steps.grouped)
            return;
        call.steps.walk_by_block(call.fault, [&](int group, Range rows, Range) {
            const int expert = call.steps.expert_of(group);
            if (expert >= 0 && start_of(expert, rows.begin) <= own_start() &&
                own_start() < start_of(expert + 1, rows.begin + rows.count))
                first = {expert, rows};
        });
    }
};

struct Step {
    Range rows;
    StepNote note;
};

/* A warp's way through its block's share. Time counts steps from the share's start.
 *
 * An expert's rows are in the order of their tokens. So the blocks that share one deal its steps
 * out in the order of time: then all read the same tokens at about the same time, from L2. */
class Share {
    const Line line;
    const Gradient &call = line.call;
    Run run;
    int ends = 0; /* as the offsets have them, of 32 experts: one for each lane */
    int time = 0, stop = 0;
    int earlier;             /* the shares that have some of this expert before this one */
    int phase, always, more; /* from `phase` on, `more` times have one block more than `always` */
    int target;

    DEVICE void fetch_ends() {
        if (call.steps.grouped)
            ends =
                call.steps
                    .offsets[least(run.expert / WARP * WARP + lane_id() + 1, call.steps.experts)];
    }

    DEVICE bool lists_experts() const { return call.steps.experts <= int(gridDim.x); }

    DEVICE void list(int number, PendingSum sum) const {
        if (call.pending && blockIdx.y == 0 && threadIdx.x == MATH_WARPS * WARP)
            call.pending[number] = sum;
    }

    /* Returns whether the expert starts before the share ends. */
    DEVICE bool enter() {
        const int length = line.share, start = line.start_of(run.expert, run.rows.begin);
        const int steps = int(call.step_rows.quotient(most(run.rows.count - 1, 0))) + 1;
        const int first = int(unsigned(start) / length);
        earlier = int(blockIdx.x) - first, phase = start - first * length;
        if (earlier < 0)
            return false;
        always = int(unsigned(steps) / length), more = steps - always * length;
        time = most(start - line.own_start(), 0);
        stop = least(start + steps - line.own_start(), length);

        const int shares = always + (phase + more > 0) + (phase + more > length);
        const int number = lists_experts() ? run.expert : first;
        target = shares > 1 ? ~(number + first + earlier) : run.expert;
        if (earlier == 0 && (shares > 1 || lists_experts()))
            list(number, {run.expert, {number + first, shares}});
        return true;
    }

    DEVICE bool enter_next() {
        if (++run.expert >= call.steps.experts)
            return false;
        if (run.expert % WARP == 0)
            fetch_ends();
        const int begin = run.rows.begin + run.rows.count;
        const int end = most(least(shuffle(ends, run.expert % WARP), line.last_row), begin);
        run.rows = {begin, end - begin};
        return enter();
    }

  public:
    DEVICE Share(const Line &line, Run first) : line(line), run(first) {
        if (!lists_experts())
            list(int(blockIdx.x), {});
        fetch_ends();
        if (run.expert < call.steps.experts)
            enter();
    }

    /* The next step after so many. There is none after NO_STEP. */
    DEVICE Step take(int skipped) {
        while (time + skipped >= stop) {
            skipped -= most(stop - time, 0);
            if (!enter_next())
                return {{}, {0, 0, NO_STEP}};
        }
        time += skipped;
        const int dealt = always * time + least(most(time - phase, 0), more) +
                          least(time, most(phase + more - line.share, 0));
        const int rows = int(call.step_rows.value);
        const Range rest = after(run.rows, (dealt + earlier - (time < phase)) * rows);
        const int count = least(rest.count, rows);
        return {{rest.begin, count},
                {int(ceil_div(unsigned(count), GROUP_ROWS)), target, ++time < stop ? INNER : LAST}};
    }
};

} // namespace stream

#endif

/* The warps that fill the decode kernel's ring. */
#ifndef MOE_SM90_DECODE_LOADS_CUH
#define MOE_SM90_DECODE_LOADS_CUH

#include "decode_call.cuh"

/* Where a stage's boxes begin. Each has a run of k, with a row for every column. But of a
 * transposed weight each has half the columns: with a concatenated gate, the even or the odd. */
DEVICE int4 weight_box(const Projection &projection, int expert, int column, int k, int box) {
    const int first =
        projection.concatenated ? (column + box * projection.columns) / 2 : column + box * BOX / 2;
    return projection.transposed ? int4{first, k, expert, 0}
                                 : int4{k + box * BOX, 0, column / 2, expert};
}

/* One thread takes the tickets, turns them into jobs, and fetches their weights. */
class WeightLoader {
  public:
    DEVICE WeightLoader(const Decode &call, DecodeShared &shared, uint32_t ring)
        : call(call), shared(shared), weights(ring + STAGE_BOXES * call.input_box_bytes()),
          ticket(shared.first_ticket) {}

    DEVICE void run() {
        const uint32_t ups = shared.group_count * call.projections[UP].tickets;
        const uint32_t all = ups + shared.group_count * call.projections[DOWN].tickets;
        while (ticket < all) {
            load_ticket(ticket < ups ? UP : DOWN, ticket < ups ? ticket : ticket - ups);
        }
        post({});
    }

  private:
    const Decode &call;
    DecodeShared &shared;
    uint32_t weights, ticket;
    RingCursor next_job, next, oldest; /* the stages to be fetched, and longest on its way */
    int flying = 0;

    /* Once its first stage is free, so is a job's own place. */
    DEVICE void post(const Job &job) {
        shared.used[next.place].wait(next.phase - 1);
        shared.jobs[next_job.place] = job;
        shared.posted[next_job.place].arrive();
        next_job.advance(call);
    }

    DEVICE void load_job(const Job &job, int ticket_step, uint64_t policy) {
        const Projection &projection = call.projections[job.direction];
        int4 boxes[STAGE_BOXES];
#pragma unroll
        for (int box = 0; box < STAGE_BOXES; box++)
            boxes[box] = weight_box(projection, job.expert, job.column, 0, box);
        const int2 stride = projection.transposed ? int2{0, STAGE_DEPTH} : int2{STAGE_DEPTH, 0};
        const int stages = projection.stages, most_flying = projection.flying_stages;
        const int bytes = projection.tile_columns * STAGE_BOXES * BOX_ROW_BYTES;
        post(job);
#pragma unroll 1
        for (int step = 0; step < stages; step++, flying++, next.advance(call)) {
            if (step == ticket_step)
                ticket = take_ticket(&call.counters->tickets_taken);
            shared.used[next.place].wait(next.phase - 1);
#pragma unroll 1
            for (; flying >= most_flying; flying--, oldest.advance(call))
                shared.landed[oldest.place].wait(oldest.phase);
            shared.landed[next.place].arrive_expecting(bytes);
#pragma unroll
            for (int box = 0; box < STAGE_BOXES; box++) {
                load_box(weights + next.place * call.stage_bytes + box * BOX_BYTES, projection.map,
                         boxes[box], shared.landed[next.place], policy);
                boxes[box].x += stride.x, boxes[box].y += stride.y;
            }
        }
    }

    /* The next ticket is taken only at the last stage, so that it goes to a block that is free. A
     * tile stays in L2 while its group has more rows. */
    DEVICE void load_ticket(Direction direction, uint32_t number) {
        const Projection &projection = call.projections[direction];
        const int index = int(number / projection.tickets);
        const Group group = shared.groups[index];
        int column = int(number % projection.tickets) * projection.ticket_columns, row = 0;
        const int end = least(column + projection.ticket_columns, projection.columns);
#pragma unroll 1
        while (column < end) {
            const Job job = {column,
                             int16_t(index),
                             group.expert,
                             int16_t(group.first_row + row),
                             int16_t(least(group.rows - row, call.stage_rows)),
                             direction};
            row += job.rows;
            if (row == group.rows)
                row = 0, column += projection.tile_columns;
            load_job(job, column < end ? -1 : projection.stages - 1, cache_policy(row == 0));
        }
    }
};

/* A warpgroup gathers each stage's rows: of x for up, and of a, once it is there, for down. */
class InputLoader {
  public:
    DEVICE InputLoader(const Decode &call, DecodeShared &shared, uint32_t ring)
        : call(call), shared(shared), ring(ring) {}

    DEVICE void run() {
        RingCursor jobs;
        for (Job job; (job = shared.next_job(call, jobs)).rows;)
            load_job(job);
    }

  private:
    static constexpr int ROW_CHUNKS = STAGE_BOXES * BOX_CHUNKS;
    static constexpr int PASS_ROWS = WARPGROUP / ROW_CHUNKS, PASSES = BOX / PASS_ROWS;

    const Decode &call;
    DecodeShared &shared;
    uint32_t ring;
    RingCursor next;
    int ready_groups = 0;

    DEVICE static int thread() { return int(threadIdx.x % WARPGROUP); }

    /* One warp polls, and looks at the groups that follow too. */
    DEVICE void await_a(int first) {
        sync_threads<WARPGROUP>(INPUTS_BARRIER);
        if (thread() < WARP) {
            const int group = least(first + lane_id(), shared.group_count - 1);
            const uint32_t whole = shared.groups[group].rows * call.projections[UP].tiles;
            uint32_t unfinished;
            do
                unfinished = warp_ballot(counted(&call.counters->up_rows[group]) < whole);
            while (unfinished & 1);
            if (lane_id() == 0)
                shared.ready_groups = first + (unfinished ? __ffs(int(unfinished)) - 1 : WARP);
        }
        sync_threads<WARPGROUP>(INPUTS_BARRIER);
        ready_groups = shared.ready_groups;
    }

    DEVICE void load_job(const Job &job) {
        const Projection &projection = call.projections[job.direction];
        const int chunk = thread() % ROW_CHUNKS, first_row = thread() / ROW_CHUNKS;
        const uint32_t first = ring + chunk / BOX_CHUNKS * call.input_box_bytes() +
                               box_offset(first_row, chunk % BOX_CHUNKS);
        const int passes = ceil_div(job.rows - first_row, PASS_ROWS);
        const uint16_t *rows[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES && pass < passes; pass++) {
            const uint32_t slot = shared.slot_of_row[job.first_row + first_row + pass * PASS_ROWS];
            rows[pass] = projection.input[__umulhi(2 * slot, projection.input_ratio)];
        }
        const int depth = projection.depth;
        if (job.direction == DOWN && job.group >= ready_groups)
            await_a(job.group);
#pragma unroll 1
        for (int base = 0; base < depth; base += STAGE_DEPTH, next.advance(call)) {
            const bool beyond = base + chunk * CHUNK >= depth;
            const uint32_t k = beyond ? 0 : base + chunk * CHUNK,
                           to = first + next.place * call.stage_bytes;
            shared.used[next.place].wait(next.phase - 1);
#pragma unroll
            for (int pass = 0; pass < PASSES && pass < passes; pass++)
                copy_16(to + pass * PASS_ROWS * BOX_ROW_BYTES, rows[pass] + k, beyond);
            shared.gathered[next.place].arrive_after_copies();
        }
    }
};

/* wgmma sees the inputs only after a fence. That waits for its thread's earlier accesses, so it
 * goes to a thread that makes none. */
DEVICE void fence_inputs(const Decode &call, DecodeShared &shared) {
    RingCursor jobs, next;
    for (Job job; (job = shared.next_job(call, jobs)).rows;) {
#pragma unroll 1
        for (int left = call.projections[job.direction].stages; left > 0;
             left--, next.advance(call)) {
            shared.gathered[next.place].wait(next.phase);
            fence_async_proxy();
            shared.fenced[next.place].arrive();
        }
    }
}

#endif

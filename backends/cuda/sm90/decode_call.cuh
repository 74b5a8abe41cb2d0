/* What the decode kernel is asked to do, and what its warps share. */
#ifndef MOE_SM90_DECODE_CALL_CUH
#define MOE_SM90_DECODE_CALL_CUH

#include "boxes.cuh"
#include "portable/routing/router.cuh"
#include "ptx/access.cuh"
#include "ptx/async.cuh"

/* A block's warps begin here. Those of math and of inputs plan first. */
constexpr int WARPGROUP = 4 * WARP;
enum {
    MATH_THREAD = 0,
    INPUTS_THREAD = WARPGROUP,
    WEIGHTS_THREAD = 2 * WARPGROUP,
    FENCE_THREAD = WEIGHTS_THREAD + WARP
};
constexpr int PLANNERS = WEIGHTS_THREAD, DECODE_THREADS = FENCE_THREAD + WARP;
enum { PLANNERS_BARRIER = 1, MATH_BARRIER, INPUTS_BARRIER };

/* These size the tables in shared memory. */
constexpr int MOST_SLOTS = 2048, MOST_LOCAL_EXPERTS = WARP * WARP, MOST_EXPERTS = 4096;
constexpr int SHARE_TOKENS = PLANNERS / WARP; /* that a block routes at once, a warp each */
constexpr int MOST_LOGIT_RUNS = 8;

/* A tile is up to BOX outputs of one expert's weight, and a stage is a run of its k. In the ring, a
 * stage has its boxes of input and then its boxes of weights. */
constexpr int STAGE_BOXES = 2, STAGE_DEPTH = STAGE_BOXES * BOX, MOST_STAGES = 10;
constexpr int RING_ALIGNMENT = 8 * BOX_ROW_BYTES; /* the period of the swizzle */
constexpr int THREAD_COLUMNS = 4;                 /* of a tile, that one thread stores */

/* One of the two products, up or down. Columns number its outputs with each gate beside its
 * partner, however the weight has them. */
struct Projection {
    CUtensorMap map;
    Rows<const uint16_t> input, bias;
    Rows<uint16_t> output; /* by slot */
    uint32_t input_ratio;  /* rows of input to a slot, times 2^31 */
    bool transposed;
    bool concatenated; /* column 2i is output i, and column 2i + 1 is output columns/2 + i */
    int depth, stages; /* k, in elements and in stages */
    int columns, tile_columns, ticket_columns;
    int tiles, tickets; /* of each expert */
    int flying_stages;  /* the most that are on their way to a block */
};

/* Zero at the start. Those that blocks wait for share no line of the cache with the tickets. */
struct DecodeCounters {
    alignas(128) uint32_t shares_taken;
    alignas(128) uint32_t shares_routed;
    alignas(128) uint32_t tickets_taken;
    alignas(128) uint32_t down_rows;                   /* done, summed over the tiles */
    alignas(128) uint32_t up_rows[MOST_LOCAL_EXPERTS]; /* likewise, for each group */
};

enum Direction : int8_t { UP, DOWN };

struct Decode {
    Projection projections[2]; /* by Direction */
    int tokens, top_k;
    int experts, local_experts;
    moe_activation activation;
    Rows<uint16_t> out;
    AnyInts ids, expert_map; /* the ids are an input, unless the kernel routes */
    float *weights;          /* likewise */
    int32_t *counts;

    /* With these the kernel routes: [logit_runs, T, E], to be added up. */
    const float *logit_parts;
    int logit_runs;
    Router router;
    Rows<float> logits;

    int stage_rows; /* of input: a multiple of 8, up to BOX */
    int stage_bytes, ring_stages;
    DecodeCounters *counters;
    uint32_t *fault;

    DEVICE int slots() const { return tokens * top_k; }
    DEVICE int input_box_bytes() const { return stage_rows * BOX_ROW_BYTES; }

    /* Whether every block routes all the tokens for itself. */
    DEVICE bool routes_alone() const { return logit_parts && tokens <= SHARE_TOKENS; }
};

/* An expert that has rows. */
struct alignas(8) Group {
    int16_t expert, first_row, rows;
};

/* One tile, against as many of its group's rows as a stage holds. No rows mean the end. */
struct alignas(16) Job {
    int column;
    int16_t group, expert, first_row, rows;
    Direction direction;
};

/* A place in the ring of stages, or in that of jobs, which is as long. */
struct RingCursor {
    int place = 0, phase = 0;

    DEVICE void advance(const Decode &call) {
        if (++place == call.ring_stages)
            place = 0, phase++;
    }
};

struct DecodeShared {
    /* A stage's inputs have come, wgmma can see them, its weights have come, and it is free. */
    Barrier gathered[MOST_STAGES], fenced[MOST_STAGES], landed[MOST_STAGES], used[MOST_STAGES];
    Barrier posted[MOST_STAGES];
    Job jobs[MOST_STAGES];
    Barrier logits_added, routed, y_whole;

    int16_t expert_of_slot[MOST_SLOTS]; /* the local one, or -1 */
    int16_t slot_of_row[MOST_SLOTS];
    float weight_of_slot[MOST_SLOTS];
    Group groups[MOST_LOCAL_EXPERTS];
    int group_count, row_count;
    int ready_groups;
    uint32_t share, first_ticket;

    DEVICE void init_barriers() {
        if (threadIdx.x < MOST_STAGES) {
            gathered[threadIdx.x].init(WARPGROUP);
            fenced[threadIdx.x].init(1);
            landed[threadIdx.x].init(1);
            used[threadIdx.x].init(WARPGROUP / WARP);
            posted[threadIdx.x].init(1);
        } else if (threadIdx.x == WARP) {
            logits_added.init(PLANNERS);
            routed.init(PLANNERS);
            y_whole.init(1);
        }
    }

    DEVICE Job next_job(const Decode &call, RingCursor &cursor) const {
        posted[cursor.place].wait(cursor.phase);
        const Job job = jobs[cursor.place];
        cursor.advance(call);
        return job;
    }
};

#endif

#include "launch.h"

/* A batch has a multiple of this many slots, and no fewer slots than there are experts. The tally
 * is then about as large as the ids. */
enum { BATCH_STEP = 256 };

typedef struct plan_scratch {
    struct {
        int32_t align, capacity, batch_slots, experts;
    } layout;
    moe_tensor tally, places, counts, starts;
    moe_mem end;
} plan_scratch;

static plan_scratch divide_scratch(const moe_plan_args *args, moe_mem start) {
    const int64_t slots = moe_elements(&args->ids);
    const int64_t experts = args->maps.offsets.shape[0] - 1;
    const int64_t keys =
        experts + (args->keep_unrouted ? larger(moe_elements(&args->expert_map), 1) : 0);
    const int64_t batch_slots = larger(ceil_div(keys, BATCH_STEP), 1) * BATCH_STEP;
    plan_scratch scratch = {{args->align, args->capacity, (int32_t)batch_slots, (int32_t)experts},
                            .end = start};
    scratch.tally = take_scratch(&scratch.end, MOE_I32, ceil_div(slots, batch_slots), keys);
    scratch.places = take_scratch(&scratch.end, MOE_I32, 2, slots);
    scratch.counts = take_scratch(&scratch.end, MOE_I32, 1, keys);
    scratch.starts = take_scratch(&scratch.end, MOE_I32, 1, keys + 1);
    return scratch;
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return (int64_t)divide_scratch((const moe_plan_args *)op, (moe_mem){0}).end.offset;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_args *args = (const moe_plan_args *)op;
    const moe_maps *maps = &args->maps;
    const plan_scratch scratch = divide_scratch(args, launch->scratch);
    const int64_t rows =
        larger(moe_elements(&maps->slot_of_row), moe_elements(&maps->token_of_row));
    const int64_t longest_map =
        larger(larger(rows, moe_elements(&args->ids)), moe_elements(&maps->slot_offsets));
    const opencl_call steps[] = {
        {"plan_count",
         scratch.tally.shape[0],
         {&args->ids, &args->tokens, &args->expert_map, &maps->slot_offsets, &scratch.tally,
          &scratch.places},
         &scratch.layout,
         sizeof scratch.layout},
        {"plan_total", scratch.tally.shape[1], {&scratch.tally, &scratch.counts}, NULL, 0},
        {"plan_offsets",
         1,
         {&scratch.counts, &scratch.starts, &maps->counts, &maps->offsets, &args->offsets_copy},
         &scratch.layout,
         sizeof scratch.layout},
        {"plan_maps",
         units_for(launch->device, longest_map),
         {&args->ids, &args->tokens, &scratch.tally, &scratch.places, &scratch.counts,
          &scratch.starts, &maps->row_of_slot, &maps->slot_of_row, &maps->token_of_row,
          &maps->slot_offsets},
         &scratch.layout,
         sizeof scratch.layout}};

    moe_status status = MOE_OK;
    for (size_t i = 0; i < sizeof steps / sizeof *steps && status == MOE_OK; i++)
        status = enqueue(launch, &steps[i]);
    return status;
}

const moe_kernel opencl_plan = {"team.plan", sizeof(moe_plan_args), accepts, run};

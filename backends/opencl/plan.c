#include "launch.h"

enum {
    /* A batch has a multiple of this many slots, and more slots than there are digits. The tally is
     * then no larger than the ids. */
    BATCH_STEP = 256,
    LOW_BITS = 8 /* of a key that is too large to be one digit */
};

typedef struct plan_layout {
    int32_t align, capacity, top_k, experts, last_key, digit_shift, digit_mask, batch_slots;
} plan_layout;

/* The sort by one digit. */
typedef struct plan_pass {
    plan_layout layout;
    moe_tensor tally, tally_as_row, totals;
} plan_pass;

typedef struct plan_scratch {
    int pass_count;
    plan_pass passes[2];
    moe_tensor places, sorted, firsts, starts, totals;
    moe_mem end;
} plan_scratch;

static plan_pass take_pass(moe_mem *scratch, plan_layout layout, int64_t slots, int32_t shift,
                           int32_t digits) {
    plan_pass pass = {.layout = layout};
    pass.layout.digit_shift = shift;
    pass.layout.digit_mask = digits > layout.last_key >> shift ? -1 : digits - 1;
    pass.layout.batch_slots = (digits / BATCH_STEP + 1) * BATCH_STEP;
    const int64_t batches = larger(ceil_div(slots, pass.layout.batch_slots), 1);
    pass.tally = take_scratch(scratch, MOE_I32, digits, batches);
    pass.tally_as_row = moe_matrix(pass.tally.mem, MOE_I32, 1, digits * batches);
    pass.totals = take_scan_totals(scratch, &pass.tally_as_row);
    return pass;
}

static plan_scratch divide_scratch(const moe_plan_args *args, moe_mem start) {
    const int64_t slots = moe_elements(&args->ids);
    const int32_t experts = (int32_t)args->maps.offsets.shape[0] - 1;
    const int32_t keys =
        experts + (args->keep_unrouted ? (int32_t)larger(moe_elements(&args->expert_map), 1) : 0);
    const plan_layout layout = {args->align, args->capacity, (int32_t)args->ids.shape[1], experts,
                                .last_key = keys};
    plan_scratch scratch = {.pass_count = keys < MOST_DIGITS ? 1 : 2, .end = start};
    if (scratch.pass_count == 1) {
        scratch.passes[0] = take_pass(&scratch.end, layout, slots, 0, keys + 1);
    } else {
        scratch.passes[0] = take_pass(&scratch.end, layout, slots, 0, 1 << LOW_BITS);
        scratch.passes[1] =
            take_pass(&scratch.end, layout, slots, LOW_BITS, (keys >> LOW_BITS) + 1);
        scratch.sorted = take_scratch(&scratch.end, MOE_I32, 2, slots);
    }
    scratch.places = take_scratch(&scratch.end, MOE_I32, 3, slots);
    scratch.firsts = take_scratch(&scratch.end, MOE_I32, 1, keys + 1);
    scratch.starts = take_scratch(&scratch.end, MOE_I32, 1, keys + 1);
    scratch.totals = take_scan_totals(&scratch.end, &scratch.starts);
    return scratch;
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return (int64_t)divide_scratch((const moe_plan_args *)op, (moe_mem){0}).end.offset;
}

static moe_status sort_by_digit(const moe_launch *launch, const moe_plan_args *args,
                                const plan_scratch *scratch, const plan_pass *pass) {
    const opencl_call count = {"plan_count",
                               pass->tally.shape[1],
                               {&args->ids, &args->tokens, &args->expert_map,
                                &args->maps.slot_offsets, &scratch->sorted, &pass->tally,
                                &scratch->places},
                               &pass->layout,
                               sizeof pass->layout};
    const opencl_call reorder = {"plan_reorder",
                                 units_for(launch->device, scratch->sorted.shape[1]),
                                 {&pass->tally, &scratch->places, &scratch->sorted},
                                 &pass->layout,
                                 sizeof pass->layout};
    moe_status status = enqueue(launch, &count);
    status = status ? status : scan_rows(launch, &pass->tally_as_row, &pass->totals);
    return status ? status : enqueue(launch, &reorder);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_args *args = (const moe_plan_args *)op;
    const moe_maps *maps = &args->maps;
    const plan_scratch scratch = divide_scratch(args, launch->scratch);
    const plan_pass *last = &scratch.passes[scratch.pass_count - 1];
    const int64_t rows =
        larger(moe_elements(&maps->slot_of_row), moe_elements(&maps->token_of_row));
    const int64_t longest_map =
        larger(larger(rows, moe_elements(&args->ids)),
               larger(moe_elements(&maps->offsets), moe_elements(&maps->slot_offsets)));
    const opencl_call lay_out = {
        "plan_starts",
        units_for(launch->device, scratch.starts.shape[1]),
        {&last->tally, &scratch.sorted, &scratch.firsts, &scratch.starts, &maps->counts},
        &last->layout,
        sizeof last->layout};
    const opencl_call write_maps = {"plan_maps",
                                    units_for(launch->device, longest_map),
                                    {&args->tokens, &last->tally, &scratch.places, &scratch.firsts,
                                     &scratch.starts, &maps->offsets, &args->offsets_copy,
                                     &maps->row_of_slot, &maps->slot_of_row, &maps->token_of_row,
                                     &maps->slot_offsets},
                                    &last->layout,
                                    sizeof last->layout};

    moe_status status = MOE_OK;
    for (const plan_pass *pass = scratch.passes; pass <= last && status == MOE_OK; pass++)
        status = sort_by_digit(launch, args, &scratch, pass);
    status = status ? status : enqueue(launch, &lay_out);
    if (status == MOE_OK && args->align > 1)
        status = scan_rows(launch, &scratch.starts, &scratch.totals);
    return status ? status : enqueue(launch, &write_maps);
}

const moe_kernel opencl_plan = {"team.plan", sizeof(moe_plan_args), accepts, run};

/* A counting sort: count each expert's slots, lay the experts end to end, and hand out the rows in
 * slot order. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static int64_t local_experts(const moe_plan_args *args) { return args->maps.offsets.shape[0] - 1; }

/* -1 for a token out of range. */
static int64_t token_of_slot(const moe_launch *launch, const moe_plan_args *args, int64_t slot) {
    if (!moe_present(&args->tokens))
        return slot / args->ids.shape[1];
    const int64_t token = load_int(&args->tokens, slot);
    const bool in_range = token >= 0 && token < args->maps.slot_offsets.shape[0] - 1;
    if (!in_range || (slot > 0 && token < load_int(&args->tokens, slot - 1)))
        raise_index_fault(launch);
    return in_range ? token : -1;
}

/* -1 for a slot with no route. */
static int64_t expert_of_slot(const moe_launch *launch, const moe_plan_args *args, int64_t slot) {
    const int64_t local = local_experts(args);
    const int64_t experts = moe_present(&args->expert_map) ? args->expert_map.shape[0] : local;
    const int64_t id = lookup_expert(launch, &args->ids, slot, experts);
    if (token_of_slot(launch, args, slot) < 0 || id < 0)
        return -1;
    return lookup(launch, &args->expert_map, id, local);
}

static void write_slot_offsets(const moe_plan_args *args) {
    const int64_t slots = moe_elements(&args->tokens);
    int64_t slot = 0;
    for (int64_t token = 0; token < moe_elements(&args->maps.slot_offsets); token++) {
        while (slot < slots && load_int(&args->tokens, slot) < token)
            slot++;
        store_int(&args->maps.slot_offsets, token, slot);
    }
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return 2 * local_experts((const moe_plan_args *)op) * (int64_t)sizeof(int64_t);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_args *args = (const moe_plan_args *)op;
    const moe_maps *maps = &args->maps;
    const int64_t slots = moe_elements(&args->ids);
    const int64_t experts = local_experts(args);
    int64_t *counts = moe_address(launch->scratch);
    int64_t *next_row = counts + experts;

    for (int64_t expert = 0; expert < experts; expert++)
        counts[expert] = 0;
    for (int64_t slot = 0; slot < slots; slot++) {
        const int64_t expert = expert_of_slot(launch, args, slot);
        if (expert >= 0)
            counts[expert]++;
    }

    int64_t end = 0;
    store_int(&maps->offsets, 0, 0);
    for (int64_t expert = 0; expert < experts; expert++) {
        const int64_t aligned = (counts[expert] + args->align - 1) / args->align * args->align;
        next_row[expert] = end;
        end += args->capacity > 0 ? args->capacity : aligned;
        store_int(&maps->offsets, expert + 1, end);
        store_int_if_present(&maps->counts, expert, counts[expert]);
    }

    fill_int(&maps->row_of_slot, -1);
    fill_int(&maps->slot_of_row, -1);
    fill_int(&maps->token_of_row, -1);
    for (int64_t slot = 0; slot < slots; slot++) {
        const int64_t expert = expert_of_slot(launch, args, slot);
        if (expert < 0 || next_row[expert] == load_int(&maps->offsets, expert + 1))
            continue;
        const int64_t row = next_row[expert]++;
        store_int_if_present(&maps->row_of_slot, slot, row);
        store_int_if_present(&maps->slot_of_row, row, slot);
        store_int_if_present(&maps->token_of_row, row, token_of_slot(launch, args, slot));
    }
    write_slot_offsets(args);
    return MOE_OK;
}

const moe_kernel cpu_plan = {"reference", sizeof(moe_plan_args), accepts, run};

/* A counting sort: count each expert's slots, lay the experts end to end, and hand out the rows in
 * slot order. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static int64_t local_experts(const moe_plan_args *args) { return args->maps.offsets.shape[0] - 1; }

static int64_t all_experts(const moe_plan_args *args) {
    return moe_present(&args->expert_map) ? args->expert_map.shape[0] : local_experts(args);
}

/* What slots are sorted by: a local expert or, for a slot that is kept without one, L + its id. */
static int64_t key_count(const moe_plan_args *args) {
    return local_experts(args) + (args->keep_unrouted ? all_experts(args) : 0);
}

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

/* -1 for a slot that gets no row. */
static int64_t key_of_slot(const moe_launch *launch, const moe_plan_args *args, int64_t slot) {
    const int64_t local = local_experts(args);
    const int64_t given = load_int(&args->ids, slot);
    if (args->keep_unrouted && (given < 0 || given >= all_experts(args)))
        return local;
    const int64_t id = lookup_expert(launch, &args->ids, slot, all_experts(args));
    if (token_of_slot(launch, args, slot) < 0 || id < 0)
        return -1;
    const int64_t expert = lookup(launch, &args->expert_map, id, local);
    return expert < 0 && args->keep_unrouted ? local + id : expert;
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

static void clear_rows(const moe_tensor *map, span spared) {
    for (int64_t row = 0; row < moe_elements(map); row++)
        if (!within(spared, row))
            store_int(map, row, -1);
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return 2 * key_count((const moe_plan_args *)op) * (int64_t)sizeof(int64_t);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_args *args = (const moe_plan_args *)op;
    const moe_maps *maps = &args->maps;
    const int64_t slots = moe_elements(&args->ids);
    const int64_t experts = local_experts(args);
    const int64_t keys = key_count(args);
    int64_t *counts = moe_address(launch->scratch);
    int64_t *next_row = counts + keys;

    for (int64_t key = 0; key < keys; key++)
        counts[key] = 0;
    for (int64_t slot = 0; slot < slots; slot++) {
        const int64_t key = key_of_slot(launch, args, slot);
        if (key >= 0)
            counts[key]++;
    }

    int64_t end = 0;
    for (int64_t key = 0; key < keys; key++) {
        const int64_t aligned = (counts[key] + args->align - 1) / args->align * args->align;
        next_row[key] = end;
        end += args->capacity > 0 ? args->capacity : aligned;
    }
    for (int64_t expert = 0; expert <= experts; expert++) {
        const int64_t offset = expert < keys ? next_row[expert] : end;
        store_int(&maps->offsets, expert, offset);
        store_int_if_present(&args->offsets_copy, expert, offset);
        if (expert < experts)
            store_int_if_present(&maps->counts, expert, counts[expert]);
    }

    const span unrouted = {load_int(&maps->offsets, experts), end};
    clear_rows(&maps->slot_of_row, unrouted);
    clear_rows(&maps->token_of_row, unrouted);
    fill_int(&maps->row_of_slot, -1);
    for (int64_t slot = 0; slot < slots; slot++) {
        const int64_t key = key_of_slot(launch, args, slot);
        if (key < 0 || (key < experts && next_row[key] == load_int(&maps->offsets, key + 1)))
            continue;
        const int64_t row = next_row[key]++;
        store_int_if_present(&maps->row_of_slot, slot, row);
        if (key < experts) {
            store_int_if_present(&maps->slot_of_row, row, slot);
            store_int_if_present(&maps->token_of_row, row, token_of_slot(launch, args, slot));
        }
    }
    write_slot_offsets(args);
    return MOE_OK;
}

const moe_kernel cpu_plan = {"reference", sizeof(moe_plan_args), accepts, run};

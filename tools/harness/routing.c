#include "routing.h"

#include <math.h>
#include <stdlib.h>

static int32_t *integers(int64_t count, int32_t value) {
    int32_t *array = allocate((size_t)count, sizeof *array);
    for (int64_t i = 0; i < count; i++)
        array[i] = value;
    return array;
}

static void shuffle(int32_t *array, int64_t count, rng *random) {
    for (int64_t i = 1; i < count; i++) {
        const int64_t j = rng_below(random, i + 1);
        const int32_t moved = array[i];
        array[i] = array[j];
        array[j] = moved;
    }
}

/* Each expert's chance to be among a token's K. They add up to K, and none is above 1. Skewed loads
 * follow Zipf's law, which gives the busiest of 64 experts 5 times the mean. */
static double *chances(const test_case *spec) {
    const int32_t experts = spec->experts;
    const int64_t top_k = smaller(spec->routing.top_k, experts);
    double *chance = allocate((size_t)experts, sizeof *chance);
    int32_t *rank = integers(experts, 0);
    rng random = rng_for(0, "ranks");
    rng_permutation(&random, rank, experts);
    for (int32_t e = 0; e < experts; e++) {
        const double drawn =
            spec->pattern == PATTERN_HOT ? rank[e] < top_k : pow(rank[e] + 1, -0.55);
        chance[e] = (spec->loads ? spec->loads[e] : drawn) + 1e-30;
    }
    for (bool capped = true; capped;) {
        double left = (double)top_k;
        double sum = 0;
        for (int32_t e = 0; e < experts; e++) {
            left -= chance[e] < 0;
            sum += fmax(chance[e], 0);
        }
        capped = false;
        for (int32_t e = 0; e < experts; e++) {
            if (chance[e] <= 0)
                continue;
            chance[e] *= left / sum;
            if (chance[e] >= 1) {
                chance[e] = -1; /* marks an expert that every token takes */
                capped = true;
            }
        }
    }
    for (int32_t e = 0; e < experts; e++)
        chance[e] = fabs(chance[e]);
    free(rank);
    return chance;
}

/* The first place from `low` on whose end lies past `at`, or else `high`. */
static int32_t place_holding(const double *ends, int32_t low, int32_t high, double at) {
    while (low < high) {
        const int32_t middle = low + (high - low) / 2;
        if (ends[middle] > at)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Lays the chances end to end in random order and takes the experts at u, u+1, ... u+K-1: K
 * distinct experts, each with exactly its chance. Where experts are many, tokens share an order. */
static void draw_loaded(const test_case *spec, int32_t *ids, rng *random) {
    enum { EXPERTS_PER_SLOT = 64 }; /* that are shuffled, at most */
    const int32_t experts = spec->experts;
    const int32_t top_k = (int32_t)smaller(spec->routing.top_k, experts);
    const int32_t sharing = 1 + experts / top_k / EXPERTS_PER_SLOT;
    double *chance = chances(spec);
    double *ends = allocate((size_t)experts, sizeof *ends);
    int32_t *order = integers(experts, 0);
    for (int64_t token = 0; token < spec->tokens; token++) {
        if (token % sharing == 0) {
            rng_permutation(random, order, experts);
            for (int32_t i = 0; i < experts; i++)
                ends[i] = (i ? ends[i - 1] : 0) + chance[order[i]];
        }
        const double start = rng_uniform(random);
        for (int32_t k = 0, place = -1; k < top_k; k++) {
            place = place_holding(ends, place + 1, experts - top_k + k, start + k);
            ids[token * spec->routing.top_k + k] = order[place];
        }
    }
    free(order);
    free(ends);
    free(chance);
}

static void draw_uniform(const test_case *spec, int32_t *ids, rng *random) {
    const int32_t top_k = spec->routing.top_k;
    const bool distinct = !spec->repeats && top_k <= spec->experts;
    int32_t *last_token = integers(spec->experts, -1);
    for (int64_t slot = 0; slot < (int64_t)spec->tokens * top_k; slot++) {
        do
            ids[slot] = (int32_t)rng_below(random, spec->experts);
        while (distinct && last_token[ids[slot]] == slot / top_k);
        last_token[ids[slot]] = (int32_t)(slot / top_k);
    }
    free(last_token);
}

static void draw_ids(const test_case *spec, routing *plan) {
    rng random = rng_for((uint64_t)spec->seed, "ids");
    if (spec->count_count) {
        int64_t slot = 0;
        for (int32_t expert = 0; expert < spec->count_count; expert++)
            for (int32_t i = 0; i < spec->counts[expert]; i++)
                plan->ids[slot++] = expert;
        shuffle(plan->ids, plan->slots, &random);
    } else if (spec->loads || spec->pattern != PATTERN_UNIFORM) {
        draw_loaded(spec, plan->ids, &random);
    } else {
        draw_uniform(spec, plan->ids, &random);
    }
    for (int64_t slot = 0; slot < plan->slots && spec->unrouted; slot++)
        if (rng_below(&random, 100) < spec->unrouted)
            plan->ids[slot] = rng_below(&random, 2) ? -1 : spec->experts;
}

static void assign_tokens(const test_case *spec, const int32_t *given, routing *plan) {
    rng random = rng_for((uint64_t)spec->seed, "tokens");
    for (int64_t slot = 0; slot < plan->slots; slot++) {
        const int64_t drawn =
            spec->ragged ? rng_below(&random, spec->tokens) : slot / spec->routing.top_k;
        plan->slot_offsets[1 + (given ? given[slot] : drawn)]++;
    }
    for (int32_t token = 0; token < spec->tokens; token++) {
        plan->slot_offsets[token + 1] += plan->slot_offsets[token];
        for (int64_t slot = plan->slot_offsets[token]; slot < plan->slot_offsets[token + 1]; slot++)
            plan->tokens[slot] = token;
    }
}

static void map_experts(const test_case *spec, int32_t *map) {
    rng random = rng_for(0, "expert_map");
    for (int32_t expert = 0; expert < spec->local_experts; expert++)
        map[expert] = expert;
    if (case_has(spec, "expert_map") || spec->local_experts < spec->experts)
        shuffle(map, spec->experts, &random);
}

static int32_t local_expert(const test_case *spec, const routing *plan, int64_t slot) {
    const int32_t id = plan->ids[slot];
    return id < 0 || id >= spec->experts ? -1 : plan->expert_map[id];
}

static void sort_slots(const test_case *spec, routing *plan) {
    for (int64_t slot = 0; slot < plan->slots; slot++)
        if (local_expert(spec, plan, slot) >= 0)
            plan->counts[local_expert(spec, plan, slot)]++;
    for (int32_t expert = 0; expert < spec->local_experts; expert++) {
        const int64_t aligned = round_up(plan->counts[expert], larger(spec->align, 1));
        plan->offsets[expert + 1] =
            plan->offsets[expert] + (spec->capacity ? spec->capacity : (int32_t)aligned);
    }
    int32_t *placed = integers(spec->local_experts, 0);
    for (int64_t slot = 0; slot < plan->slots; slot++) {
        const int32_t expert = local_expert(spec, plan, slot);
        if (expert < 0 || plan->offsets[expert] + placed[expert] == plan->offsets[expert + 1])
            continue;
        const int32_t row = plan->offsets[expert] + placed[expert]++;
        plan->row_of_slot[slot] = row;
        plan->slot_of_row[row] = (int32_t)slot;
        plan->token_of_row[row] = plan->tokens[slot];
    }
    free(placed);
    plan->offsets[0] = (int32_t)smaller(spec->lead, plan->offsets[1]);
}

routing routing_make(const test_case *spec, const int32_t *ids, const int32_t *tokens) {
    const int64_t slots = (int64_t)spec->tokens * spec->routing.top_k;
    const int64_t rows = moe_plan_rows(slots, spec->local_experts, spec->align, spec->capacity);
    routing plan = {.slots = slots,
                    .rows = rows,
                    .ids = integers(slots, -1),
                    .tokens = integers(slots, 0),
                    .expert_map = integers(spec->experts, -1),
                    .counts = integers(spec->local_experts, 0),
                    .offsets = integers(spec->local_experts + 1, 0),
                    .row_of_slot = integers(slots, -1),
                    .slot_of_row = integers(rows, -1),
                    .token_of_row = integers(rows, -1),
                    .slot_offsets = integers((int64_t)spec->tokens + 1, 0)};
    if (ids)
        memcpy(plan.ids, ids, (size_t)slots * sizeof *ids);
    else
        draw_ids(spec, &plan);
    assign_tokens(spec, tokens, &plan);
    map_experts(spec, plan.expert_map);
    sort_slots(spec, &plan);
    return plan;
}

void routing_free(routing *plan) {
    int32_t *const arrays[] = {plan->ids,         plan->tokens,       plan->expert_map,
                               plan->counts,      plan->offsets,      plan->row_of_slot,
                               plan->slot_of_row, plan->token_of_row, plan->slot_offsets};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    *plan = (routing){0};
}

const int32_t *routing_array(const routing *plan, const moe_operand *operand) {
    const struct {
        const char *name;
        const int32_t *array;
    } arrays[] = {{"ids", plan->ids},
                  {"tokens", plan->tokens},
                  {"expert_map", plan->expert_map},
                  {"counts", plan->counts},
                  {"sizes", plan->counts},
                  {"offsets", plan->offsets},
                  {"row_of_slot", plan->row_of_slot},
                  {"slot_of_row", plan->slot_of_row},
                  {"token_of_row", plan->token_of_row},
                  {"index", plan->token_of_row},
                  {"g_index", plan->token_of_row},
                  {"x_index", plan->token_of_row},
                  {"slot_offsets", plan->slot_offsets}};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        if (operand_is(operand, arrays[i].name))
            return arrays[i].array;
    return NULL;
}

/* Logits to ids and weights: keep the best groups of each token, then their best K experts. */
#include "elements.h"
#include "functions.h"
#include "indices.h"
#include "reference.h"

#include <math.h>

/* An expert or a group. */
typedef struct candidate {
    float key;
    int32_t id;
} candidate;

static bool ranks_above(candidate a, candidate b) {
    if (!isnan(a.key) != !isnan(b.key))
        return isnan(b.key);
    if (isnan(a.key) || a.key == b.key)
        return a.id < b.id;
    return a.key > b.key;
}

static void swap(candidate *a, candidate *b) {
    const candidate first = *a;
    *a = *b;
    *b = first;
}

/* Moves one candidate down to its place in a heap that has the worst at its root. */
static void sink(candidate *heap, int64_t size, int64_t place) {
    for (int64_t child = 2 * place + 1; child < size; place = child, child = 2 * child + 1) {
        child += child + 1 < size && ranks_above(heap[child], heap[child + 1]);
        if (ranks_above(heap[child], heap[place]))
            return;
        swap(&heap[place], &heap[child]);
    }
}

/* Brings the best `wanted` candidates to the front, best first. */
static void select_best(candidate *candidates, int64_t count, int64_t wanted) {
    for (int64_t place = wanted / 2 - 1; place >= 0; place--)
        sink(candidates, wanted, place);
    for (int64_t other = wanted; other < count; other++)
        if (ranks_above(candidates[other], candidates[0])) {
            swap(&candidates[0], &candidates[other]);
            sink(candidates, wanted, 0);
        }
    for (int64_t size = wanted - 1; size > 0; size--) {
        swap(&candidates[0], &candidates[size]);
        sink(candidates, size, 0);
    }
}

static candidate expert_candidate(const moe_route_args *args, int64_t token, int64_t expert,
                                  const double *p) {
    if (!moe_present(&args->bias) && args->routing.groups == 1)
        return (candidate){(float)load(&args->logits, cell(&args->logits, token, expert)),
                           (int32_t)expert};
    return (candidate){(float)p[expert] + (float)load_or(&args->bias, expert, 0), (int32_t)expert};
}

static void choose_ids(const moe_route_args *args, int64_t token, const double *p,
                       candidate *experts, candidate *groups) {
    const moe_routing *routing = &args->routing;
    const int64_t group_size = args->logits.shape[1] / routing->groups;
    const bool top2 = routing->group_score == MOE_GROUP_TOP2 && group_size > 1;

    for (int32_t group = 0; group < routing->groups; group++) {
        for (int64_t i = 0; i < group_size; i++)
            experts[i] = expert_candidate(args, token, group * group_size + i, p);
        select_best(experts, group_size, top2 ? 2 : 1);
        groups[group] = (candidate){top2 ? experts[0].key + experts[1].key : experts[0].key, group};
    }
    select_best(groups, routing->groups, routing->keep_groups);

    int64_t count = 0;
    for (int32_t kept = 0; kept < routing->keep_groups; kept++)
        for (int64_t i = 0; i < group_size; i++)
            experts[count++] = expert_candidate(args, token, groups[kept].id * group_size + i, p);
    select_best(experts, count, routing->top_k);
    for (int32_t k = 0; k < routing->top_k; k++)
        store_int(&args->ids, token * routing->top_k + k, experts[k].id);
}

static void weigh(const moe_launch *launch, const moe_route_args *args, span slots,
                  const double *p) {
    const int64_t experts = args->logits.shape[1];
    double sum = 0;
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        const int64_t id = lookup_expert(launch, &args->ids, slot, experts);
        sum += id < 0 ? 0 : p[id];
    }
    const double divisor = args->routing.renormalize ? sum + RENORMALIZE_EPSILON : 1;
    for (int64_t slot = slots.begin; slot < slots.end; slot++) {
        const int64_t id = lookup_expert(launch, &args->ids, slot, experts);
        store(&args->weights, slot, id < 0 ? 0 : p[id] / divisor * args->routing.scale);
    }
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    const moe_route_args *args = (const moe_route_args *)op;
    return args->logits.shape[1] * (int64_t)(sizeof(double) + 2 * sizeof(candidate));
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_route_args *args = (const moe_route_args *)op;
    const int64_t experts = args->logits.shape[1];
    const int64_t top_k = args->ids.shape[1];
    double *p = moe_address(launch->scratch);
    candidate *candidates = (candidate *)(p + experts);

    for (int64_t token = 0; token < args->logits.shape[0]; token++) {
        load_scores(args->routing.score, &args->logits, token, p);
        if (!args->routing.replay)
            choose_ids(args, token, p, candidates, candidates + experts);
        weigh(launch, args, (span){token * top_k, (token + 1) * top_k}, p);
        for (int64_t k = 0; k < top_k; k++)
            store_int_if_present(&args->slot_numbers, token * top_k + k,
                                 k * args->logits.shape[0] + token);
    }
    return MOE_OK;
}

const moe_kernel cpu_route = {"reference", sizeof(moe_route_args), accepts, run};

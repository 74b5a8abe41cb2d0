#include "inputs.h"

#include <math.h>
#include <stdlib.h>

/* The lead of a steered token's experts, in deviations of a logit. */
#define STEERING 7.0F

float deviation_of(const operand *which) {
    const moe_tensor *tensor = &which->tensor;
    if ((which->info->flags & MOE_OPERAND_WEIGHT) && !which->written)
        return 1 / sqrtf((float)columns_of(tensor));
    return is_named(which, "bias") && which->axes[0] == 'E' ? 0.05F : 1;
}

static void fill_row(const moe_tensor *tensor, int64_t row, double value) {
    for (int64_t column = 0; column < columns_of(tensor); column++)
        store_value(tensor, row, column, value);
}

static void store_flat(const moe_tensor *tensor, int64_t at, double value) {
    store_value(tensor, at / columns_of(tensor), at % columns_of(tensor), value);
}

static void fill_indices(const call *of, const operand *which, const moe_tensor *tensor,
                         rng *random) {
    const int64_t count = moe_elements(tensor);
    const int32_t *array = routing_array(&of->plan, which->info);
    int32_t *made = allocate((size_t)count, sizeof *made);
    if (is_named(which, "order")) {
        rng_permutation(random, made, count);
        array = made;
    } else if (is_named(which, "ends")) {
        for (int64_t i = 0; i < count; i++)
            made[i] = of->plan.counts[i] + (i > 0 ? made[i - 1] : 0);
        array = made;
    } else if (is_named(which, "row_ends")) {
        array = of->plan.offsets + 1;
    } else if (is_named(which, "row_count")) {
        array = of->plan.offsets + (of->spec.local_experts + 1) / 2;
    }
    for (int64_t i = 0; i < count; i++)
        store_flat(tensor, i, array ? array[i] : (double)(int32_t)rng_bits(random));
    free(made);
}

static void fill_odd_logits(const call *of, const moe_tensor *logits, rng *random) {
    static const double wild[] = {NAN, -INFINITY, INFINITY, -0.0, 0, -200, 200};
    for (int64_t token = 0; token < rows_of(logits); token++) {
        const double odd = wild[rng_below(random, COUNT_OF(wild))];
        const int64_t percent = rng_below(random, 3) * 50;
        for (int64_t expert = 0; expert < columns_of(logits); expert++)
            if (of->spec.values == VALUES_TIES)
                store_value(logits, token, expert, rint(load_value(logits, token, expert)));
            else if (rng_below(random, 100) < percent)
                store_value(logits, token, expert, odd);
    }
}

/* NaN in the first and last row of one expert, which lie next to its neighbours' rows. */
static void infect_one_expert(const call *of, const operand *which, const moe_tensor *tensor) {
    const routing *plan = &of->plan;
    const int32_t middle = (plan->offsets[0] + plan->offsets[of->spec.local_experts]) / 2;
    for (int32_t expert = 0; expert < of->spec.local_experts; expert++) {
        const int32_t ends[] = {plan->offsets[expert], plan->offsets[expert + 1] - 1};
        for (size_t i = 0; i < COUNT_OF(ends) && ends[0] <= middle && middle <= ends[1]; i++) {
            const int32_t row = which->axes[0] == 'R' ? ends[i] : plan->token_of_row[ends[i]];
            if (row >= 0)
                fill_row(tensor, row, NAN);
        }
    }
}

static void fill_floats(const call *of, const operand *which, const moe_tensor *tensor,
                        rng *random) {
    const routing *plan = &of->plan;
    const enum values values = of->spec.values;
    fill_normal(tensor, random, deviation_of(which));
    if (is_named(which, "weights") || is_named(which, "scale"))
        for (int64_t i = 0; i < moe_elements(tensor); i++) {
            const bool unused = which->axes[0] != 'R' && plan->row_of_slot[i] < 0;
            store_flat(tensor, i, unused ? NAN : 0.25 + rng_uniform(random));
        }
    if (which->axes[0] == 'R' && of->spec.bad != BAD_OFFSETS)
        for (int64_t row = 0; row < plan->rows; row++)
            if (row < plan->offsets[0] || row >= plan->offsets[of->spec.local_experts])
                fill_row(tensor, row, NAN);
    if (is_named(which, "logits") && (values == VALUES_TIES || values == VALUES_WILD))
        fill_odd_logits(of, tensor, random);
    if (values == VALUES_NAN && (which->axes[0] == 'T' || which->axes[0] == 'R') &&
        which->axes[1] && which->axes[1] != 'K')
        infect_one_expert(of, which, tensor);
}

void fill_operand(const call *of, const operand *which, const moe_tensor *tensor, uint64_t seed) {
    rng random = rng_for(seed, which->info->name);
    if (is_float(tensor->dtype))
        fill_floats(of, which, tensor, &random);
    else
        fill_indices(of, which, tensor, &random);
}

bool needs_steering(const call *of) {
    const test_case *spec = &of->spec;
    return call_routes(of) && (spec->loads || spec->count_count || spec->pattern);
}

void steer(const call *of, const moe_tensor *rows, const moe_tensor *router) {
    const int64_t columns = columns_of(rows);
    const int32_t top_k = of->spec.routing.top_k;
    moe_tensor directions = moe_matrix((moe_mem){0}, MOE_F32, of->spec.experts, columns);
    if (moe_present(router)) {
        directions = with_memory(directions);
        copy_tensor(&directions, router);
    }
#pragma omp parallel for
    for (int64_t row = 0; row < rows_of(rows); row++) {
        float *push = allocate((size_t)columns, sizeof *push);
        for (int32_t k = 0; k < top_k; k++) {
            const int32_t id = of->plan.ids[row * top_k + k];
            if (id < 0 || id >= of->spec.experts)
                continue;
            if (!moe_present(router)) {
                push[id] = 1;
                continue;
            }
            const float *direction = (const float *)element_at(&directions, id, 0);
            for (int64_t column = 0; column < columns; column++)
                push[column] += direction[column];
        }
        for (int64_t column = 0; column < columns; column++)
            store_value(rows, row, column, load_value(rows, row, column) + STEERING * push[column]);
        free(push);
    }
    free(directions.mem.handle);
}

bool weigh_slots(const call *of, const moe_tensor *logits, const moe_tensor *ids,
                 const moe_tensor *weights) {
    moe_route_args route = {{sizeof route, MOE_OP_ROUTE},
                            of->spec.routing,
                            .logits = *logits,
                            .ids = *ids,
                            .weights = *weights};
    route.routing.replay = 1;
    return run_on_host(&route.op);
}

/* Gives each marked token the row of one that is not. False if all are marked. */
static bool replace_near_ties(const moe_tensor *rows, const bool *marked) {
    const bool *clear = memchr(marked, false, (size_t)rows_of(rows));
    int64_t source = clear ? clear - marked : 0;
    for (int64_t token = 0; clear && token < rows_of(rows); token++)
        if (marked[token])
            memcpy(element_at(rows, token, 0), element_at(rows, source, 0),
                   (size_t)(columns_of(rows) * moe_dtype_bytes(rows->dtype)));
        else
            source = token;
    return clear || rows_of(rows) == 0;
}

static bool settle_routing(const call *of, char *image) {
    enum { ATTEMPTS = 16 };
    const operand *source = call_operand(of, case_has(&of->spec, "x") ? "x" : "logits");
    const moe_tensor rows = view(source, image);
    const moe_tensor router = view(call_operand(of, "router"), image);
    bool *marked = allocate((size_t)of->spec.tokens, sizeof *marked);
    bool ok = true;
    for (uint64_t attempt = 1; ok && attempt <= ATTEMPTS; attempt++) {
        if (needs_steering(of))
            steer(of, &rows, &router);
        ok = find_near_ties(of, image, marked);
        if (replace_near_ties(&rows, marked))
            break;
        fill_operand(of, source, &rows, (uint64_t)of->spec.seed + (attempt << 32));
    }
    free(marked);
    return ok;
}

/* Puts the case's kind of bad index into one integer operand, if it is of that kind. */
static void spoil(const call *of, const operand *which, const moe_tensor *tensor) {
    const int64_t last = moe_elements(tensor) - 1;
    const bool runs = is_named(which, "offsets") || is_named(which, "tokens");
    if (last < 0 || is_float(tensor->dtype) || is_named(which, "src"))
        return;
    if (of->spec.bad == BAD_OFFSETS && is_named(which, "offsets")) {
        store_flat(tensor, 0, -3);
        store_flat(tensor, last, (double)of->plan.rows + 1000);
    } else if (of->spec.bad == BAD_ORDER && (runs || is_named(which, "order"))) {
        store_flat(tensor, last - last / 3, load_value(tensor, 0, 0));
    } else if (of->spec.bad == BAD_INDEX && !runs && !is_named(which, "expert_map") &&
               !is_named(which, "slot_offsets")) {
        store_flat(tensor, 0, -7);
        store_flat(tensor, last / 3, tensor->dtype == MOE_I64 ? 0x1p32 : INT32_MAX);
        store_flat(tensor, last / 2, (double)larger(of->plan.rows, of->spec.experts) + 5);
    }
}

bool fill_inputs(const call *of, char *image) {
    FOR_OPERANDS(each, of) {
        const moe_tensor tensor = view(each, image);
        if (each->read) {
            fill_operand(of, each, &tensor, (uint64_t)of->spec.seed);
            spoil(of, each, &tensor);
        }
    }
    if (of->spec.code == MOE_OP_LAYER_GRAD && case_has(&of->spec, "logits")) {
        const moe_any_args args = call_args(of, moe_pointer(image));
        return weigh_slots(of, &args.layer_grad.logits, &args.layer_grad.ids,
                           &args.layer_grad.weights);
    }
    return !call_routes(of) || settle_routing(of, image);
}

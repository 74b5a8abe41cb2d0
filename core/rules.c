/* The checks and defaults that a signature cannot express. */
#include "validate.h"

#include "error.h"

#include <inttypes.h>
#include <math.h>

/* ---- Options ---- */

static moe_status check_groups(moe_routing *routing, int64_t experts) {
    if (routing->groups == 0)
        routing->groups = 1;
    if (routing->keep_groups == 0)
        routing->keep_groups = routing->groups;
    EXPECT(routing->groups > 0 && experts % routing->groups == 0,
           "groups is %d, expected a divisor of E = %" PRId64, routing->groups, experts);
    EXPECT(routing->keep_groups > 0 && routing->keep_groups <= routing->groups,
           "keep_groups is %d, expected 1 to groups = %d", routing->keep_groups, routing->groups);
    EXPECT(routing->group_score == MOE_GROUP_MAX || routing->group_score == MOE_GROUP_TOP2,
           "group_score is %d, expected a moe_group_score", routing->group_score);
    EXPECT(routing->group_score == MOE_GROUP_MAX || experts / routing->groups > 1,
           "group_score top2 needs two experts in a group, got one");
    return MOE_OK;
}

static moe_status check_routing(moe_routing *routing, call_facts *facts) {
    const int64_t experts = size_of(facts, 'E');
    TRY(check_groups(routing, experts));
    const int64_t candidates = experts / routing->groups * routing->keep_groups;
    EXPECT(routing->top_k > 0 && routing->top_k <= candidates,
           "top_k is %d, expected 1 to %" PRId64 ", the experts to choose from", routing->top_k,
           candidates);
    TRY(bind_size(facts, 'K', routing->top_k, "top_k"));
    TRY(bind_size(facts, 'S', size_of(facts, 'T') * routing->top_k, "T * top_k"));
    EXPECT(routing->score >= MOE_SOFTMAX && routing->score <= MOE_SQRT_SOFTPLUS,
           "score is %d, expected a moe_score", routing->score);
    EXPECT(isfinite(routing->scale), "scale is %g, expected a finite number", routing->scale);
    if (routing->scale == 0)
        routing->scale = 1;
    return MOE_OK;
}

/* For a gradient, which reads the logits or else the weights. */
static moe_status check_scores(moe_routing *routing, const moe_tensor *logits, call_facts *facts) {
    TRY(check_routing(routing, facts));
    EXPECT(moe_present(logits) || (routing->score == MOE_SOFTMAX && routing->renormalize),
           "logits is required, but absent; only a renormalized softmax does without");
    return MOE_OK;
}

static moe_status check_route_grad(moe_routing *routing, const moe_tensor *logits,
                                   moe_tensor *weights, call_facts *facts) {
    EXPECT(moe_present(logits) || moe_present(weights),
           "expected logits or weights, but both are absent");
    if (moe_present(logits))
        *weights = (moe_tensor){0};
    return check_scores(routing, logits, facts);
}

static moe_status check_activation(moe_activation *activation, const call_facts *facts) {
    if (activation->alpha == 0)
        activation->alpha = 1;
    if (activation->limit == 0)
        activation->limit = INFINITY;
    EXPECT(activation->function >= MOE_SILU && activation->function <= MOE_RELU2,
           "the activation's function is %d, expected a moe_function", activation->function);
    EXPECT(activation->gate_layout >= 0 && activation->gate_layout <= MOE_GATE_NONE,
           "gate_layout is %d, expected a moe_gate_layout", activation->gate_layout);
    EXPECT(isfinite(activation->alpha) && isfinite(activation->beta),
           "alpha is %g and beta %g, expected finite numbers", activation->alpha, activation->beta);
    EXPECT(activation->limit > 0, "limit is %g, expected a positive number", activation->limit);
    EXPECT(activation->alpha == 1 || activation->function == MOE_SILU,
           "alpha is %g, but only silu has one", activation->alpha);

    const bool gated = activation->gate_layout != MOE_GATE_NONE;
    EXPECT(gated || (activation->beta == 0 && isinf(activation->limit)),
           "beta and limit need a gate, but gate_layout is none");
    const int64_t width = size_of(facts, 'I') * (gated ? 2 : 1);
    EXPECT(size_of(facts, 'W') == width,
           "%s has W = %" PRId64 ", expected %" PRId64 " for I = %" PRId64 " as in %s, %s a gate",
           facts->sources['W' - 'A'], size_of(facts, 'W'), width, size_of(facts, 'I'),
           facts->sources['I' - 'A'], gated ? "with" : "without");
    return MOE_OK;
}

/* ---- Slots and plans ---- */

static moe_status check_slots(const moe_tensor *row_of_slot, const moe_tensor *slot_offsets) {
    EXPECT((row_of_slot->rank == 1) == moe_present(slot_offsets),
           "row_of_slot is either [T,K], or [S] with slot_offsets");
    return MOE_OK;
}

/* For maps that the call fills. */
static moe_status check_sort(const moe_tensor *ids, const moe_tensor *tokens,
                             const moe_maps *maps) {
    const bool ragged = ids->rank == 1;
    EXPECT(ragged == moe_present(tokens), "ids are either [T,K], or [S] with tokens");
    EXPECT(!moe_present(&maps->row_of_slot) || maps->row_of_slot.rank == ids->rank,
           "maps.row_of_slot has rank %d, expected the shape of ids", maps->row_of_slot.rank);
    EXPECT(ragged || !moe_present(&maps->slot_offsets), "maps.slot_offsets needs tokens");
    return MOE_OK;
}

static moe_status check_rows(const call_facts *facts, int32_t align, int32_t capacity) {
    const int64_t needed = moe_plan_rows(size_of(facts, 'S'), size_of(facts, 'L'), align, capacity);
    const int64_t rows = size_of(facts, 'R');
    EXPECT(needed <= INT32_MAX, "the plan may need %" PRId64 " rows, past the limit of 2^31 - 1",
           needed);
    EXPECT(rows == UNKNOWN || rows >= needed,
           "%s has R = %" PRId64 ", but the plan may need %" PRId64 " rows",
           facts->sources['R' - 'A'], rows, needed);
    return MOE_OK;
}

static moe_status check_plan(moe_plan_args *args, const call_facts *facts) {
    EXPECT(args->align >= 0 && args->capacity >= 0,
           "align is %d and capacity %d, expected no negative value", args->align, args->capacity);
    EXPECT(args->align <= 1 || args->capacity == 0, "align and capacity exclude each other");
    if (args->align == 0)
        args->align = 1;
    TRY(check_sort(&args->ids, &args->tokens, &args->maps));
    TRY(check_slots(&args->maps.row_of_slot, &args->maps.slot_offsets));
    EXPECT(!args->keep_unrouted || (args->align == 1 && !args->capacity && args->ids.rank == 2),
           "keep_unrouted excludes align, capacity and tokens");
    return check_rows(facts, args->align, args->capacity);
}

static moe_status check_plan_sorted(const moe_plan_sorted_args *args, const call_facts *facts) {
    EXPECT(args->capacity >= 0, "capacity is %d, expected no negative value", args->capacity);
    EXPECT((args->capacity > 0) + moe_present(&args->row_ends) == moe_present(&args->ends),
           "ends goes with either row_ends or a capacity");
    EXPECT(args->capacity * size_of(facts, 'L') <= INT32_MAX,
           "capacity is %d, which makes more than 2^31 - 1 rows", args->capacity);
    return MOE_OK;
}

static moe_status check_gather(const moe_gather_args *args, call_facts *facts) {
    if (!moe_present(&args->index))
        TRY(bind_size(facts, 'R', size_of(facts, 'T'), "src, without an index,"));
    TRY(check_slots(&args->row_of_slot, &args->slot_offsets));
    EXPECT(moe_present(&args->index) || !moe_present(&args->row_of_slot),
           "row_of_slot is the inverse of index, which is absent");
    if (!moe_present(&args->weights))
        return MOE_OK;
    EXPECT(facts->dtype == MOE_F32 || facts->dtype == MOE_F16 || facts->dtype == MOE_BF16,
           "src has dtype %s, expected f32, f16 or bf16 with weights",
           moe_dtype_name(facts->dtype));
    return bind_size(facts, moe_present(&args->slot_of_row) ? 'S' : 'R',
                     moe_elements(&args->weights), "weights");
}

/* ---- Products ---- */

/* An operand without an index has a row for each row of the product. */
static moe_status check_source(const moe_tensor *source, const moe_tensor *index, const char *name,
                               call_facts *facts) {
    if (!moe_present(source)) {
        EXPECT(!moe_present(index), "%s is absent, but its index is not", name);
        return MOE_OK;
    }
    return moe_present(index) ? MOE_OK : bind_size(facts, 'R', source->shape[0], name);
}

/* Gives a weight or bias its expert axis. */
static moe_status check_stack(moe_tensor *stack, int rank, const moe_tensor *offsets,
                              const char *name, call_facts *facts) {
    if (!moe_present(stack))
        return MOE_OK;
    if (stack->rank < rank) {
        int64_t extent = 0;
        for (int axis = stack->rank++; axis > 0; axis--) {
            stack->shape[axis] = stack->shape[axis - 1];
            stack->stride[axis] = stack->stride[axis - 1];
            if (extent < stack->shape[axis] * stack->stride[axis])
                extent = stack->shape[axis] * stack->stride[axis];
        }
        stack->shape[0] = 1;
        stack->stride[0] = extent;
    }
    EXPECT(moe_present(offsets) || stack->shape[0] == 1,
           "%s has %" PRId64 " experts, but offsets is absent", name, stack->shape[0]);
    return bind_size(facts, 'L', stack->shape[0], name);
}

static moe_status check_product(const moe_tensor *x, const moe_tensor *index,
                                const moe_tensor *offsets, moe_tensor *w, moe_tensor *bias,
                                call_facts *facts) {
    TRY(check_source(x, index, "the input, without an index,", facts));
    TRY(check_stack(w, 3, offsets, "w", facts));
    return bias ? check_stack(bias, 2, offsets, "bias", facts) : MOE_OK;
}

static moe_status check_wgrad(moe_matmul_wgrad_args *args, call_facts *facts) {
    EXPECT(moe_present(&args->x) || !moe_present(&args->dw), "dw needs x, which is absent");
    TRY(check_source(&args->g, &args->g_index, "g", facts));
    TRY(check_source(&args->x, &args->x_index, "x", facts));
    TRY(check_stack(&args->dw, 3, &args->offsets, "dw", facts));
    return check_stack(&args->dbias, 2, &args->offsets, "dbias", facts);
}

/* ---- Recipes ---- */

static moe_status check_routed(moe_routing *routing, const moe_tensor *expert_map,
                               const moe_maps *maps, call_facts *facts) {
    const moe_tensor none = {0};
    const moe_tensor ids = {.rank = 2};
    TRY(check_routing(routing, facts));
    TRY(check_sort(&ids, &none, maps));
    if (!moe_present(expert_map))
        TRY(bind_size(facts, 'L', size_of(facts, 'E'), "the router, without an expert_map,"));
    return check_rows(facts, 1, 0);
}

static moe_status check_router(moe_router_args *args, call_facts *facts) {
    const bool projects = moe_present(&args->x);
    EXPECT(projects == moe_present(&args->router), "x and router come together or not at all");
    EXPECT(projects || !moe_present(&args->router_bias), "router_bias needs x and router");
    EXPECT(!projects || args->logits.dtype == MOE_F32, "logits has dtype %s, expected f32",
           moe_dtype_name(args->logits.dtype));
    return check_routed(&args->routing, &args->expert_map, &args->maps, facts);
}

/* For maps that the call reads: a whole plan, or the offsets of rows that are already grouped. */
static moe_status check_given_maps(const moe_maps *maps, bool gradient, call_facts *facts) {
    EXPECT(moe_present(&maps->offsets), "maps.offsets is required, but absent");
    EXPECT(moe_present(&maps->row_of_slot) == moe_present(&maps->token_of_row),
           "maps.row_of_slot and maps.token_of_row come together or not at all");
    TRY(check_slots(&maps->row_of_slot, &maps->slot_offsets));
    if (moe_present(&maps->row_of_slot)) {
        EXPECT(!gradient || moe_present(&maps->slot_of_row),
               "maps.slot_of_row is required, but absent");
        return MOE_OK;
    }
    EXPECT(!moe_present(&maps->slot_of_row), "maps.slot_of_row needs the other maps");
    TRY(bind_size(facts, 'R', size_of(facts, 'T'), "x, already grouped,"));
    return bind_size(facts, 'S', size_of(facts, 'T'), "x, already grouped,");
}

static moe_status check_experts(moe_experts_args *args, call_facts *facts) {
    TRY(check_activation(&args->activation, facts));
    if (moe_present(&args->ids)) {
        TRY(check_sort(&args->ids, &args->tokens, &args->maps));
        return bind_size(facts, 'R', size_of(facts, 'S'), "ids");
    }
    EXPECT(moe_present(&args->maps.offsets), "expected ids or maps, but both are absent");
    EXPECT(!moe_present(&args->tokens) && !moe_present(&args->expert_map),
           "tokens and expert_map need ids, which are absent");
    return check_given_maps(&args->maps, false, facts);
}

static moe_status check_layer(moe_layer_args *args, call_facts *facts) {
    TRY(check_activation(&args->activation, facts));
    TRY(check_routed(&args->routing, &args->expert_map, &args->maps, facts));
    EXPECT(moe_present(&args->ids) || !args->routing.replay, "replay needs ids, which are absent");
    return bind_size(facts, 'R', size_of(facts, 'S'), "T * top_k");
}

static moe_status check_layer_grad(moe_layer_grad_args *args, call_facts *facts) {
    TRY(check_activation(&args->activation, facts));
    TRY(check_scores(&args->routing, &args->logits, facts));
    return check_given_maps(&args->maps, true, facts);
}

moe_status check_rules(moe_any_args *args, call_facts *facts) {
    switch ((moe_op_code)args->op.code) {
    case MOE_OP_ROUTE:
        return check_routing(&args->route.routing, facts);
    case MOE_OP_ROUTE_GRAD:
        return check_route_grad(&args->route_grad.routing, &args->route_grad.logits,
                                &args->route_grad.weights, facts);
    case MOE_OP_PLAN:
        return check_plan(&args->plan, facts);
    case MOE_OP_PLAN_SORTED:
        return check_plan_sorted(&args->plan_sorted, facts);
    case MOE_OP_GATHER:
        return check_gather(&args->gather, facts);
    case MOE_OP_COMBINE:
        return check_slots(&args->combine.row_of_slot, &args->combine.slot_offsets);
    case MOE_OP_COMBINE_WGRAD:
        return check_slots(&args->combine_wgrad.row_of_slot, &args->combine_wgrad.slot_offsets);
    case MOE_OP_MATMUL: {
        moe_matmul_args *call = &args->matmul;
        return check_product(&call->x, &call->index, &call->offsets, &call->w, &call->bias, facts);
    }
    case MOE_OP_MATMUL_WGRAD:
        return check_wgrad(&args->matmul_wgrad, facts);
    case MOE_OP_ACT:
        return check_activation(&args->act.activation, facts);
    case MOE_OP_ACT_GRAD:
        return check_activation(&args->act_grad.activation, facts);
    case MOE_OP_MATMUL_ACT: {
        moe_matmul_act_args *call = &args->matmul_act;
        TRY(check_activation(&call->activation, facts));
        return check_product(&call->x, &call->index, &call->offsets, &call->w, &call->bias, facts);
    }
    case MOE_OP_MATMUL_ACT_GRAD: {
        moe_matmul_act_grad_args *call = &args->matmul_act_grad;
        TRY(check_activation(&call->activation, facts));
        return check_product(&call->g, &call->index, &call->offsets, &call->w, NULL, facts);
    }
    case MOE_OP_ROUTER:
        return check_router(&args->router, facts);
    case MOE_OP_ROUTER_GRAD:
        return check_route_grad(&args->router_grad.routing, &args->router_grad.logits,
                                &args->router_grad.weights, facts);
    case MOE_OP_EXPERTS:
        return check_experts(&args->experts, facts);
    case MOE_OP_EXPERTS_GRAD:
        TRY(check_activation(&args->experts_grad.activation, facts));
        return check_given_maps(&args->experts_grad.maps, true, facts);
    case MOE_OP_LAYER:
        return check_layer(&args->layer, facts);
    case MOE_OP_LAYER_GRAD:
        return check_layer_grad(&args->layer_grad, facts);
    case MOE_OP_PLAN_CHUNKS:
    case MOE_OP_COUNT:
        break;
    }
    return MOE_OK;
}

/* Checks a rank's arguments as those of the plain operations, and lists what ranks must agree on.
 */
#include "cluster.h"

#include <inttypes.h>

/* The first terms describe the call, and the rest the layer. */
enum { CALL_TERMS = 5 };

static moe_status check_size(const void *args, size_t expected, const char *name) {
    EXPECT(args, "%s is null", name);
    const uint32_t size = *(const uint32_t *)args;
    EXPECT(size >= expected, "%s.size is %u, expected %zu", name, size, expected);
    if (!zero_from(args, expected, size))
        return fail(MOE_UNSUPPORTED, "%s.size is %u, with options newer than libmoe %s", name, size,
                    moe_version());
    return MOE_OK;
}

static moe_status check_placement(const call *run, uint32_t *hash) {
    const moe_parallel_args *args = &run->args;
    EXPECT(args->experts > 0 && args->experts <= MOE_MAX_EXPERTS,
           "experts is %" PRId64 ", expected 1 to %d", args->experts, MOE_MAX_EXPERTS);
    EXPECT(args->placement, "placement is null");
    int64_t local = 0;
    *hash = UINT32_C(2166136261); /* FNV-1a */
    for (int64_t expert = 0; expert < args->experts; expert++) {
        const int32_t rank = args->placement[expert];
        EXPECT(rank >= 0 && rank < ranks_of(run),
               "placement[%" PRId64 "] is %d, expected a rank from 0 to %d", expert, rank,
               ranks_of(run) - 1);
        local += rank == run->cluster->link.transport.rank;
        *hash = (*hash ^ (uint32_t)rank) * UINT32_C(16777619);
    }
    EXPECT(args->params.w1.rank != 3 || args->params.w1.shape[0] == local,
           "params.w1 has %" PRId64 " experts, but the placement gives this rank %" PRId64,
           args->params.w1.shape[0], local);
    return MOE_OK;
}

/* A tensor that only takes part in checks, and is never read. */
static moe_tensor stand_in(moe_tensor tensor) {
    tensor.mem = moe_pointer(&stand_in_memory);
    return tensor;
}

/* The plain operations need at least one expert. */
static moe_params checkable(const call *run, moe_params params) {
    moe_tensor *const stacks[] = {&params.w1, &params.b1, &params.w2, &params.b2};
    for (size_t i = 0; !has_experts(run) && i < sizeof params / sizeof(moe_tensor); i++) {
        moe_tensor *stack = stacks[i];
        if (!moe_present(stack) || stack->shape[0] != 0)
            continue;
        const int64_t last = stack->rank == 3 ? stack->shape[2] : 1;
        *stack = stand_in((moe_tensor){.dtype = stack->dtype,
                                       .rank = stack->rank,
                                       .shape = {1, stack->shape[1], stack->shape[2]},
                                       .stride = {0, last, 1}});
    }
    return params;
}

static moe_status check_as(const call *run, moe_any_args *plain, bool rules) {
    call_facts facts;
    TRY(check_operands(plain, &facts));
    if (rules)
        TRY(check_rules(plain, &facts));
    return check_memory(run->cluster->link.device, plain);
}

/* Takes over the defaults that the checks fill in, so that ranks compare what the options mean. */
static moe_status check_layer(call *run, moe_tensor out) {
    moe_parallel_args *args = &run->args;
    const moe_tensor expert_map = stand_in(moe_vector((moe_mem){0}, MOE_I32, args->experts));
    moe_any_args plain;
    if (moe_present(&args->router)) {
        EXPECT(!moe_present(&args->tokens), "tokens and router exclude each other");
        plain.layer = (moe_layer_args){{sizeof plain.layer, MOE_OP_LAYER},
                                       args->routing,
                                       args->activation,
                                       args->x,
                                       args->router,
                                       args->router_bias,
                                       args->bias,
                                       expert_map,
                                       checkable(run, args->params),
                                       args->logits,
                                       args->ids,
                                       args->weights,
                                       .out = out};
        TRY(check_as(run, &plain, true));
        args->routing = plain.layer.routing;
        args->activation = plain.layer.activation;
        return MOE_OK;
    }
    EXPECT(moe_present(&args->ids), "expected router or ids, but both are absent");
    EXPECT(!moe_present(&args->router_bias) && !moe_present(&args->bias) &&
               !moe_present(&args->logits) && zero_from(&args->routing, 0, sizeof args->routing),
           "routing, router_bias, bias and logits need a router, which is absent");
    plain.experts = (moe_experts_args){{sizeof plain.experts, MOE_OP_EXPERTS},
                                       args->activation,
                                       args->x,
                                       args->ids,
                                       args->tokens,
                                       expert_map,
                                       args->weights,
                                       checkable(run, args->params),
                                       .out = out};
    TRY(check_as(run, &plain, true));
    EXPECT(!moe_present(&args->weights) || args->weights.rank == args->ids.rank,
           "weights has rank %d, expected the shape of ids", args->weights.rank);
    args->routing.top_k = args->ids.rank == 2 ? (int32_t)args->ids.shape[1] : 0;
    args->activation = plain.experts.activation;
    return MOE_OK;
}

static void list_terms(call *run, uint32_t placement_hash) {
    const moe_parallel_args *args = &run->args;
    const moe_parallel_grad_args *grad = &run->grad;
    const bool routed = moe_present(&args->router);
    run->wanted = (terms){{
        {"the call (1 inference, 2 forward, 3 backward)", run->pass ? 3 : 1 + run->training},
        {"which pass this is", (double)(run->pass ? run->pass->number : 0)},
        {"whether dx is wanted", moe_present(&grad->dx)},
        {"whether the weights' or the router's gradient is wanted",
         moe_present(&grad->dweights) || moe_present(&grad->drouter) ||
             moe_present(&grad->drouter_bias)},
        {"chunks", args->chunks},
        {"E", (double)args->experts},
        {"the placement (by its hash)", placement_hash},
        {"the dtype (a moe_dtype)", args->x.dtype},
        {"H", (double)args->x.shape[1]},
        {"I", (double)args->params.w2.shape[2]},
        {"K (0 with tokens)", args->routing.top_k},
        {"whether there is a router", routed},
        {"whether there are weights", routed || moe_present(&args->weights)},
        {"whether there is b1", moe_present(&args->params.b1)},
        {"whether there is b2", moe_present(&args->params.b2)},
        {"the activation's function", args->activation.function},
        {"gate_layout", args->activation.gate_layout},
        {"alpha", args->activation.alpha},
        {"beta", args->activation.beta},
        {"limit", args->activation.limit},
        {"score", args->routing.score},
        {"renormalize", args->routing.renormalize != 0},
        {"scale", args->routing.scale},
        {"groups", args->routing.groups},
        {"keep_groups", args->routing.keep_groups},
        {"group_score", args->routing.group_score},
        {"whether there is router_bias", moe_present(&args->router_bias)},
        {"whether there is bias", moe_present(&args->bias)},
    }};
}

static moe_status take_layer(call *run, const moe_parallel_args *args) {
    uint32_t placement_hash = 0;
    TRY(check_size(args, sizeof *args, "args"));
    run->args = *args;
    EXPECT(args->chunks >= 0 && args->chunks <= MOE_MAX_CHUNKS, "chunks is %d, expected 0 to %d",
           args->chunks, MOE_MAX_CHUNKS);
    TRY(check_placement(run, &placement_hash));
    const moe_tensor like_x =
        moe_matrix((moe_mem){0}, args->x.dtype, args->x.shape[0], args->x.shape[1]);
    TRY(check_layer(run, run->pass ? stand_in(like_x) : args->out));
    list_terms(run, placement_hash);
    return MOE_OK;
}

moe_status take_forward(call *run, const moe_parallel_args *args) {
    TRY(take_layer(run, args));
    if (!moe_present(&args->counts))
        return MOE_OK;
    const moe_tensor none = moe_matrix((moe_mem){0}, MOE_I32, 0, 1);
    const moe_tensor offsets = stand_in(moe_vector((moe_mem){0}, MOE_I32, args->experts + 1));
    moe_any_args plain = {.plan = {{sizeof plain.plan, MOE_OP_PLAN},
                                   .ids = none,
                                   .maps = {args->counts, offsets, .row_of_slot = none}}};
    return check_as(run, &plain, false);
}

static moe_status check_against_pass(const call *run) {
    const moe_parallel_args *args = &run->args;
    const moe_pass *pass = run->pass;
    for (int at = CALL_TERMS; at < MAX_TERMS; at++)
        EXPECT(run->wanted.list[at].value == pass->agreed.list[at].value,
               "args differ from the forward call's in %s", run->wanted.list[at].name);
    EXPECT(args->x.shape[0] == pass->token_count && moe_elements(&args->tokens) == pass->slot_count,
           "args differ from the forward call's in the number of tokens or slots");
    EXPECT(!moe_present(&args->router) ||
               ((moe_present(&args->logits) || moe_present(&pass->logits)) &&
                (moe_present(&args->ids) || moe_present(&pass->router_ids)) &&
                (moe_present(&args->weights) || moe_present(&pass->router_weights))),
           "args lack the logits, ids or weights that the forward call wrote");
    return MOE_OK;
}

static moe_status check_gradients(const call *run) {
    const moe_parallel_args *args = &run->args;
    const moe_parallel_grad_args *grad = &run->grad;
    const bool routed = moe_present(&args->router);
    EXPECT(routed || (!moe_present(&grad->dlogits) && !moe_present(&grad->drouter) &&
                      !moe_present(&grad->drouter_bias)),
           "dlogits, drouter and drouter_bias need a router, which is absent");
    EXPECT(!moe_present(&grad->dweights) || (!routed && grad->dweights.rank == args->ids.rank),
           "dweights is shaped like the ids of a call without a router");
    const moe_params params = checkable(run, args->params);
    moe_any_args plain = {
        .experts_grad = {{sizeof plain.experts_grad, MOE_OP_EXPERTS_GRAD},
                         .x = args->x,
                         .weights = routed ? (moe_tensor){0} : args->weights,
                         .params = params,
                         .h = moe_matrix((moe_mem){0}, args->x.dtype, 0, params.w1.shape[1]),
                         .dout = grad->dout,
                         .dx = grad->dx,
                         .dweights = grad->dweights,
                         .dparams = checkable(run, grad->dparams)}};
    TRY(check_as(run, &plain, false));
    if (!routed) {
        EXPECT(!moe_present(&grad->dweights) ||
                   moe_elements(&grad->dweights) == moe_elements(&args->ids),
               "dweights has %" PRId64 " elements, expected one for each slot",
               moe_elements(&grad->dweights));
        return MOE_OK;
    }
    plain.router_grad = router_grad_args(run, stand_in(own_weights(run)), grad->dx);
    return check_as(run, &plain, false);
}

moe_status take_backward(call *run, const moe_parallel_args *args,
                         const moe_parallel_grad_args *grad) {
    EXPECT(run->pass && run->pass->cluster == run->cluster, "pass is null, or of another cluster");
    TRY(check_size(grad, sizeof *grad, "grad"));
    run->grad = *grad;
    TRY(take_layer(run, args));
    TRY(check_against_pass(run));
    return check_gradients(run);
}

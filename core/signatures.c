/* The operands of every operation. This table drives validation, and tells a harness what to
 * allocate, fill and compare. */
#include <moe/inspect.h>

enum {
    IN = 0,
    OPT = MOE_OPERAND_OPTIONAL,
    OUT = MOE_OPERAND_OUTPUT,
    FLAT = MOE_OPERAND_CONTIGUOUS,
    WEIGHT = MOE_OPERAND_WEIGHT
};

/* ARGS names the struct that the following operands belong to. */
#define OPERAND(field, flags, type, shape)                                                         \
    { #field, offsetof(ARGS, field), flags, MOE_TYPE_##type, shape }

#define MAPS(role, needed)                                                                         \
    OPERAND(maps.counts, (role) | FLAT | OPT, I32, "L"),                                           \
        OPERAND(maps.offsets, (role) | FLAT | (needed), I32, "l"),                                 \
        OPERAND(maps.row_of_slot, (role) | FLAT | (needed), I32, "TK|S"),                          \
        OPERAND(maps.slot_of_row, (role) | FLAT | OPT, I32, "R"),                                  \
        OPERAND(maps.token_of_row, (role) | FLAT | OPT, I32, "R"),                                 \
        OPERAND(maps.slot_offsets, (role) | FLAT | OPT, I32, "t")

#define PARAMS                                                                                     \
    OPERAND(params.w1, WEIGHT, DATA, "LWH"), OPERAND(params.b1, OPT, DATA, "LW"),                  \
        OPERAND(params.w2, WEIGHT, DATA, "LHI"), OPERAND(params.b2, OPT, DATA, "LH")

#define DPARAMS                                                                                    \
    OPERAND(dparams.w1, OUT | OPT | WEIGHT, DATA_OR_F32, "LWH"),                                   \
        OPERAND(dparams.b1, OUT | OPT, DATA_OR_F32, "LW"),                                         \
        OPERAND(dparams.w2, OUT | OPT | WEIGHT, DATA_OR_F32, "LHI"),                               \
        OPERAND(dparams.b2, OUT | OPT, DATA_OR_F32, "LH")

#define ROUTER_GRADS                                                                               \
    OPERAND(dlogits, OPT, F32, "TE"), OPERAND(dx, OUT | OPT, DATA, "TH"),                          \
        OPERAND(drouter, OUT | OPT | WEIGHT, DATA_OR_F32, "EH"),                                   \
        OPERAND(drouter_bias, OUT | OPT, DATA_OR_F32, "E")

#define ACT_GRADS                                                                                  \
    OPERAND(scale, OPT | FLAT, F32, "R"), OPERAND(dh, OUT, DATA, "RW"),                            \
        OPERAND(scaled_a, OUT | OPT, DATA, "RI"), OPERAND(dscale, OUT | OPT | FLAT, F32, "R")

#define OFFSETS OPERAND(offsets, OPT | FLAT, I32, "l")

#define ARGS moe_route_args
static const moe_operand route[] = {
    OPERAND(logits, IN, DATA, "TE"),
    OPERAND(bias, OPT | FLAT, F32, "E"),
    OPERAND(ids, OUT | FLAT, INT, "TK"),
    OPERAND(weights, OUT | FLAT, F32, "TK"),
    OPERAND(slot_numbers, OUT | OPT | FLAT, I32, "TK"),
};
#undef ARGS

#define ARGS moe_route_grad_args
static const moe_operand route_grad[] = {
    OPERAND(logits, OPT, DATA, "TE"),
    OPERAND(ids, FLAT, INT, "TK"),
    OPERAND(weights, OPT | FLAT, F32, "TK"),
    OPERAND(dweights, FLAT, F32, "TK"),
    OPERAND(add, OPT, F32, "TE"),
    OPERAND(dlogits, OUT, FLOAT, "TE"),
};
#undef ARGS

#define ARGS moe_plan_args
static const moe_operand plan[] = {
    OPERAND(ids, FLAT, INT, "TK|S"),
    OPERAND(tokens, OPT | FLAT, INT, "S"),
    OPERAND(expert_map, OPT | FLAT, INT, "E"),
    MAPS(OUT, 0),
    OPERAND(offsets_copy, OUT | OPT | FLAT, INT, "l"),
};
#undef ARGS

#define ARGS moe_plan_chunks_args
static const moe_operand plan_chunks[] = {
    OPERAND(sizes, FLAT, INT, "C"),
    OPERAND(order, FLAT, INT, "C"),
    OPERAND(destination, OUT | FLAT, I32, "N"),
    OPERAND(source, OUT | FLAT, I32, "N"),
};
#undef ARGS

#define ARGS moe_plan_sorted_args
static const moe_operand plan_sorted[] = {
    OPERAND(order, FLAT, INT, "S"),
    OPERAND(ends, OPT | FLAT, INT, "L"),
    OPERAND(row_ends, OPT | FLAT, INT, "L"),
    OPERAND(row_of_slot, OUT | FLAT, I32, "TK"),
    OPERAND(slot_of_row, OUT | OPT | FLAT, I32, "R"),
    OPERAND(token_of_row, OUT | OPT | FLAT, I32, "R"),
};
#undef ARGS

#define ARGS moe_gather_args
static const moe_operand gather[] = {
    OPERAND(src, IN, BYTES, "TH"),
    OPERAND(index, OPT | FLAT, I32, "R"),
    OPERAND(weights, OPT | FLAT, F32, "TK|N"),
    OPERAND(slot_of_row, OPT | FLAT, I32, "R"),
    OPERAND(row_of_slot, OPT | FLAT, I32, "TK|S"),
    OPERAND(slot_offsets, OPT | FLAT, I32, "t"),
    OFFSETS,
    OPERAND(row_count, OPT, INT, "U"),
    OPERAND(out, OUT, BYTES, "RH"),
};
#undef ARGS

#define ARGS moe_combine_args
static const moe_operand combine[] = {
    OPERAND(src, IN, DATA, "RH"),
    OPERAND(row_of_slot, FLAT, I32, "TK|S"),
    OPERAND(slot_offsets, OPT | FLAT, I32, "t"),
    OPERAND(weights, OPT | FLAT, F32, "TK|S"),
    OPERAND(add, OPT, DATA, "TH"),
    OFFSETS,
    OPERAND(row_count, OPT, INT, "U"),
    OPERAND(out, OUT, DATA, "TH"),
};
#undef ARGS

#define ARGS moe_combine_wgrad_args
static const moe_operand combine_wgrad[] = {
    OPERAND(src, IN, DATA, "RH"),
    OPERAND(row_of_slot, FLAT, I32, "TK|S"),
    OPERAND(slot_offsets, OPT | FLAT, I32, "t"),
    OPERAND(dout, IN, DATA, "TH"),
    OPERAND(dweights, OUT | FLAT, F32, "TK|S"),
};
#undef ARGS

#define ARGS moe_matmul_args
static const moe_operand matmul[] = {
    OPERAND(x, IN, DATA, "ND"),
    OPERAND(index, OPT | FLAT, I32, "R"),
    OFFSETS,
    OPERAND(w, WEIGHT, DATA, "LOD|OD"),
    OPERAND(bias, OPT, DATA, "LO|O"),
    OPERAND(out, OUT, DATA_OR_F32, "RO"),
};
#undef ARGS

#define ARGS moe_matmul_wgrad_args
static const moe_operand matmul_wgrad[] = {
    OPERAND(g, IN, DATA, "MO"),
    OPERAND(g_index, OPT | FLAT, I32, "R"),
    OPERAND(x, OPT, DATA, "ND"),
    OPERAND(x_index, OPT | FLAT, I32, "R"),
    OFFSETS,
    OPERAND(scale, OPT | FLAT, F32, "R"),
    OPERAND(dw, OUT | OPT | WEIGHT, DATA_OR_F32, "LOD|OD"),
    OPERAND(dbias, OUT | OPT, DATA_OR_F32, "LO|O"),
};
#undef ARGS

#define ARGS moe_act_args
static const moe_operand act[] = {
    OPERAND(h, IN, DATA, "RW"),
    OFFSETS,
    OPERAND(a, OUT, DATA, "RI"),
};
#undef ARGS

#define ARGS moe_act_grad_args
static const moe_operand act_grad[] = {
    OPERAND(h, IN, DATA, "RW"),
    OPERAND(da, IN, DATA, "RI"),
    OFFSETS,
    ACT_GRADS,
};
#undef ARGS

#define ARGS moe_matmul_act_args
static const moe_operand matmul_act[] = {
    OPERAND(x, IN, DATA, "NH"),
    OPERAND(index, OPT | FLAT, I32, "R"),
    OFFSETS,
    OPERAND(w, WEIGHT, DATA, "LWH|WH"),
    OPERAND(bias, OPT, DATA, "LW|W"),
    OPERAND(h, OUT | OPT, DATA, "RW"),
    OPERAND(a, OUT, DATA, "RI"),
};
#undef ARGS

#define ARGS moe_matmul_act_grad_args
static const moe_operand matmul_act_grad[] = {
    OPERAND(g, IN, DATA, "NH"),         OPERAND(index, OPT | FLAT, I32, "R"), OFFSETS,
    OPERAND(w, WEIGHT, DATA, "LIH|IH"), OPERAND(h, IN, DATA, "RW"),           ACT_GRADS,
};
#undef ARGS

#define ARGS moe_router_args
static const moe_operand router[] = {
    OPERAND(x, OPT, DATA, "TH"),
    OPERAND(router, OPT | WEIGHT, DATA, "EH"),
    OPERAND(router_bias, OPT, DATA, "E"),
    OPERAND(bias, OPT | FLAT, F32, "E"),
    OPERAND(expert_map, OPT | FLAT, INT, "E"),
    OPERAND(logits, OUT, FLOAT, "TE"),
    OPERAND(ids, OUT | FLAT, INT, "TK"),
    OPERAND(weights, OUT | FLAT, F32, "TK"),
    MAPS(OUT, 0),
};
#undef ARGS

#define ARGS moe_router_grad_args
static const moe_operand router_grad[] = {
    OPERAND(x, IN, DATA, "TH"),
    OPERAND(router, WEIGHT, DATA, "EH"),
    OPERAND(logits, OPT, F32, "TE"),
    OPERAND(ids, FLAT, INT, "TK"),
    OPERAND(weights, OPT | FLAT, F32, "TK"),
    OPERAND(dweights, FLAT, F32, "TK"),
    ROUTER_GRADS,
};
#undef ARGS

#define ARGS moe_experts_args
static const moe_operand experts[] = {
    OPERAND(x, IN, DATA, "TH"),
    OPERAND(ids, OPT | FLAT, INT, "TK|S"),
    OPERAND(tokens, OPT | FLAT, INT, "S"),
    OPERAND(expert_map, OPT | FLAT, INT, "E"),
    OPERAND(weights, OPT | FLAT, F32, "TK|S"),
    PARAMS,
    MAPS(OUT, OPT),
    OPERAND(h, OUT | OPT, DATA, "RW"),
    OPERAND(out, OUT, DATA, "TH"),
};
#undef ARGS

#define ARGS moe_experts_grad_args
static const moe_operand experts_grad[] = {
    OPERAND(x, IN, DATA, "TH"),
    OPERAND(weights, OPT | FLAT, F32, "TK|S"),
    PARAMS,
    MAPS(IN, OPT),
    OPERAND(h, IN, DATA, "RW"),
    OPERAND(dout, IN, DATA, "TH"),
    OPERAND(dx, OUT | OPT, DATA, "TH"),
    OPERAND(dweights, OUT | OPT | FLAT, F32, "TK|S"),
    DPARAMS,
};
#undef ARGS

#define ARGS moe_layer_args
static const moe_operand layer[] = {
    OPERAND(x, IN, DATA, "TH"),
    OPERAND(router, WEIGHT, DATA, "EH"),
    OPERAND(router_bias, OPT, DATA, "E"),
    OPERAND(bias, OPT | FLAT, F32, "E"),
    OPERAND(expert_map, OPT | FLAT, INT, "E"),
    PARAMS,
    OPERAND(logits, OUT | OPT, F32, "TE"),
    OPERAND(ids, OUT | OPT | FLAT, INT, "TK"),
    OPERAND(weights, OUT | OPT | FLAT, F32, "TK"),
    MAPS(OUT, OPT),
    OPERAND(h, OUT | OPT, DATA, "RW"),
    OPERAND(out, OUT, DATA, "TH"),
};
#undef ARGS

#define ARGS moe_layer_grad_args
static const moe_operand layer_grad[] = {
    OPERAND(x, IN, DATA, "TH"),
    OPERAND(router, WEIGHT, DATA, "EH"),
    PARAMS,
    OPERAND(logits, OPT, F32, "TE"),
    OPERAND(ids, FLAT, INT, "TK"),
    OPERAND(weights, FLAT, F32, "TK"),
    MAPS(IN, 0),
    OPERAND(h, IN, DATA, "RW"),
    OPERAND(dout, IN, DATA, "TH"),
    ROUTER_GRADS,
    DPARAMS,
};
#undef ARGS

#define SIGNATURE(name, type)                                                                      \
    { #name, sizeof(type), sizeof(name) / sizeof(moe_operand), name }

static const moe_signature signatures[MOE_OP_COUNT] = {
    [MOE_OP_ROUTE] = SIGNATURE(route, moe_route_args),
    [MOE_OP_ROUTE_GRAD] = SIGNATURE(route_grad, moe_route_grad_args),
    [MOE_OP_PLAN] = SIGNATURE(plan, moe_plan_args),
    [MOE_OP_PLAN_CHUNKS] = SIGNATURE(plan_chunks, moe_plan_chunks_args),
    [MOE_OP_GATHER] = SIGNATURE(gather, moe_gather_args),
    [MOE_OP_COMBINE] = SIGNATURE(combine, moe_combine_args),
    [MOE_OP_COMBINE_WGRAD] = SIGNATURE(combine_wgrad, moe_combine_wgrad_args),
    [MOE_OP_MATMUL] = SIGNATURE(matmul, moe_matmul_args),
    [MOE_OP_MATMUL_WGRAD] = SIGNATURE(matmul_wgrad, moe_matmul_wgrad_args),
    [MOE_OP_ACT] = SIGNATURE(act, moe_act_args),
    [MOE_OP_ACT_GRAD] = SIGNATURE(act_grad, moe_act_grad_args),
    [MOE_OP_PLAN_SORTED] = SIGNATURE(plan_sorted, moe_plan_sorted_args),
    [MOE_OP_MATMUL_ACT] = SIGNATURE(matmul_act, moe_matmul_act_args),
    [MOE_OP_MATMUL_ACT_GRAD] = SIGNATURE(matmul_act_grad, moe_matmul_act_grad_args),
    [MOE_OP_ROUTER] = SIGNATURE(router, moe_router_args),
    [MOE_OP_ROUTER_GRAD] = SIGNATURE(router_grad, moe_router_grad_args),
    [MOE_OP_EXPERTS] = SIGNATURE(experts, moe_experts_args),
    [MOE_OP_EXPERTS_GRAD] = SIGNATURE(experts_grad, moe_experts_grad_args),
    [MOE_OP_LAYER] = SIGNATURE(layer, moe_layer_args),
    [MOE_OP_LAYER_GRAD] = SIGNATURE(layer_grad, moe_layer_grad_args),
};

const moe_signature *moe_signature_of(uint32_t code) {
    return code > 0 && code < MOE_OP_COUNT ? &signatures[code] : NULL;
}

bool moe_operand_written(const moe_op *op, const moe_operand *operand) {
    const moe_any_args *args = (const moe_any_args *)op;
    const size_t at = operand->offset;
    if (op->code == MOE_OP_EXPERTS_GRAD && at == offsetof(moe_experts_grad_args, h))
        return args->experts_grad.overwrite_h;
    if (op->code == MOE_OP_LAYER_GRAD && at == offsetof(moe_layer_grad_args, h))
        return args->layer_grad.overwrite_h;
    if (!(operand->flags & MOE_OPERAND_OUTPUT))
        return false;
    switch (op->code) {
    case MOE_OP_ROUTE:
        return !(at == offsetof(moe_route_args, ids) && args->route.routing.replay);
    case MOE_OP_ROUTER:
        if (at == offsetof(moe_router_args, logits))
            return moe_present(&args->router.x);
        return !(at == offsetof(moe_router_args, ids) && args->router.routing.replay);
    case MOE_OP_EXPERTS:
        return at >= offsetof(moe_experts_args, h) || moe_present(&args->experts.ids);
    case MOE_OP_LAYER:
        return !(at == offsetof(moe_layer_args, ids) && args->layer.routing.replay);
    default:
        return true;
    }
}

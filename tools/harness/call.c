#include "call.h"

#include <stdlib.h>

enum { IMAGE_ALIGNMENT = 256 };

static void set_options(const test_case *spec, moe_any_args *args) {
    switch (spec->code) {
    case MOE_OP_ROUTE:
        args->route.routing = spec->routing;
        break;
    case MOE_OP_ROUTE_GRAD:
        args->route_grad.routing = spec->routing;
        break;
    case MOE_OP_PLAN:
        args->plan.align = spec->align;
        args->plan.capacity = spec->capacity;
        args->plan.keep_unrouted = spec->keep_unrouted;
        break;
    case MOE_OP_PLAN_SORTED:
        args->plan_sorted.capacity = spec->capacity;
        break;
    case MOE_OP_MATMUL:
        args->matmul.skip_unowned = spec->skip_unowned;
        break;
    case MOE_OP_MATMUL_WGRAD:
        args->matmul_wgrad.accumulate = spec->accumulate;
        break;
    case MOE_OP_ACT:
        args->act.activation = spec->activation;
        break;
    case MOE_OP_ACT_GRAD:
        args->act_grad.activation = spec->activation;
        break;
    case MOE_OP_MATMUL_ACT:
        args->matmul_act.activation = spec->activation;
        break;
    case MOE_OP_MATMUL_ACT_GRAD:
        args->matmul_act_grad.activation = spec->activation;
        break;
    case MOE_OP_ROUTER:
        args->router.routing = spec->routing;
        break;
    case MOE_OP_ROUTER_GRAD:
        args->router_grad.routing = spec->routing;
        args->router_grad.accumulate = spec->accumulate;
        break;
    case MOE_OP_EXPERTS:
        args->experts.activation = spec->activation;
        break;
    case MOE_OP_EXPERTS_GRAD:
        args->experts_grad.activation = spec->activation;
        args->experts_grad.accumulate = spec->accumulate;
        break;
    case MOE_OP_LAYER:
        args->layer.routing = spec->routing;
        args->layer.activation = spec->activation;
        break;
    case MOE_OP_LAYER_GRAD:
        args->layer_grad.routing = spec->routing;
        args->layer_grad.activation = spec->activation;
        args->layer_grad.accumulate = spec->accumulate;
        break;
    default:
        break;
    }
}

/* What the rows of x, g or src are: tokens if an index picks from them, and otherwise rows. */
static char source_axis(const test_case *spec, const moe_operand *info) {
    if (spec->code == MOE_OP_PLAN_CHUNKS)
        return 'T';
    text index = {0};
    append(&index, "%s_index", info->name);
    return case_has(spec, "index") || case_has(spec, index.chars) ? 'T' : 'R';
}

/* Picks one of the signature's forms, and puts it in the letters of a case. */
static void choose_axes(const test_case *spec, const moe_operand *info, char axes[4]) {
    const char *form = info->shape;
    const bool per_row =
        spec->grouped || (spec->code == MOE_OP_GATHER && !case_has(spec, "slot_of_row") &&
                          operand_is(info, "weights"));
    if (strncmp(form, "TK|", 3) == 0)
        form = per_row ? "R" : spec->ragged ? "S" : form;
    for (size_t axis = 0; axis < strcspn(form, "|"); axis++) {
        const char *alias = strchr("ODC", form[axis]);
        axes[axis] = form[axis];
        if (alias)
            axes[axis] = (char)(*alias == 'O' ? 'I' : *alias == 'D' ? 'H' : 'L');
        if (form[axis] == 'N' || form[axis] == 'M')
            axes[axis] = source_axis(spec, info);
    }
    if (spec->grouped && axes[0] == 'T')
        axes[0] = 'R';
    if (spec->code == MOE_OP_GATHER && operand_is(info, "src"))
        axes[0] = source_axis(spec, info);
}

static int64_t axis_length(const call *of, char axis) {
    const test_case *spec = &of->spec;
    const bool gated = spec->activation.gate_layout != MOE_GATE_NONE;
    const int64_t lengths[] = {spec->tokens,
                               (int64_t)spec->tokens + 1,
                               of->plan.slots,
                               of->plan.rows,
                               spec->hidden,
                               spec->width,
                               (int64_t)spec->width * (gated ? 2 : 1),
                               spec->experts,
                               spec->local_experts,
                               spec->local_experts + 1,
                               spec->routing.top_k,
                               1};
    static const char letters[] = "TtSRHIWELlKU";
    return lengths[strchr(letters, axis) - letters];
}

static int32_t choose_dtype(const test_case *spec, const moe_operand *info) {
    switch (info->type) {
    case MOE_TYPE_FLOAT:
        if (operand_is(info, "logits"))
            return case_has(spec, "router") ? MOE_F32 : spec->dtype;
        return spec->wide ? MOE_F32 : spec->dtype;
    case MOE_TYPE_DATA_OR_F32:
        return spec->wide ? MOE_F32 : spec->dtype;
    case MOE_TYPE_F32:
        return MOE_F32;
    case MOE_TYPE_INT:
        return spec->int_dtype;
    case MOE_TYPE_I32:
        return MOE_I32;
    default:
        return spec->dtype;
    }
}

static moe_tensor lay_out(const call *of, const operand *which) {
    const test_case *spec = &of->spec;
    moe_tensor tensor = {.dtype = choose_dtype(spec, which->info),
                         .rank = (int32_t)strlen(which->axes)};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = axis_length(of, which->axes[axis]);
    const bool swap = spec->transposed && (which->info->flags & MOE_OPERAND_WEIGHT);
    const int64_t pad = which->info->flags & MOE_OPERAND_CONTIGUOUS ? 0 : spec->pad;
    tensor = dense_like(swap ? moe_transposed(tensor) : tensor);
    for (int axis = tensor.rank - 2; axis >= 0; axis--)
        tensor.stride[axis] = tensor.stride[axis + 1] * tensor.shape[axis + 1] + pad;
    tensor.mem.offset =
        (uint64_t)(of->image_bytes + (int64_t)spec->shift * moe_dtype_bytes(tensor.dtype));
    return swap ? moe_transposed(tensor) : tensor;
}

static bool accumulates_into(const test_case *spec, const operand *which) {
    return spec->accumulate && is_float(which->tensor.dtype) &&
           (which->axes[0] == 'L' || which->axes[0] == 'E');
}

call *call_create(const test_case *spec, const int32_t *ids, const int32_t *tokens) {
    const moe_signature *signature = moe_signature_of(spec->code);
    call *made = allocate(1, sizeof *made);
    made->spec = *spec;
    made->plan = routing_make(spec, ids, tokens);
    made->args.op = (moe_op){signature->args_size, spec->code};
    made->image_bytes = GUARD_BYTES;
    set_options(spec, &made->args);

    for (uint32_t i = 0; i < signature->operand_count; i++) {
        if (!(spec->operands >> i & 1))
            continue;
        operand *next = &made->operands[made->operand_count++];
        next->info = &signature->operands[i];
        choose_axes(spec, next->info, next->axes);
        next->tensor = lay_out(made, next);
        const operand *add = call_operand(made, "add");
        if (spec->in_place && add && is_named(next, "out"))
            next->tensor = add->tensor;
        else
            made->image_bytes = round_up((int64_t)next->tensor.mem.offset +
                                             extent_bytes(&next->tensor) + GUARD_BYTES,
                                         IMAGE_ALIGNMENT);
        *tensor_in(&made->args, next) = next->tensor;
    }
    for (operand *each = made->operands; each < made->operands + made->operand_count; each++) {
        each->written = moe_operand_written(&made->args.op, each->info);
        each->read = !each->written || accumulates_into(spec, each);
    }
    return made;
}

void call_destroy(call *made) {
    if (made)
        routing_free(&made->plan);
    free(made);
}

const operand *call_operand(const call *of, const char *name) {
    FOR_OPERANDS(each, of)
        if (is_named(each, name))
            return each;
    return NULL;
}

moe_any_args call_args(const call *of, moe_mem base) {
    moe_any_args args = of->args;
    FOR_OPERANDS(each, of)
        tensor_in(&args, each)->mem = (moe_mem){base.handle, base.offset + each->tensor.mem.offset};
    return args;
}

bool call_routes(const call *of) {
    const uint32_t code = of->spec.code;
    return !of->spec.routing.replay &&
           (code == MOE_OP_ROUTE || code == MOE_OP_ROUTER || code == MOE_OP_LAYER);
}

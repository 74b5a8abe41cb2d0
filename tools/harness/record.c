#include "record.h"

#include "case_file.h"

#include <inttypes.h>

/* KIND_COUNT if there is none. */
static enum kind kind_of(const test_case *spec) {
    const bool mapped = case_has(spec, "expert_map");
    if (spec->bad || spec->values > VALUES_TIES || spec->routing.replay ||
        case_has(spec, "row_count"))
        return KIND_COUNT;
    switch (spec->code) {
    case MOE_OP_ROUTE:
        return KIND_ROUTE;
    case MOE_OP_PLAN_CHUNKS:
        return KIND_CHUNKS;
    case MOE_OP_COMBINE:
        return case_has(spec, "weights") && !spec->ragged ? KIND_PERMUTE : KIND_COUNT;
    case MOE_OP_EXPERTS:
        return case_has(spec, "ids") && case_has(spec, "weights") && !mapped ? KIND_EXPERTS
                                                                             : KIND_COUNT;
    case MOE_OP_LAYER:
        return mapped ? KIND_COUNT : KIND_LAYER;
    default:
        return KIND_COUNT;
    }
}

static void add_copy(tensor_set *set, const char *name, moe_tensor tensor) {
    if (moe_present(&tensor))
        copy_tensor(set_add(set, name, tensor), &tensor);
}

static void add_random(tensor_set *set, const char *name, moe_tensor like) {
    rng random = rng_for(0, name);
    fill_normal(set_add(set, name, like), &random, 1);
}

static void add_options(tensor_set *set, const kind_rules *rules, const test_case *spec) {
    text names = {0};
    append(&names, "%s%s", rules->needed_options, rules->other_options);
    for (char *rest = names.chars; rest;) {
        const char *name = strsep(&rest, " ");
        text value = {0};
        if (*name)
            case_get(spec, name, &value);
        if (*name && !same(value.chars, "0"))
            set_note(set, name, value.chars);
    }
}

/* A file runs more calls than the case does, and their inputs are made up here. */
static void add_inputs(tensor_set *set, enum kind kind, const call *of, const char *inputs) {
    const test_case *spec = &of->spec;
    const moe_mem none = {0};
    const moe_tensor tokens = moe_matrix(none, spec->dtype, spec->tokens, spec->hidden);
    const moe_tensor ids =
        moe_matrix(moe_pointer(of->plan.ids), MOE_I32, spec->tokens, spec->routing.top_k);
    FOR_OPERANDS(each, of) {
        const char *dot = strchr(each->info->name, '.');
        const moe_tensor tensor = view(each, inputs);
        const bool swap = spec->transposed && tensor.rank == 3;
        if (each->read && (kind != KIND_PERMUTE || is_named(each, "weights")))
            add_copy(set, dot ? dot + 1 : each->info->name, swap ? moe_transposed(tensor) : tensor);
    }
    if (kind == KIND_ROUTE && spec->routing.top_k > 1)
        add_random(set, "dweights", moe_matrix(none, MOE_F32, spec->tokens, spec->routing.top_k));
    if (kind == KIND_CHUNKS)
        add_random(set, "probs", moe_vector(none, MOE_F32, spec->tokens));
    if (kind == KIND_CHUNKS || kind == KIND_PERMUTE)
        add_random(set, "x", tokens);
    if (kind == KIND_PERMUTE || case_has(spec, "h"))
        add_random(set, "dout", tokens);
    if (kind != KIND_PERMUTE)
        return;
    add_copy(set, "ids", ids);
    add_random(set, "y",
               moe_matrix(none, spec->dtype, of->plan.offsets[spec->local_experts], spec->hidden));
    if (spec->local_experts < spec->experts)
        add_copy(set, "expert_map",
                 moe_vector(moe_pointer(of->plan.expert_map), MOE_I32, spec->experts));
}

static void add_answers(tensor_set *set, const tensor_set *results) {
    for (size_t i = 0; i < results->count; i++) {
        text name = {0};
        append(&name, "expect.%s", results->items[i].name);
        moe_tensor stored = results->items[i].tensor;
        stored.dtype = is_float(stored.dtype) ? MOE_F32 : MOE_I32;
        copy_tensor(set_add(set, name.chars, stored), &results->items[i].tensor);
    }
}

bool record_case(const char *folder, const char *line, const call *of, const char *inputs,
                 target *reference) {
    static const char *const tolerances[] = {
        [MOE_F32] = "5e-05", [MOE_F16] = "0.0025", [MOE_BF16] = "0.02"};
    const enum kind kind = kind_of(&of->spec);
    if (kind == KIND_COUNT || !is_float(of->spec.dtype))
        return true;
    text origin = {0};
    text path = {0};
    append(&origin, "libmoe %s on %s: %s", moe_version(), moe_describe(reference->device).backend,
           line);
    append(&path, "%s/%s-%016" PRIx64 ".safetensors", folder, case_kinds[kind].name,
           rng_for(0, line).state);

    case_file file = {0};
    tensor_set results = {0};
    set_note(&file.tensors, "format", "moe-case-1");
    set_note(&file.tensors, "kind", case_kinds[kind].name);
    set_note(&file.tensors, "origin", origin.chars);
    set_note(&file.tensors, "tolerance", tolerances[kind == KIND_ROUTE ? MOE_F32 : of->spec.dtype]);
    add_options(&file.tensors, &case_kinds[kind], &of->spec);
    add_inputs(&file.tensors, kind, of, inputs);

    pthread_mutex_lock(&reference->lock);
    bool ok = case_file_parse(&file) && case_file_run(&file, reference->device, &results);
    pthread_mutex_unlock(&reference->lock);
    add_answers(&file.tensors, &results);
    ok = ok && safetensors_save(path.chars, &file.tensors);
    set_free(&results);
    case_file_free(&file);
    return ok || fail("recording failed: %s", failure());
}

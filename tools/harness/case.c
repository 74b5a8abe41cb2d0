#include "case.h"

#include <math.h>
#include <stdlib.h>

/* What a bare case gives of the optional operands: the call as the layer makes it in training. */
static const char *const usual_operands[MOE_OP_COUNT] = {
    [MOE_OP_ROUTE_GRAD] = "+logits",
    [MOE_OP_PLAN] = "+maps",
    [MOE_OP_PLAN_SORTED] = "+slot_of_row +token_of_row",
    [MOE_OP_GATHER] = "+index +row_of_slot",
    [MOE_OP_COMBINE] = "+weights",
    [MOE_OP_MATMUL] = "+index +offsets",
    [MOE_OP_MATMUL_WGRAD] = "+x +x_index +offsets +dw",
    [MOE_OP_ACT_GRAD] = "+scale +scaled_a +dscale",
    [MOE_OP_MATMUL_ACT] = "+index +offsets +h",
    [MOE_OP_MATMUL_ACT_GRAD] = "+index +offsets +scale +scaled_a +dscale",
    [MOE_OP_ROUTER] = "+x +router +maps",
    [MOE_OP_ROUTER_GRAD] = "+logits +dx +drouter",
    [MOE_OP_EXPERTS] = "+ids +weights +maps +h",
    [MOE_OP_EXPERTS_GRAD] = "+weights +maps +dx +dweights +dparams",
    [MOE_OP_LAYER] = "+logits +ids +weights +maps +h",
    [MOE_OP_LAYER_GRAD] = "+logits +maps +dx +drouter +dparams",
};

/* An option is one of `choices`, a whole number up to `high` or, with neither, a float. */
typedef struct option {
    const char *name;
    size_t offset;
    int32_t low, high;
    const char *choices[MOE_DTYPE_COUNT];
} option;

#define AT(member) .offset = offsetof(test_case, member)
#define MAX_WIDTH (1 << 24)
static const option options[] = {
    {"T", AT(tokens), .high = INT32_MAX},
    {"H", AT(hidden), .low = 1, .high = MAX_WIDTH},
    {"I", AT(width), .low = 1, .high = MAX_WIDTH},
    {"E", AT(experts), .low = 1, .high = MOE_MAX_EXPERTS},
    {"experts", AT(experts), .low = 1, .high = MOE_MAX_EXPERTS},
    {"L", AT(local_experts), .low = 1, .high = MOE_MAX_EXPERTS},
    {"K", AT(routing.top_k), .low = 1, .high = MOE_MAX_EXPERTS},
    {"top_k", AT(routing.top_k), .low = 1, .high = MOE_MAX_EXPERTS},
    {"dtype", AT(dtype), .choices = {NULL, "f32", "f16", "bf16", "i32", "i64", "u8"}},
    {"int", AT(int_dtype), .choices = {[MOE_I32] = "i32", [MOE_I64] = "i64"}},
    {"wide", AT(wide), .high = 1},
    {"transposed", AT(transposed), .high = 1},
    {"pad", AT(pad), .high = MAX_WIDTH},
    {"shift", AT(shift), .high = 255},
    {"in_place", AT(in_place), .high = 1},
    {"score", AT(routing.score), .choices = {"softmax", "sigmoid", "sqrt_softplus"}},
    {"renormalize", AT(routing.renormalize), .high = 1},
    {"scale", AT(routing.scale)},
    {"groups", AT(routing.groups), .high = MOE_MAX_EXPERTS},
    {"keep_groups", AT(routing.keep_groups), .high = MOE_MAX_EXPERTS},
    {"group_score", AT(routing.group_score), .choices = {"max", "top2"}},
    {"replay", AT(routing.replay), .high = 1},
    {"activation", AT(activation.function),
     .choices = {"silu", "gelu", "gelu_tanh", "relu", "relu2"}},
    {"gate_layout", AT(activation.gate_layout), .choices = {"concatenated", "interleaved", "none"}},
    {"alpha", AT(activation.alpha)},
    {"beta", AT(activation.beta)},
    {"limit", AT(activation.limit)},
    {"align", AT(align), .high = INT32_MAX},
    {"capacity", AT(capacity), .high = INT32_MAX},
    {"keep_unrouted", AT(keep_unrouted), .high = 1},
    {"accumulate", AT(accumulate), .high = 1},
    {"skip_unowned", AT(skip_unowned), .high = 1},
    {"routing", AT(pattern), .choices = {"uniform", "skewed", "hot"}},
    {"unrouted", AT(unrouted), .high = 100},
    {"repeats", AT(repeats), .high = 1},
    {"ragged", AT(ragged), .high = 1},
    {"grouped", AT(grouped), .high = 1},
    {"lead", AT(lead), .high = INT32_MAX},
    {"values", AT(values), .choices = {"normal", "ties", "wild", "nan"}},
    {"bad", AT(bad), .choices = {"none", "index", "offsets", "order"}},
    {"seed", AT(seed), .high = INT32_MAX},
};

static const option *option_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(options); i++)
        if (same(options[i].name, name))
            return &options[i];
    return NULL;
}

static bool has_choices(const option *known) {
    for (size_t i = 0; i < COUNT_OF(known->choices); i++)
        if (known->choices[i])
            return true;
    return false;
}

static bool set_choice(const option *known, const char *value, int32_t *field) {
    text expected = {0};
    for (int32_t i = 0; i < (int32_t)COUNT_OF(known->choices); i++) {
        if (!known->choices[i])
            continue;
        if (same(known->choices[i], value)) {
            *field = i;
            return true;
        }
        append(&expected, " %s", known->choices[i]);
    }
    return fail("%s: expected one of%s, got '%s'", known->name, expected.chars, value);
}

static bool set_counts(test_case *spec, const char *list) {
    text copy = {0};
    append(&copy, "%s", list);
    spec->count_count = 0;
    for (char *rest = copy.chars; rest;) {
        int64_t count = 0;
        if (spec->count_count == MAX_COUNTS)
            return fail("counts: at most %d experts can be listed", MAX_COUNTS);
        if (!parse_integer("counts", strsep(&rest, ","), 0, INT32_MAX / MAX_COUNTS / 2, &count))
            return false;
        spec->counts[spec->count_count++] = (int32_t)count;
    }
    return true;
}

bool case_set(test_case *spec, const char *name, const char *value) {
    if (same(name, "counts"))
        return set_counts(spec, value);
    const option *known = option_named(name);
    if (!known)
        return fail("unknown option '%s'", name);
    void *field = (char *)spec + known->offset;
    if (has_choices(known))
        return set_choice(known, value, field);
    if (known->high) {
        int64_t number = 0;
        if (!parse_integer(name, value, known->low, known->high, &number))
            return false;
        *(int32_t *)field = (int32_t)number;
        return true;
    }
    char *end = NULL;
    *(float *)field = strtof(value, &end);
    return (end != value && !*end && !isnan(*(float *)field)) ||
           fail("%s: expected a number, got '%s'", name, value);
}

void case_get(const test_case *spec, const char *name, text *value) {
    const option *known = option_named(name);
    const void *field = (const char *)spec + known->offset;
    if (has_choices(known))
        append(value, "%s", known->choices[*(const int32_t *)field]);
    else if (known->high)
        append(value, "%d", *(const int32_t *)field);
    else
        append(value, "%.9g", *(const float *)field);
}

bool operand_is(const moe_operand *operand, const char *name) {
    const char *dot = strchr(operand->name, '.');
    const size_t length = strlen(name);
    return same(operand->name, name) ||
           (dot && (same(dot + 1, name) ||
                    (operand->name + length == dot && strncmp(operand->name, name, length) == 0)));
}

/* The operands that answer to a name; with NULL, those that are not optional. */
static uint64_t operands_named(uint32_t code, const char *name) {
    const moe_signature *signature = moe_signature_of(code);
    uint64_t bits = 0;
    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_operand *operand = &signature->operands[i];
        if (name ? operand_is(operand, name) : !(operand->flags & MOE_OPERAND_OPTIONAL))
            bits |= UINT64_C(1) << i;
    }
    return bits;
}

bool case_has(const test_case *spec, const char *operand) {
    return spec->operands & operands_named(spec->code, operand);
}

void case_give(test_case *spec, const char *operand, bool given) {
    const uint64_t bits = operands_named(spec->code, operand);
    spec->operands = given ? spec->operands | bits : spec->operands & ~bits;
}

uint32_t operation_named(const char *name) {
    text known = {0};
    for (uint32_t code = 1; code < MOE_OP_COUNT; code++) {
        if (same(moe_signature_of(code)->name, name))
            return code;
        append(&known, " %s", moe_signature_of(code)->name);
    }
    fail("unknown operation '%s'; there are%s", name, known.chars);
    return 0;
}

static bool parse_word(test_case *spec, char *word) {
    if (*word == '+' || *word == '-') {
        case_give(spec, word + 1, *word == '+');
        return operands_named(spec->code, word + 1) ||
               fail("%s has no operand '%s'", moe_signature_of(spec->code)->name, word + 1);
    }
    const char *name = strsep(&word, "=");
    return word ? case_set(spec, name, word)
                : fail("expected option=value, +operand or -operand, got '%s'", name);
}

static bool check_layout(const test_case *spec) {
    const uint32_t code = spec->code;
    const char *name = moe_signature_of(code)->name;
    const bool routes = code == MOE_OP_ROUTE || code == MOE_OP_ROUTE_GRAD ||
                        code == MOE_OP_ROUTER || code == MOE_OP_ROUTER_GRAD ||
                        code == MOE_OP_LAYER || code == MOE_OP_LAYER_GRAD;
    if (spec->grouped && code != MOE_OP_EXPERTS && code != MOE_OP_EXPERTS_GRAD)
        return fail("grouped is for experts and experts_grad, not %s", name);
    if (spec->grouped && spec->ragged)
        return fail("grouped and ragged exclude each other");
    if (spec->ragged && (routes || code == MOE_OP_PLAN_SORTED))
        return fail("%s has K slots for every token, and cannot be ragged", name);
    if ((spec->align > 1 || spec->capacity) && routes)
        return fail("%s takes neither align nor capacity", name);
    return true;
}

/* Derives what follows from the words: sizes from counts, and operands from each other. */
static bool complete(test_case *spec) {
    if (spec->grouped || spec->code == MOE_OP_PLAN_CHUNKS)
        spec->routing.top_k = 1;
    if (spec->count_count) {
        int64_t slots = 0;
        for (int expert = 0; expert < spec->count_count; expert++)
            slots += spec->counts[expert];
        spec->experts = spec->count_count;
        spec->tokens = (int32_t)larger(spec->tokens, (slots - 1) / spec->routing.top_k + 1);
    }
    const bool product = operands_named(spec->code, "w") | operands_named(spec->code, "dw");
    if (product && !case_has(spec, "offsets")) {
        spec->experts = spec->routing.top_k = 1;
        spec->unrouted = spec->lead = spec->count_count = 0;
    }
    if (spec->local_experts == 0)
        spec->local_experts = spec->experts;
    if (spec->local_experts > spec->experts)
        return fail("L is %d, more than E, which is %d", spec->local_experts, spec->experts);
    if (spec->grouped) {
        case_give(spec, "ids", false);
        case_give(spec, "maps", false);
        case_give(spec, "offsets", true);
    }
    const int64_t slots = (int64_t)spec->tokens * spec->routing.top_k;
    if (slots > INT32_MAX ||
        moe_plan_rows(slots, spec->local_experts, spec->align, spec->capacity) > INT32_MAX)
        return fail("the case has more than 2^31 - 1 slots or rows");

    const double widest = 2.0 * spec->width + spec->hidden + spec->pad;
    if (widest * widest * spec->experts > 0x1p56)
        return fail("the case's weights are too large for any device");

    spec->operands |= operands_named(spec->code, NULL);
    const bool plans = case_has(spec, "ids") || spec->code == MOE_OP_LAYER;
    case_give(spec, "expert_map",
              plans && (case_has(spec, "expert_map") || spec->local_experts < spec->experts));
    case_give(spec, "tokens", spec->ragged && plans);
    case_give(spec, "slot_offsets", spec->ragged && case_has(spec, "row_of_slot"));
    case_give(spec, "ends", spec->align || spec->capacity);
    case_give(spec, "row_ends", spec->align);
    case_give(spec, "dparams.b1", case_has(spec, "dparams.b1") && case_has(spec, "params.b1"));
    case_give(spec, "dparams.b2", case_has(spec, "dparams.b2") && case_has(spec, "params.b2"));
    return true;
}

bool case_parse(const char *line, test_case *spec) {
    static const char *const space = " \t\r\n";
    *spec = (test_case){.tokens = 16,
                        .hidden = 32,
                        .width = 16,
                        .experts = 4,
                        .dtype = MOE_BF16,
                        .int_dtype = MOE_I32,
                        .routing = {.top_k = 2}};
    line += strspn(line, space);
    const size_t name_length = strcspn(line, space);
    text words = {0};
    append(&words, "%.*s", (int)name_length, line);
    spec->code = operation_named(words.chars);
    if (!spec->code)
        return false;

    const char *usual = usual_operands[spec->code];
    words.chars[0] = '\0';
    append(&words, "%s %s", usual ? usual : "", line + name_length);
    if (strlen(words.chars) + 1 == sizeof words.chars)
        return fail("the case is longer than %zu characters", sizeof words.chars);
    char *rest = NULL;
    for (char *word = strtok_r(words.chars, space, &rest); word;
         word = strtok_r(NULL, space, &rest))
        if (!parse_word(spec, word))
            return false;
    return check_layout(spec) && complete(spec);
}

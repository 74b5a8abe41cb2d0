#include "case_file.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#define ROUTE_OPTIONS " score renormalize scale groups keep_groups group_score "
#define EXPERT_OPTIONS " gate_layout transposed activation alpha beta limit "
#define EXPERT_RESULTS " out dx dw1 dw2 db1 db2 "
#define ANSWER_PREFIX "expect."

const kind_rules case_kinds[KIND_COUNT] = {
    {"route", " top_k ", ROUTE_OPTIONS, " logits ", " bias dweights ", " ids weights dlogits "},
    {"permute", " experts ", " align capacity ", " x ids weights y dout ", " expert_map ",
     " counts offsets rows out dweights "},
    {"chunks", "", "", " x probs sizes order ", "", " row_map sorted_x sorted_probs "},
    {"experts", "", EXPERT_OPTIONS, " x ids weights w1 w2 ", " b1 b2 dout tokens ",
     EXPERT_RESULTS "dweights "},
    {"layer", " top_k ", ROUTE_OPTIONS EXPERT_OPTIONS, " x router w1 w2 ",
     " router_bias bias b1 b2 dout ", EXPERT_RESULTS "ids drouter drouter_bias "},
};

static bool listed(const char *list, const char *name) {
    text word = {0};
    append(&word, " %s ", name);
    return *name && !strchr(name, ' ') && strstr(list, word.chars);
}

const char *answer_name(const char *name) {
    const size_t length = strlen(ANSWER_PREFIX);
    return strncmp(name, ANSWER_PREFIX, length) == 0 ? name + length : NULL;
}

static const char *note(const case_file *file, const char *key) {
    return json_string_value(json_object_get(file->tensors.metadata, key));
}

static bool is_case_file(const tensor_set *set) {
    const char *format = json_string_value(json_object_get(set->metadata, "format"));
    return (format && same(format, "moe-case-1")) ||
           fail("not a case file: its metadata needs format = moe-case-1, and has %.40s",
                format ? format : "none");
}

static bool parse_kind(case_file *file) {
    const char *kind = note(file, "kind");
    for (file->kind = 0; kind && file->kind < KIND_COUNT; file->kind++)
        if (same(kind, case_kinds[file->kind].name))
            return true;
    return fail("kind: expected route, permute, chunks, experts or layer, got '%.40s'",
                kind ? kind : "");
}

static bool parse_option(case_file *file, const char *key, const char *value) {
    const kind_rules *rules = &case_kinds[file->kind];
    char *end = NULL;
    if (same(key, "tolerance")) {
        file->tolerance = strtod(value, &end);
        return (end != value && !*end && file->tolerance >= 0 && isfinite(file->tolerance)) ||
               fail("tolerance: expected a number that is not negative, got '%.40s'", value);
    }
    if (listed(" format kind origin ", key))
        return true;
    if (!listed(rules->needed_options, key) && !listed(rules->other_options, key))
        return fail("unknown option '%.100s' for kind %s", key, rules->name);
    if (same(key, "limit") && same(value, "none"))
        return true;
    if (!case_set(&file->options, key, value))
        return false;
    /* The library would take 0 for the default, which is not what the formulas say. */
    return !listed(" scale alpha limit groups keep_groups align capacity ", key) ||
           strtof(value, NULL) != 0 ||
           fail("%s: 0 is not supported; leave it out for the default", key);
}

static bool check_needed(const case_file *file, const char *list, bool tensors) {
    text names = {0};
    append(&names, "%s", list);
    for (char *rest = names.chars; rest;) {
        const char *name = strsep(&rest, " ");
        const moe_tensor tensor = set_find(&file->tensors, name);
        if (*name && (tensors ? !moe_present(&tensor) : !note(file, name)))
            return fail("kind %s needs the %s '%s'", case_kinds[file->kind].name,
                        tensors ? "tensor" : "option", name);
    }
    return true;
}

static bool parse_options(case_file *file) {
    file->options = (test_case){0};
    if (!is_case_file(&file->tensors) || !parse_kind(file))
        return false;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(file->tensors.metadata, key, value) {
        if (!parse_option(file, key, json_string_value(value)))
            return false;
    }
    return check_needed(file, case_kinds[file->kind].needed_options, false);
}

static bool check_name(const case_file *file, const char *name) {
    const kind_rules *rules = &case_kinds[file->kind];
    const char *answer = answer_name(name);
    if (answer && listed(rules->results, answer))
        return note(file, "tolerance") || fail("a case with answers needs the option 'tolerance'");
    return listed(rules->needed_inputs, name) || listed(rules->other_inputs, name) ||
           fail("unknown tensor '%.100s' for kind %s", name, rules->name);
}

/* The library takes some tensors in f32 alone. */
static bool widen(named_tensor *item) {
    moe_tensor wide = item->tensor;
    if (!listed(" weights dweights bias ", item->name) || moe_dtype_bytes(wide.dtype) != 2)
        return true;
    wide.dtype = MOE_F32;
    if (!try_memory(item->name, &wide))
        return false;
    copy_tensor(&wide, &item->tensor);
    free(item->tensor.mem.handle);
    item->tensor = wide;
    return true;
}

static bool prepare_inputs(case_file *file) {
    for (size_t i = 0; i < file->tensors.count; i++)
        if (!widen(&file->tensors.items[i]))
            return false;
    return check_needed(file, case_kinds[file->kind].needed_inputs, true);
}

bool case_file_parse(case_file *file) { return parse_options(file) && prepare_inputs(file); }

bool case_file_read(FILE *stream, uint64_t size, case_file *file) {
    safetensors_index index;
    bool ok = index_read(stream, size, &index);
    *file = (case_file){.tensors.metadata = json_incref(index.metadata)};
    ok = ok && parse_options(file);
    for (size_t i = 0; ok && i < index.count; i++)
        ok = check_name(file, index.tensors[i].name);
    ok = ok && safetensors_read(stream, &index, &file->tensors) && prepare_inputs(file);
    index_free(&index);
    if (!ok)
        case_file_free(file);
    return ok;
}

bool case_file_load(const char *path, case_file *file) {
    struct stat about;
    *file = (case_file){0};
    if (stat(path, &about) != 0)
        return fail("%s", strerror(errno));
    if (!S_ISREG(about.st_mode))
        return fail("not a regular file");
    FILE *stream = fopen(path, "rb");
    if (!stream)
        return fail("%s", strerror(errno));
    const bool ok = case_file_read(stream, (uint64_t)about.st_size, file);
    (void)fclose(stream);
    return ok;
}

void case_file_free(case_file *file) { set_free(&file->tensors); }

moe_tensor case_file_input(const case_file *file, const char *name) {
    const moe_tensor tensor = set_find(&file->tensors, name);
    return file->options.transposed && listed(" w1 w2 ", name) ? moe_transposed(tensor) : tensor;
}

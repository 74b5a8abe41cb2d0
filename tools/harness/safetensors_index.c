#include "safetensors_index.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors files are little-endian");

/* The format's limit. */
enum { MAX_HEADER_BYTES = 100000000 };

/* A JSON tree can take 100 times the memory of its text, so the header is parsed a member at a
 * time, and only a string may be longer than this. */
enum { MAX_TREE_BYTES = 1 << 20 };

/* Those of safetensors 0.8. */
static const stored_type types[] = {
    {"F32", 32, MOE_F32},         {"F16", 16, MOE_F16},     {"BF16", 16, MOE_BF16},
    {"I32", 32, MOE_I32},         {"I64", 64, MOE_I64},     {"U8", 8, MOE_U8},
    {"F64", 64, MOE_F32},         {"C64", 64, MOE_NONE},    {"BOOL", 8, MOE_NONE},
    {"I8", 8, MOE_NONE},          {"I16", 16, MOE_NONE},    {"U16", 16, MOE_NONE},
    {"U32", 32, MOE_NONE},        {"U64", 64, MOE_NONE},    {"F8_E4M3", 8, MOE_NONE},
    {"F8_E4M3FNUZ", 8, MOE_NONE}, {"F8_E5M2", 8, MOE_NONE}, {"F8_E5M2FNUZ", 8, MOE_NONE},
    {"F8_E8M0", 8, MOE_NONE},     {"F6_E2M3", 6, MOE_NONE}, {"F6_E3M2", 6, MOE_NONE},
    {"F4", 4, MOE_NONE},
};

const char *stored_name(int32_t dtype) {
    const stored_type *type = types;
    while (type->dtype != dtype)
        type++;
    return type->name;
}

bool read_bytes(FILE *file, void *to, size_t bytes) {
    return fread(to, 1, bytes, file) == bytes ||
           fail("%s", ferror(file) ? strerror(errno) : "truncated while it was read");
}

static bool no_memory(void) { return fail("the header is too large for the host's memory"); }

/* ---- JSON, a member at a time ---- */

typedef struct parser {
    const char *chars; /* with a 0 after them */
    size_t at, length;
    safetensors_index *index;
} parser;

static char next_char(parser *from) {
    from->at += strspn(from->chars + from->at, " \t\r\n");
    return from->chars[from->at];
}

static bool take(parser *from, char wanted) {
    const bool found = next_char(from) == wanted;
    from->at += found;
    return found;
}

static bool invalid(const parser *from, const char *cause) {
    return fail("the header is not valid JSON: %s, at byte %zu", cause, from->at);
}

static json_t *take_value(parser *from) {
    const size_t limit = next_char(from) == '"' ? MAX_HEADER_BYTES : MAX_TREE_BYTES;
    const size_t rest = from->length - from->at;
    json_error_t error;
    json_t *value = json_loadb(
        from->chars + from->at, rest < limit ? rest : limit,
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
    if (!value && !*error.text) {
        no_memory();
        return NULL;
    }
    from->at += (size_t)error.position;
    if (!value)
        invalid(from, (size_t)error.position >= limit ? "a value of over 1 MiB" : error.text);
    return value;
}

/* A string that holds a 0 is left as it is spelled, so that it cannot pass for its first part. */
static json_t *take_string(parser *from, const char *what) {
    if (next_char(from) != '"') {
        fail("%s is not a string, at byte %zu of the header", what, from->at);
        return NULL;
    }
    const size_t start = from->at + 1;
    json_t *string = take_value(from);
    if (string && strlen(json_string_value(string)) < json_string_length(string))
        json_string_setn(string, from->chars + start, from->at - 1 - start);
    return string;
}

/* `member` takes the value that follows its key. */
static bool take_object(parser *from, const char *what, bool (*member)(parser *, const char *key)) {
    if (!take(from, '{'))
        return fail("%s is not an object", what);
    if (take(from, '}'))
        return true;
    bool ok = true;
    do {
        json_t *key = take_string(from, "a key");
        ok = key && (take(from, ':') || invalid(from, "':' expected")) &&
             member(from, json_string_value(key));
        json_decref(key);
    } while (ok && take(from, ','));
    return ok && (take(from, '}') || invalid(from, "'}' expected"));
}

/* ---- The members ---- */

static bool take_note(parser *from, const char *key) {
    if (json_object_get(from->index->metadata, key))
        return fail("duplicate metadata '%.100s'", key);
    json_t *value = take_string(from, "its value");
    if (!value)
        return fail("metadata '%.100s': %s", key, failure());
    return json_object_set_new(from->index->metadata, key, value) == 0 || no_memory();
}

static bool take_metadata(parser *from) {
    if (from->index->metadata)
        return fail("duplicate __metadata__");
    from->index->metadata = json_object();
    if (next_char(from) != 'n')
        return take_object(from, "__metadata__", take_note);
    return take_value(from) != NULL; /* null, which needs no freeing */
}

static bool parse_shape(const json_t *shape, stored_tensor *tensor, int64_t *bits) {
    if (!json_is_array(shape))
        return fail("its shape is not a list");
    tensor->axes = json_array_size(shape);
    *bits = tensor->type->bits;
    for (size_t axis = 0; axis < tensor->axes; axis++) {
        const json_t *length = json_array_get(shape, axis);
        if (!json_is_integer(length) || json_integer_value(length) < 0)
            return fail("its shape holds something other than a count");
        if (axis < COUNT_OF(tensor->shape))
            tensor->shape[axis] = json_integer_value(length);
        if (__builtin_mul_overflow(*bits, json_integer_value(length), bits))
            *bits = -8; /* and stays negative, unless a later axis is empty */
    }
    return *bits >= 0 || fail("its shape is too large");
}

static bool parse_tensor(json_t *description, stored_tensor *tensor) {
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_error_t error;
    if (json_unpack_ex(description, &error, 0, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape",
                       &shape, "data_offsets", &tensor->begin, &tensor->end))
        return fail("expected a dtype, a shape and two data_offsets (%s)", error.text);
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (same(dtype, types[i].name))
            tensor->type = &types[i];
    if (!tensor->type)
        return fail("dtype '%.40s' is not one of safetensors 0.8", dtype);
    int64_t bits = 0;
    if (!parse_shape(shape, tensor, &bits))
        return false;
    if (bits % 8)
        return fail("its %" PRId64 " bits do not fill whole bytes", bits);
    if (tensor->begin < 0 || tensor->end < tensor->begin || tensor->end - tensor->begin != bits / 8)
        return fail("its shape needs %" PRId64 " bytes, but its data_offsets are [%lld,%lld]",
                    bits / 8, tensor->begin, tensor->end);
    return true;
}

static bool add_tensor(safetensors_index *index, const char *name, stored_tensor tensor) {
    if (index->count == index->capacity) {
        index->capacity = 2 * index->capacity + 16;
        stored_tensor *more = reallocarray(index->tensors, index->capacity, sizeof *more);
        if (!more)
            return no_memory();
        index->tensors = more;
    }
    tensor.name = strdup(name);
    index->tensors[index->count++] = tensor;
    return tensor.name || no_memory();
}

static bool take_member(parser *from, const char *key) {
    if (same(key, "__metadata__"))
        return take_metadata(from);
    stored_tensor tensor = {0};
    json_t *description = take_value(from);
    const bool parsed = description && parse_tensor(description, &tensor);
    json_decref(description);
    return parsed ? add_tensor(from->index, key, tensor)
                  : fail("tensor '%.100s': %s", key, failure());
}

/* ---- The whole ---- */

static int by_name(const void *left, const void *right) {
    return strcmp(((const stored_tensor *)left)->name, ((const stored_tensor *)right)->name);
}

static int by_position(const void *left, const void *right) {
    const stored_tensor *a = left;
    const stored_tensor *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static void sort_tensors(safetensors_index *index, int (*order)(const void *, const void *)) {
    if (index->tensors)
        qsort(index->tensors, index->count, sizeof *index->tensors, order);
}

static bool check_names(safetensors_index *index) {
    sort_tensors(index, by_name);
    for (size_t i = 1; i < index->count; i++)
        if (same(index->tensors[i - 1].name, index->tensors[i].name))
            return fail("duplicate tensor '%.100s'", index->tensors[i].name);
    return true;
}

static bool check_coverage(safetensors_index *index, uint64_t data_bytes) {
    sort_tensors(index, by_position);
    json_int_t end = 0;
    for (size_t i = 0; i < index->count; end = index->tensors[i++].end) {
        const stored_tensor *each = &index->tensors[i];
        if ((uint64_t)each->end > data_bytes)
            return fail("truncated: tensor '%.100s' ends at byte %lld of %" PRIu64 " bytes of data",
                        each->name, each->end, data_bytes);
        if (each->begin != end)
            return fail("tensor '%.100s' %s", each->name,
                        each->begin < end ? "overlaps the one before it" : "follows a gap");
    }
    return (uint64_t)end == data_bytes ||
           fail("%" PRIu64 " bytes follow the last tensor", data_bytes - (uint64_t)end);
}

static bool read_header(FILE *file, size_t length, safetensors_index *index) {
    char *chars = calloc(length + 1, 1);
    parser from = {chars, 0, length, index};
    const bool ok = chars ? read_bytes(file, chars, length) &&
                                take_object(&from, "the header", take_member) &&
                                ((!next_char(&from) && from.at == length) ||
                                 invalid(&from, "something follows its end"))
                          : no_memory();
    free(chars);
    return ok;
}

bool index_read(FILE *file, uint64_t size, safetensors_index *index) {
    uint64_t length = 0;
    *index = (safetensors_index){0};
    if (size < sizeof length)
        return fail("truncated, or not a safetensors file: it has only %" PRIu64 " bytes", size);
    if (!read_bytes(file, &length, sizeof length))
        return false;
    if (length > MAX_HEADER_BYTES)
        return fail("not a safetensors file: it claims a header of %" PRIu64
                    " bytes, and the limit is %d",
                    length, MAX_HEADER_BYTES);
    if (length > size - sizeof length)
        return fail("truncated: the header needs %" PRIu64 " bytes, but the file has %" PRIu64,
                    length, size);
    index->data_start = sizeof length + length;
    if (read_header(file, length, index) && check_names(index) &&
        check_coverage(index, size - index->data_start))
        return true;
    index_free(index);
    return false;
}

void index_free(safetensors_index *index) {
    for (size_t i = 0; i < index->count; i++)
        free(index->tensors[i].name);
    free(index->tensors);
    json_decref(index->metadata);
    *index = (safetensors_index){0};
}

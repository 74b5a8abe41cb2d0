#include "safetensors.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors files are little-endian");

/* The format's limit, and ours for the part that is not padding: a JSON tree can take 100 times the
 * memory of its text. */
enum { MAX_HEADER_BYTES = 100000000, MAX_JSON_BYTES = 4 << 20 };

static const char *const dtype_names[MOE_DTYPE_COUNT] = {"",    "F32", "F16", "BF16",
                                                         "I32", "I64", "U8"};

typedef struct entry {
    const char *name;
    moe_tensor tensor;
    bool doubles; /* in the file; the tensor is f32 */
    json_int_t begin, end;
} entry;

static bool parse_shape(const json_t *shape, moe_tensor *tensor) {
    if (!json_is_array(shape))
        return fail("its shape is not a list");
    if (json_array_size(shape) < 1 || json_array_size(shape) > 3)
        return fail("it has %zu axes, and only 1 to 3 are supported", json_array_size(shape));
    tensor->rank = (int32_t)json_array_size(shape);
    double bound = moe_dtype_bytes(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++) {
        const json_t *length = json_array_get(shape, (size_t)axis);
        tensor->shape[axis] = json_integer_value(length);
        if (!json_is_integer(length) || tensor->shape[axis] < 0)
            return fail("its shape holds something other than a count");
        bound *= (double)larger(tensor->shape[axis], 1);
    }
    return bound < 0x1p60 || fail("its shape is too large");
}

static bool parse_entry(json_t *description, entry *found) {
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_error_t error;
    if (json_unpack_ex(description, &error, 0, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape",
                       &shape, "data_offsets", &found->begin, &found->end))
        return fail("expected a dtype, a shape and two data_offsets (%s)", error.text);
    found->doubles = same(dtype, "F64");
    for (int32_t i = 1; i < MOE_DTYPE_COUNT; i++)
        if (same(found->doubles ? "F32" : dtype, dtype_names[i]))
            found->tensor.dtype = i;
    if (!moe_present(&found->tensor))
        return fail("dtype '%.40s' is not one of F64, F32, F16, BF16, I32, I64 and U8", dtype);
    if (!parse_shape(shape, &found->tensor))
        return false;
    const int64_t bytes =
        moe_elements(&found->tensor) * (found->doubles ? 8 : moe_dtype_bytes(found->tensor.dtype));
    if (found->begin < 0 || found->end < found->begin || found->end - found->begin != bytes)
        return fail("its shape needs %" PRId64 " bytes, but its data_offsets are [%lld,%lld]",
                    bytes, found->begin, found->end);
    return true;
}

static int by_position(const void *left, const void *right) {
    const entry *a = left;
    const entry *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

/* The format wants the tensors to cover the data exactly. */
static bool check_coverage(const entry *entries, size_t count, uint64_t data_bytes) {
    json_int_t end = 0;
    for (const entry *each = entries; each < entries + count; end = each++->end) {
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

static bool read_bytes(FILE *file, void *to, size_t bytes) {
    return fread(to, 1, bytes, file) == bytes ||
           fail("%s", ferror(file) ? strerror(errno) : "truncated while it was read");
}

static bool read_entry(FILE *file, const entry *which, tensor_set *set) {
    void *data = set_add(set, which->name, which->tensor)->mem.handle;
    if (!which->doubles)
        return read_bytes(file, data, (size_t)(which->end - which->begin));
    for (int64_t i = 0; i < moe_elements(&which->tensor); i++) {
        double value = 0;
        if (!read_bytes(file, &value, sizeof value))
            return false;
        ((float *)data)[i] = (float)value;
    }
    return true;
}

static bool read_metadata(json_t *metadata, tensor_set *set) {
    if (!metadata || json_is_null(metadata))
        return true;
    if (!json_is_object(metadata))
        return fail("__metadata__ is not an object");
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value))
            return fail("metadata '%.100s' is not a string", key);
    }
    set->metadata = json_incref(metadata);
    return true;
}

static bool read_tensors(FILE *file, json_t *header, uint64_t data_bytes, tensor_set *set) {
    entry *entries = allocate(json_object_size(header), sizeof *entries);
    size_t count = 0;
    bool ok = true;
    const char *name = NULL;
    json_t *description = NULL;
    json_object_foreach(header, name, description) {
        if (!ok || same(name, "__metadata__"))
            continue;
        entries[count].name = name;
        ok = parse_entry(description, &entries[count++]) ||
             fail("tensor '%.100s': %s", name, failure());
    }
    qsort(entries, count, sizeof *entries, by_position);
    ok = ok && check_coverage(entries, count, data_bytes);
    for (const entry *each = entries; ok && each < entries + count; each++)
        ok = read_entry(file, each, set);
    free(entries);
    return ok;
}

static json_t *read_header(FILE *file, size_t length) {
    char *chars = allocate(length, 1);
    const bool read = read_bytes(file, chars, length);
    while (length > 0 && chars[length - 1] == ' ')
        length--;
    json_t *header = NULL;
    json_error_t error;
    if (read && length > MAX_JSON_BYTES)
        fail("the header has %zu bytes of JSON, and the limit is %d", length, MAX_JSON_BYTES);
    else if (read &&
             !(header = json_loadb(chars, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error)))
        fail("the header is not valid JSON: %s, at byte %d", error.text, error.position);
    free(chars);
    return header;
}

bool safetensors_read(FILE *file, uint64_t size, set_filter wanted, tensor_set *set) {
    uint64_t length = 0;
    *set = (tensor_set){0};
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
    json_t *header = read_header(file, length);
    const bool ok = header && (json_is_object(header) || fail("the header is not an object")) &&
                    read_metadata(json_object_get(header, "__metadata__"), set) &&
                    (!wanted || wanted(set)) &&
                    read_tensors(file, header, size - sizeof length - length, set);
    json_decref(header);
    if (!ok)
        set_free(set);
    return ok;
}

bool safetensors_load(const char *path, set_filter wanted, tensor_set *set) {
    struct stat about;
    *set = (tensor_set){0};
    if (stat(path, &about) != 0)
        return fail("%s", strerror(errno));
    if (!S_ISREG(about.st_mode))
        return fail("not a regular file");
    FILE *file = fopen(path, "rb");
    if (!file)
        return fail("%s", strerror(errno));
    const bool ok = safetensors_read(file, (uint64_t)about.st_size, wanted, set);
    (void)fclose(file);
    return ok;
}

/* Wider elements go first, so that every tensor is aligned for a reader that maps the file. */
#define FOR_TENSORS_IN_FILE_ORDER(each, set)                                                       \
    for (int width = 8; width > 0; width /= 2)                                                     \
        for (size_t each = 0; (each) < (set)->count; (each)++)                                     \
            if (moe_dtype_bytes((set)->items[each].tensor.dtype) == width)

static char *header_text(const tensor_set *set) {
    json_t *header = json_pack("{s:O*}", "__metadata__", set->metadata);
    json_int_t end = 0;
    FOR_TENSORS_IN_FILE_ORDER(i, set) {
        const moe_tensor *tensor = &set->items[i].tensor;
        const json_int_t begin = end;
        end += extent_bytes(tensor);
        json_t *shape = json_array();
        for (int axis = 0; axis < tensor->rank; axis++)
            json_array_append_new(shape, json_integer(tensor->shape[axis]));
        json_object_set_new(header, set->items[i].name,
                            json_pack("{s:s, s:o, s:[II]}", "dtype", dtype_names[tensor->dtype],
                                      "shape", shape, "data_offsets", begin, end));
    }
    char *chars = json_dumps(header, JSON_COMPACT);
    json_decref(header);
    return chars;
}

static bool write_file(FILE *file, const tensor_set *set) {
    char *header = header_text(set);
    const uint64_t length = header ? (uint64_t)round_up((int64_t)strlen(header), 8) : 0;
    bool ok = header && fwrite(&length, sizeof length, 1, file) == 1 &&
              fprintf(file, "%-*s", (int)length, header) > 0;
    free(header);
    FOR_TENSORS_IN_FILE_ORDER(i, set) {
        const size_t bytes = (size_t)extent_bytes(&set->items[i].tensor);
        ok = ok && fwrite(set->items[i].tensor.mem.handle, 1, bytes, file) == bytes;
    }
    return ok && fflush(file) == 0 && fsync(fileno(file)) == 0;
}

bool safetensors_save(const char *path, const tensor_set *set) {
    struct stat about;
    char resolved[PATH_MAX];
    const bool exists = stat(path, &about) == 0;
    if (exists && !S_ISREG(about.st_mode))
        return fail("cannot write %s: not a regular file", path);
    const char *target = exists && realpath(path, resolved) ? resolved : path;
    text draft = {0};
    append(&draft, "%s.%d-%d.partial", target, getpid(), gettid());
    FILE *file = fopen(draft.chars, "wbx");
    bool ok = file && (!exists || fchmod(fileno(file), about.st_mode & ACCESSPERMS) == 0) &&
              write_file(file, set);
    ok = file && fclose(file) == 0 && ok && rename(draft.chars, target) == 0;
    if (!ok)
        fail("cannot write %s: %s", path, strerror(errno));
    if (!ok && file)
        (void)remove(draft.chars);
    return ok;
}

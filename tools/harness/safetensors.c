#include "safetensors.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Reading ---- */

static bool has_supported_rank(const stored_tensor *stored) {
    return stored->axes >= 1 && stored->axes <= COUNT_OF(stored->shape);
}

static bool is_narrowed(const stored_tensor *stored) {
    return stored->type->bits != 8 * moe_dtype_bytes(stored->type->dtype);
}

static bool make_room(const stored_tensor *stored, tensor_set *set) {
    if (stored->type->dtype == MOE_NONE)
        return fail("tensor '%.100s' has dtype %s, and an operation takes only F64, F32, F16, "
                    "BF16, I32, I64 or U8",
                    stored->name, stored->type->name);
    if (!has_supported_rank(stored))
        return fail("tensor '%.100s' has %zu axes, and an operation takes only 1 to 3",
                    stored->name, stored->axes);
    moe_tensor like = {.dtype = stored->type->dtype, .rank = (int32_t)stored->axes};
    double bound = moe_dtype_bytes(like.dtype); /* an empty tensor has strides too */
    for (int axis = 0; axis < like.rank; axis++) {
        like.shape[axis] = stored->shape[axis];
        bound *= (double)larger(like.shape[axis], 1);
    }
    return bound < 0x1p60 ? set_try_add(set, stored->name, like) != NULL
                          : fail("tensor '%.100s': its shape is too large", stored->name);
}

/* The system lends more memory than it has, and then kills the program that uses it. */
static bool check_total(const tensor_set *set) {
    const int64_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t bytes = 0;
    for (size_t i = 0; i < set->count; i++)
        bytes += extent_bytes(&set->items[i].tensor);
    return bytes <= host_bytes || fail("too large for the host's memory: the tensors need %" PRId64
                                       " of its %" PRId64 " bytes",
                                       bytes, host_bytes);
}

static bool read_doubles(FILE *file, float *to, int64_t count) {
    double values[512];
    for (int64_t done = 0; done < count;) {
        const int64_t part = smaller(count - done, COUNT_OF(values));
        if (!read_bytes(file, values, (size_t)part * sizeof *values))
            return false;
        for (int64_t i = 0; i < part; i++)
            to[done++] = (float)values[i];
    }
    return true;
}

static bool read_data(FILE *file, uint64_t data_start, const stored_tensor *stored, moe_tensor to) {
    if (fseeko(file, (off_t)data_start + stored->begin, SEEK_SET) != 0)
        return fail("%s", strerror(errno));
    return is_narrowed(stored) ? read_doubles(file, to.mem.handle, moe_elements(&to))
                               : read_bytes(file, to.mem.handle, (size_t)extent_bytes(&to));
}

bool safetensors_read(FILE *file, const safetensors_index *index, tensor_set *set) {
    bool ok = true;
    for (size_t i = 0; ok && i < index->count; i++)
        ok = make_room(&index->tensors[i], set);
    ok = ok && check_total(set);
    for (size_t i = 0; ok && i < index->count; i++)
        ok = read_data(file, index->data_start, &index->tensors[i], set->items[i].tensor);
    return ok;
}

/* ---- Writing ---- */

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
                            json_pack("{s:s, s:o, s:[II]}", "dtype", stored_name(tensor->dtype),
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

#include "tensor_set.h"

#include <inttypes.h>
#include <stdlib.h>

static const moe_tensor *adopt(tensor_set *set, const char *name, moe_tensor tensor) {
    if (set->count == set->capacity) {
        set->capacity = 2 * set->capacity + 16;
        named_tensor *more = allocate(set->capacity, sizeof *more);
        for (size_t i = 0; i < set->count; i++)
            more[i] = set->items[i];
        free(set->items);
        set->items = more;
    }
    set->items[set->count] = (named_tensor){duplicate(name), tensor};
    return &set->items[set->count++].tensor;
}

const moe_tensor *set_add(tensor_set *set, const char *name, moe_tensor like) {
    return adopt(set, name, with_memory(dense_like(like)));
}

bool try_memory(const char *name, moe_tensor *tensor) {
    const int64_t bytes = extent_bytes(tensor);
    tensor->mem = moe_pointer(calloc((size_t)larger(bytes, 1), 1));
    return tensor->mem.handle ||
           fail("too large for the host's memory: tensor '%.100s' needs %" PRId64 " bytes", name,
                bytes);
}

const moe_tensor *set_try_add(tensor_set *set, const char *name, moe_tensor like) {
    moe_tensor dense = dense_like(like);
    return try_memory(name, &dense) ? adopt(set, name, dense) : NULL;
}

moe_tensor set_find(const tensor_set *set, const char *name) {
    for (size_t i = 0; i < set->count; i++)
        if (same(set->items[i].name, name))
            return set->items[i].tensor;
    return (moe_tensor){0};
}

void set_note(tensor_set *set, const char *key, const char *value) {
    if (!set->metadata)
        set->metadata = json_object();
    json_object_set_new(set->metadata, key, json_string(value));
}

void set_free(tensor_set *set) {
    for (size_t i = 0; i < set->count; i++) {
        free(set->items[i].name);
        free(set->items[i].tensor.mem.handle);
    }
    free(set->items);
    json_decref(set->metadata);
    *set = (tensor_set){0};
}

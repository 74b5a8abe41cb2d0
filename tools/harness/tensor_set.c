#include "tensor_set.h"

#include <stdlib.h>

const moe_tensor *set_add(tensor_set *set, const char *name, moe_tensor like) {
    if (set->count == set->capacity) {
        set->capacity = 2 * set->capacity + 16;
        named_tensor *more = allocate(set->capacity, sizeof *more);
        for (size_t i = 0; i < set->count; i++)
            more[i] = set->items[i];
        free(set->items);
        set->items = more;
    }
    set->items[set->count] = (named_tensor){duplicate(name), with_memory(dense_like(like))};
    return &set->items[set->count++].tensor;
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

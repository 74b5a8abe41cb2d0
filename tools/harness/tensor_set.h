/* Tensors on the host by name, with notes. */
#ifndef HARNESS_TENSOR_SET_H
#define HARNESS_TENSOR_SET_H

#include "host.h"

#include <jansson.h>

typedef struct named_tensor {
    char *name;
    moe_tensor tensor; /* contiguous, on the host, and owned by the set */
} named_tensor;

/* Start with {0}. */
typedef struct tensor_set {
    named_tensor *items;
    size_t count, capacity;
    json_t *metadata; /* an object of strings, or NULL */
} tensor_set;

/* Adds zeros of this shape and dtype. The pointer holds until the next tensor is added. */
const moe_tensor *set_add(tensor_set *set, const char *name, moe_tensor like);
/* Likewise, for a size that a file dictates: without the memory it fails, and returns NULL. */
const moe_tensor *set_try_add(tensor_set *set, const char *name, moe_tensor like);
/* with_memory, but it fails in the same way. */
bool try_memory(const char *name, moe_tensor *tensor);
/* An absent tensor if there is none. */
moe_tensor set_find(const tensor_set *set, const char *name);
void set_note(tensor_set *set, const char *key, const char *value);
void set_free(tensor_set *set);

#endif

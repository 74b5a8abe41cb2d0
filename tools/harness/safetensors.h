/* Reads and writes safetensors files: an 8-byte length, a JSON header, and the tensors' bytes. */
#ifndef HARNESS_SAFETENSORS_H
#define HARNESS_SAFETENSORS_H

#include "host.h"

#include <jansson.h>
#include <stdio.h>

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
/* An absent tensor if there is none. */
moe_tensor set_find(const tensor_set *set, const char *name);
void set_note(tensor_set *set, const char *key, const char *value);
void set_free(tensor_set *set);

/* The whole header is checked against the size before any tensor is allocated. On failure the set
 * is left empty. */
bool safetensors_read(FILE *file, uint64_t size, tensor_set *set);
bool safetensors_load(const char *path, tensor_set *set);

/* Replaces the file in one step, or leaves it as it was. */
bool safetensors_save(const char *path, const tensor_set *set);

#endif

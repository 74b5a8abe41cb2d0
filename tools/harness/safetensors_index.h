/* The start of a safetensors file: an 8-byte length, and a JSON header that lists the tensors. */
#ifndef HARNESS_SAFETENSORS_INDEX_H
#define HARNESS_SAFETENSORS_INDEX_H

#include "host.h"

#include <jansson.h>
#include <stdio.h>

typedef struct stored_type {
    const char *name;
    int bits;
    int32_t dtype; /* that it is read as, or MOE_NONE */
} stored_type;

/* The format's name for a moe_dtype. */
const char *stored_name(int32_t dtype);

typedef struct stored_tensor {
    char *name;
    const stored_type *type;
    size_t axes;
    int64_t shape[3];      /* the first three */
    json_int_t begin, end; /* bytes, from the end of the header */
} stored_tensor;

typedef struct safetensors_index {
    json_t *metadata;       /* an object of strings, or NULL */
    stored_tensor *tensors; /* in the order of their data */
    size_t count, capacity;
    uint64_t data_start;
} safetensors_index;

/* Reads the header of a file of `size` bytes, and checks that its tensors fill the rest exactly. On
 * failure the index is left empty. */
bool index_read(FILE *file, uint64_t size, safetensors_index *index);
void index_free(safetensors_index *index);

/* All of them, or a failure. */
bool read_bytes(FILE *file, void *to, size_t bytes);

#endif

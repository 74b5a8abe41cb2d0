/* Reads and writes safetensors files: an 8-byte length, a JSON header, and the tensors' bytes. */
#ifndef HARNESS_SAFETENSORS_H
#define HARNESS_SAFETENSORS_H

#include "tensor_set.h"

#include <stdio.h>

/* Sees a set that has its metadata alone, and fails if the tensors are not worth reading. */
typedef bool (*set_filter)(const tensor_set *set);

/* The whole header is checked against the size before any tensor is allocated. On failure the set
 * is left empty. `wanted` may be NULL. */
bool safetensors_read(FILE *file, uint64_t size, set_filter wanted, tensor_set *set);
bool safetensors_load(const char *path, set_filter wanted, tensor_set *set);

/* Replaces the file in one step, or leaves it as it was. It keeps its permissions, and links to it.
 */
bool safetensors_save(const char *path, const tensor_set *set);

#endif

/* Reads and writes the tensors of a safetensors file. */
#ifndef HARNESS_SAFETENSORS_H
#define HARNESS_SAFETENSORS_H

#include "safetensors_index.h"
#include "tensor_set.h"

/* Fills a set that has no tensors. Each must have a dtype and rank that a moe_tensor can, but that
 * F64 is read as f32. All have their memory before any is read. */
bool safetensors_read(FILE *file, const safetensors_index *index, tensor_set *set);

/* Replaces the file in one step, or leaves it as it was. It keeps its permissions, and links to it.
 */
bool safetensors_save(const char *path, const tensor_set *set);

#endif

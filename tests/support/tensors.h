/* Tensors for tests. Each has device memory between guard bytes, and a copy on the host that the
 * functions here read and write. A new one holds poison: NaN, or a huge integer. Tensors, like
 * everything else here, last until the test ends. */
#ifndef MOE_TEST_TENSORS_H
#define MOE_TEST_TENSORS_H

#include <moe/moe.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
/* The arguments `values, count`. */
#define LIST(...) (const double[]){__VA_ARGS__}, COUNT(((const double[]){__VA_ARGS__}))

extern moe_device *device;

/* Frees the last test's memory, and restarts the random numbers. */
void reset_tensors(void);
/* Zeroed host memory. */
void *temporary(size_t bytes);
/* Device memory with no guards and no copy on the host. */
moe_mem device_memory(int64_t bytes);
/* Later tensors of this test start one element past an aligned address. */
void misalign_tensors(void);

moe_tensor vector(int32_t dtype, int64_t length);
moe_tensor matrix(int32_t dtype, int64_t rows, int64_t columns);
moe_tensor matrices(int32_t dtype, int64_t count, int64_t rows, int64_t columns);
/* A new tensor with the same shape and strides. An absent one stays absent. */
moe_tensor like(moe_tensor tensor, int32_t dtype);
/* All of a plan's maps. With one axis of ids, `tokens` gives the length of slot_offsets. */
moe_maps new_maps(moe_tensor ids, int64_t tokens, int64_t experts, int64_t rows);

/* Views: part of the first axis, and the start of the last. */
moe_tensor slice(moe_tensor tensor, int64_t begin, int64_t count);
moe_tensor narrowed(moe_tensor tensor, int64_t columns);

/* `at` counts elements in row-major order, whatever the strides. */
double get(moe_tensor tensor, int64_t at);
void set(moe_tensor tensor, int64_t at, double value);
/* Every element; NULL for an absent tensor. */
double *values_of(moe_tensor tensor);

/* The values share the elements equally: one for all, one for each row, or one each. */
moe_tensor fill(moe_tensor tensor, const double *values, int64_t count);
#define FILL(tensor, ...) fill(tensor, LIST(__VA_ARGS__))
#define VECTOR(dtype, ...) FILL(vector(dtype, COUNT(((const double[]){__VA_ARGS__}))), __VA_ARGS__)

void seed_random(uint64_t seed);
int64_t random_below(int64_t limit);
/* Uniform, with mean 0 and this standard deviation. */
moe_tensor randomize(moe_tensor tensor, double deviation);
/* Uniform over low..high. */
moe_tensor randomize_ints(moe_tensor tensor, int64_t low, int64_t high);

/* The allocation behind a tensor, guards included. */
typedef struct buffer {
    moe_mem device;
    unsigned char *host;
    size_t bytes;
} buffer;

buffer buffer_of(moe_tensor tensor);
/* Where an element lies in its buffer. */
size_t byte_offset(moe_tensor tensor, int64_t at);
void upload(moe_tensor tensor);
void download(moe_tensor tensor);

#endif

/* A walk takes a call through its recipes down to kernels. moe_query and moe_run make the same
 * walk, which lists the kernels. moe_run then launches the list, so a call that fails enqueues
 * nothing. */
#ifndef MOE_CORE_WALK_H
#define MOE_CORE_WALK_H

#include "device.h"

/* Also what backend.h promises of scratch. */
enum { WORKSPACE_ALIGNMENT = 256 };

typedef struct moe_walk {
    moe_device *device;
    const moe_exec *exec;
    struct moe_runs *runs; /* lists the kernels; may be NULL */
    bool launching;        /* each kernel as soon as it is chosen */
    moe_status status;     /* after a failure, later steps do nothing */
    moe_mem workspace;     /* aligned */
    uint64_t used; /* a stack: a step gives back what it took, and a recipe may do so sooner */
    uint64_t peak;
} moe_walk;

/* Checks one step of a recipe and runs it. `args` may be changed. */
void walk_step(moe_walk *walk, moe_any_args *args);

/* Two steps. The second rides in the kernel of the first, if the backend can do that. */
void walk_together(moe_walk *walk, moe_any_args *first, moe_any_args *second);

/* Initialises a moe_any_args. */
#define ARGS(member, code, ...)                                                                    \
    {                                                                                              \
        .member = {.op = {sizeof(moe_##member##_args), code}, __VA_ARGS__ }                        \
    }

#define STEP(walk, member, code, ...)                                                              \
    do {                                                                                           \
        moe_any_args step;                                                                         \
        step.member = (moe_##member##_args){.op = {sizeof step.member, code}, __VA_ARGS__};        \
        walk_step(walk, &step);                                                                    \
    } while (0)

/* The bytes from `mem` to the next multiple of a power of two. A buffer's own start is aligned. */
static inline uint64_t gap_to_alignment(const moe_device *device, moe_mem mem, uint64_t alignment) {
    return -(device->backend->buffers ? mem.offset : (uintptr_t)moe_address(mem)) & (alignment - 1);
}

/* The elements from the first of a tensor that has any to its last, gaps included. */
static inline int64_t span_of(const moe_tensor *tensor) {
    int64_t span = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        span += (tensor->shape[axis] - 1) * tensor->stride[axis];
    return span;
}

/* Where a walk starts in a block that has WORKSPACE_ALIGNMENT bytes to spare. */
static inline moe_mem aligned_workspace(const moe_device *device, moe_mem block) {
    block.offset += gap_to_alignment(device, block, WORKSPACE_ALIGNMENT);
    return block;
}

/* Workspace that lasts until the current step ends. */
moe_mem walk_take(moe_walk *walk, uint64_t bytes);

static inline moe_tensor walk_vector(moe_walk *walk, int32_t dtype, int64_t length) {
    return moe_vector(walk_take(walk, (uint64_t)length * moe_dtype_bytes(dtype)), dtype, length);
}

static inline moe_tensor walk_matrix(moe_walk *walk, int32_t dtype, int64_t rows, int64_t columns) {
    return moe_matrix(walk_vector(walk, dtype, rows * columns).mem, dtype, rows, columns);
}

/* Rows that products and combines pass between them. Each starts on a cache line, or if it is
 * shorter, on the 16 bytes that tensor cores need. */
static inline moe_tensor walk_rows(moe_walk *walk, int32_t dtype, int64_t rows, int64_t columns) {
    const int64_t vector = dtype == MOE_F32 ? 4 : 8, line = 8 * vector; /* 16 and 128 bytes */
    const int64_t unit = columns < line ? vector : line;
    moe_tensor matrix = walk_matrix(walk, dtype, rows, (columns + unit - 1) / unit * unit);
    matrix.shape[1] = columns;
    return matrix;
}

#endif

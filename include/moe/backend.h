/* The plugin interface. A backend called NAME is a shared library moe_backend_NAME.so that exports
 * moe_backend_v1 and does not link libmoe.
 *
 * Core checks every call before a kernel sees it, and brings it to one form:
 *   - The argument struct has its full size, and defaults are filled in: scale, alpha, groups,
 *     keep_groups and align hold their real values, and no limit is INFINITY.
 *   - The weights and biases of products have their expert axis, even without offsets.
 *   - A stride along an axis of one element is what a contiguous tensor would have. A weight's
 *     stride[2] is 1, or else its stride[1] is.
 *   - Counts of tokens, slots and rows, and every width, fit in an int32_t. Addresses do not.
 *   - At least one output has elements. Any other tensor may be empty, with null memory.
 * What lies in device memory is not checked: kernels treat every index as ops.h says. */
#ifndef MOE_BACKEND_H
#define MOE_BACKEND_H

#include "moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A function that fails writes the cause here. */
typedef struct moe_error {
    char message[2048];
} moe_error;

typedef struct moe_launch {
    void *device; /* from open */
    void *stream;
    moe_mem scratch; /* as many bytes as accepts asked for, aligned to 256, holding anything */
    moe_error *error;
    const moe_op *rider; /* a second call to enqueue, if `carries` agreed to it; else NULL */
} moe_launch;

#define MOE_DECLINE INT64_C(-1)

typedef struct moe_kernel {
    const char *name;   /* "family.variant", unique in its slot */
    uint32_t args_size; /* sizeof the struct it was built with; core skips it for newer options */
    /* The scratch bytes that the call needs, or MOE_DECLINE. It is pure and reads no tensor. */
    int64_t (*accepts)(void *device, const moe_op *op);
    /* Enqueues the call, with no tensor allocated, no wait and no compiling. Threads may call it at
     * once. */
    moe_status (*run)(const moe_launch *launch, const moe_op *op);
} moe_kernel;

/* One operation's kernels, best first, ending in NULL. */
typedef const moe_kernel *const *moe_slot;

typedef struct moe_hardware {
    char name[256];
    uint64_t memory_bytes;
    int32_t device_count;
} moe_hardware;

/* The functions mean what their namesakes in moe.h do. Core never passes a size of 0. */
typedef struct moe_backend {
    uint32_t size;    /* sizeof(moe_backend) */
    uint32_t buffers; /* 1 if a moe_mem's handle is an opaque buffer, 0 if it is an address */

    moe_status (*open)(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                       moe_error *error);
    void (*close)(void *device);

    moe_status (*alloc)(void *device, uint64_t bytes, moe_mem *mem, moe_error *error);
    void (*free)(void *device, moe_mem mem);
    moe_status (*upload)(void *device, void *stream, moe_mem to, const void *from, uint64_t bytes,
                         moe_error *error);
    moe_status (*download)(void *device, void *stream, void *to, moe_mem from, uint64_t bytes,
                           moe_error *error);

    moe_status (*stream_create)(void *device, void **stream, moe_error *error);
    void (*stream_destroy)(void *device, void *stream);
    moe_status (*wait)(void *device, void *stream, moe_error *error);
    /* Whether finished work has raised the index fault. Clears it, and does not wait. */
    bool (*take_fault)(void *device, void *stream);

    moe_status (*event_record)(void *device, void *stream, void **event, moe_error *error);
    moe_status (*event_await)(void *device, void *stream, void *event, moe_error *error);
    moe_status (*event_seconds)(void *device, void *start, void *end, double *seconds,
                                moe_error *error);
    void (*event_destroy)(void *device, void *event);

    /* Indexed by moe_op_code. A NULL slot has no kernels. */
    const moe_slot *vtable;
    uint32_t slot_count;

    /* May be NULL. Whether `kernel`, which accepts `op`, can also do `rider` in the same run and
     * scratch. Core offers matmul_act the matmul that reads its `a` with the same offsets, and
     * matmul_wgrad a combine that is independent of it. `own` is the kernel that would run the
     * rider by itself, or NULL if a pin leaves none. */
    bool (*carries)(void *device, const moe_kernel *kernel, const moe_op *op, const moe_kernel *own,
                    const moe_op *rider);

    /* May be NULL. The size of the buffer that `mem` lies in, or a failure if kernels cannot read
     * it or, when it is to be `written`, write it. Core asks before it enqueues any step of a call.
     */
    moe_status (*measure)(void *device, moe_mem mem, bool written, uint64_t *bytes,
                          moe_error *error);

    /* May be NULL. Enqueues what this thread's kernels have held back, to start it all at once.
     * Core calls it after a call's last `run`, even one that failed, and may do so after any. */
    moe_status (*flush)(void *device, void *stream, moe_error *error);
} moe_backend;

MOE_API const moe_backend *moe_backend_v1(void);

#ifdef __cplusplus
}
#endif
#endif

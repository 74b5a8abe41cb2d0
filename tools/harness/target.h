/* A device that runs whole images: copy in, run, copy out. Threads may share one. */
#ifndef HARNESS_TARGET_H
#define HARNESS_TARGET_H

#include "call.h"

#include <pthread.h>

typedef struct target {
    moe_device *device;
    /* Each tensor gets an allocation of its exact size, so that a memory checker sees stray reads.
     * Otherwise all lie in one arena, with guards that show stray writes. */
    bool exact;
    moe_mem arena;
    uint64_t arena_bytes;
    pthread_mutex_t lock; /* a device has one fault word, so it runs one case at a time */
} target;

bool target_open(target *on, const char *spec, bool exact);
void target_close(target *on);

enum { MAX_STEPS = 48 };

/* The kernels that a call runs, in order. */
typedef struct steps {
    int count;
    struct step {
        const char *operation, *kernel;
    } list[MAX_STEPS];
} steps;

/* moe_query, which also lists the steps. */
moe_status query_steps(moe_device *device, const moe_op *op, const char *kernel, moe_choice *choice,
                       steps *found);

/* Appends "route:portable.warp plan:portable.scan". */
void append_steps(text *to, const steps *found);

/* Whether a kernel has this name or belongs to this family. */
bool kernel_matches(const char *kernel, const char *name);

/* Runs the call on `image`, in a workspace full of `poison`. Returns MOE_OK or MOE_INDEX_FAULT if
 * it ran, and otherwise leaves a message. */
moe_status target_run(target *on, const call *of, const char *kernel, char *image, int poison);

#endif

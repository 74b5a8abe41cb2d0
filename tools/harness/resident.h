/* A call whose tensors live on a device, and may be far too large to generate one element at a
 * time. Large inputs repeat a pool of normal numbers whose length is prime, so that no two rows are
 * alike. */
#ifndef HARNESS_RESIDENT_H
#define HARNESS_RESIDENT_H

#include "call.h"

typedef struct resident {
    moe_device *device;
    call *of;
    moe_any_args args; /* on the device */
    /* Each input on the host, or absent for one that was only streamed through. The experts of a
     * weight overlap there. */
    moe_tensor host[MAX_OPERANDS];
    bool owned[MAX_OPERANDS];
    bool is_copy; /* `of` is the original's, and nothing is on the host */
} resident;

/* With `lender`, the experts' weights and their gradients are that call's. Destroy it either way.
 */
bool resident_create(resident *made, moe_device *device, const test_case *spec,
                     const resident *lender);
/* The same call on the same data, in memory of its own. Destroy it before the original. */
bool resident_copy(resident *made, const resident *original);
void resident_destroy(resident *made);

/* The operand on the device. */
moe_tensor resident_tensor(const resident *on, const operand *which);

/* Gives back their first values to the outputs that the call adds to. */
bool resident_reset(const resident *on);

/* For a call that picks the experts: runs it, and puts what it picked into the call's plan. */
bool resident_learn_routing(resident *on, const moe_exec *exec);

/* A host copy of a device tensor, with the same strides. The caller frees its handle. */
bool download_tensor(moe_device *device, moe_tensor tensor, moe_tensor *copy);

#endif

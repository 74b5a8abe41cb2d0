/* Checks a call and brings it to the form that backend.h promises. */
#ifndef MOE_CORE_VALIDATE_H
#define MOE_CORE_VALIDATE_H

#include "device.h"

#include <moe/inspect.h>

enum { UNKNOWN = -1, LETTERS = 26 };

/* What the operands of a call have shown so far. Messages leave the operation's name to the
 * dispatcher. */
typedef struct call_facts {
    int64_t sizes[LETTERS];       /* by the letters of the signature, or UNKNOWN */
    const char *sources[LETTERS]; /* the operand that set each size */
    int32_t dtype;
    const char *dtype_source;
    bool writes; /* some output has elements */
} call_facts;

static inline int64_t size_of(const call_facts *facts, char letter) {
    return facts->sizes[letter - 'A'];
}

/* Whether a struct leaves its bytes from `begin` up to `end` at their default. */
static inline bool zero_from(const void *bytes, size_t begin, size_t end) {
    for (size_t at = begin; at < end; at++)
        if (((const char *)bytes)[at])
            return false;
    return true;
}

/* Records that `source` makes a size `value`, or fails if an earlier operand made it another. */
moe_status bind_size(call_facts *facts, char letter, int64_t value, const char *source);

/* Everything that the signature says: presence, dtypes, shapes and strides. */
moe_status check_operands(moe_any_args *args, call_facts *facts);

/* The memory of a tensor that only takes part in checks. */
extern int64_t stand_in_memory;

/* That each tensor with elements has memory, aligned to its element, and passes check_extent. */
moe_status check_memory(const moe_device *device, const moe_any_args *args);

/* That kernels can use this many bytes from `mem` on, where the backend can tell. */
moe_status check_extent(const moe_device *device, const char *name, moe_mem mem, uint64_t bytes,
                        bool written);

/* What is particular to each operation: options, their defaults, and relations between operands. */
moe_status check_rules(moe_any_args *args, call_facts *facts);

#endif

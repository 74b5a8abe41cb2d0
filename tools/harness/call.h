/* A case laid out as a call. Its tensors lie in one block of bytes, an image, with guards between
 * them: a tensor's mem.offset is its place there, and its handle is null. */
#ifndef HARNESS_CALL_H
#define HARNESS_CALL_H

#include "host.h"
#include "routing.h"

enum { GUARD_BYTES = 1024 };

typedef struct operand {
    const moe_operand *info;
    moe_tensor tensor;
    char axes[4]; /* letters of moe/ops.h; a product's in is H, and its out is I */
    bool read, written;
} operand;

typedef struct call {
    test_case spec;
    routing plan;
    moe_any_args args; /* with every tensor as in `operands` */
    operand operands[MAX_OPERANDS];
    int operand_count;
    int64_t image_bytes;
} call;

/* ids and tokens are as in routing_make. */
call *call_create(const test_case *spec, const int32_t *ids, const int32_t *tokens);
void call_destroy(call *made);

/* NOLINTBEGIN(bugprone-macro-parentheses): `each` is declared here */
#define FOR_OPERANDS(each, of)                                                                     \
    for (const operand *each = (of)->operands; (each) < (of)->operands + (of)->operand_count;      \
         (each)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* NULL if the call has none. */
const operand *call_operand(const call *of, const char *name);

static inline bool is_named(const operand *which, const char *name) {
    return operand_is(which->info, name);
}

/* The operand in an image on the host; an absent tensor for NULL. */
static inline moe_tensor view(const operand *which, const void *image) {
    moe_tensor tensor = which ? which->tensor : (moe_tensor){0};
    tensor.mem.handle = which ? (void *)image : NULL;
    return tensor;
}

static inline moe_tensor *tensor_in(moe_any_args *args, const operand *which) {
    return (moe_tensor *)((char *)args + which->info->offset);
}

/* The arguments for an image at `base`. */
moe_any_args call_args(const call *of, moe_mem base);

/* Whether the call picks the experts itself. */
bool call_routes(const call *of);

#endif

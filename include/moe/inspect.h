/* What operations and kernels there are: for test harnesses, bindings and tools. */
#ifndef MOE_INSPECT_H
#define MOE_INSPECT_H

#include "moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The dtypes that an operand may have. The first DATA or BYTES operand sets the call's dtype. */
typedef enum moe_type_rule {
    MOE_TYPE_DATA,        /* the call's dtype, a float */
    MOE_TYPE_BYTES,       /* the call's dtype, whatever it is */
    MOE_TYPE_DATA_OR_F32, /* the call's dtype, or f32 */
    MOE_TYPE_FLOAT,       /* f32, f16 or bf16 */
    MOE_TYPE_F32,
    MOE_TYPE_INT, /* i32 or i64 */
    MOE_TYPE_I32
} moe_type_rule;

enum {
    MOE_OPERAND_OPTIONAL = 1,
    MOE_OPERAND_OUTPUT = 2,     /* the call writes it, unless moe_operand_written says otherwise */
    MOE_OPERAND_CONTIGUOUS = 4, /* no gaps between rows */
    MOE_OPERAND_WEIGHT = 8      /* may be transposed */
};

typedef struct moe_operand {
    const char *name; /* as in the struct: "x", "params.w1" */
    uint32_t offset;  /* of the moe_tensor in the struct */
    uint32_t flags;
    int32_t type; /* a moe_type_rule */
    /* A letter for each axis, with "|" between forms of different rank: "TK|S". A letter has one
     * value throughout a call, and its lower case means that value plus one. Beside the letters of
     * ops.h, C counts chunks, N and M count source rows, O and D are a product's out and in, and U
     * is 1. */
    const char *shape;
} moe_operand;

typedef struct moe_signature {
    const char *name; /* "matmul_wgrad" */
    uint32_t args_size;
    uint32_t operand_count;
    const moe_operand *operands;
} moe_signature;

/* NULL if `code` is no operation. */
MOE_API const moe_signature *moe_signature_of(uint32_t code);

/* Whether this call writes the operand. Replayed ids, for one, are only read. */
MOE_API bool moe_operand_written(const moe_op *op, const moe_operand *operand);

/* The name of a device's kernel for an operation, best first; NULL past the last. A recipe's last
 * is "recipe". */
MOE_API const char *moe_kernel_name(const moe_device *device, uint32_t code, uint32_t index);

/* Calls `visit` once for each backend that moe_open knows by default or finds as a plugin. */
MOE_API void moe_list_backends(void (*visit)(void *user, const char *name), void *user);

#ifdef __cplusplus
}
#endif
#endif

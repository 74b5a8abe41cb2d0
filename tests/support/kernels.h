/* Running one call on every kernel that takes it:
 *
 *     moe_act_args args = {OP(ACT), .h = ..., .a = ...};
 *     while (next_kernel(&args.op, MOE_OK))
 *         EXPECT(args.a, ...);
 */
#ifndef MOE_TEST_KERNELS_H
#define MOE_TEST_KERNELS_H

#include "tensors.h"

#include <moe/inspect.h>

#define OP(name) .op = {moe_signature_of(MOE_OP_##name)->args_size, MOE_OP_##name}

/* Runs the call with the next kernel or, for a recipe, the next choice of kernels for its steps.
 * Each starts from the same tensors and runs three times, on a workspace of exactly the queried
 * size that is full of 0xff, 0x00 and 0x7f. Every run must make moe_sync return `status`, write
 * nothing but its outputs, and give the same bits. After the last, the outputs stay and the answer
 * is false. */
bool next_kernel(const moe_op *op, moe_status status);

/* The same checks, with the kernels that a user would get. */
void run_best(const moe_op *op);

/* Every value of moe_exec.kernel worth trying: none, each kernel, and each family. */
int pin_count(void);
const char *pin_at(int index);
/* The pin if it takes the call, else NULL. */
const char *usable_pin(const moe_op *op, const char *pin);

/* A guarded workspace for the call. */
moe_exec exec_for(const moe_op *op, const char *kernel);

void upload_operands(const moe_op *op);

/* The pin that next_kernel has just used. */
const char *current_pin(void);
/* The steps of the latest run, for messages. */
const char *current_kernels(void);

void reset_kernels(void);
/* How many calls reached each of the device's kernels. */
void print_kernel_counts(void);

#endif

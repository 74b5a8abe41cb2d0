/* The scalar reference: each primitive as ops.h states it, on one thread, with sums in double.
 * Other backends are judged against it, so it shares no arithmetic with them. */
#ifndef MOE_CPU_REFERENCE_H
#define MOE_CPU_REFERENCE_H

#include <moe/backend.h>

#include <stdatomic.h>

typedef struct cpu_device {
    atomic_bool index_fault;
} cpu_device;

extern const moe_kernel cpu_route, cpu_route_grad, cpu_plan, cpu_plan_chunks, cpu_plan_sorted,
    cpu_gather, cpu_combine, cpu_combine_wgrad, cpu_matmul, cpu_matmul_wgrad, cpu_act, cpu_act_grad;

/* The `accepts` of a kernel that takes every call and needs no scratch. */
int64_t no_scratch(void *device, const moe_op *op);

#endif

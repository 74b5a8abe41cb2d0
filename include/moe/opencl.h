/* Running libmoe inside a program that already uses OpenCL.
 *
 *     moe_opencl_native native = {queue};
 *     moe_open("opencl", &native, &device);
 *
 * The device then works in the queue's context and on the queue's device, whatever the ordinal, and
 * the queue is its default stream. Any buffer of that context can back a tensor, and any other
 * in-order queue on the same device can be a moe_exec's stream. libmoe holds its own reference to
 * the queue and the context until moe_close. */
#ifndef MOE_OPENCL_H
#define MOE_OPENCL_H

#include "moe.h"

#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#include <CL/cl.h>

typedef struct moe_opencl_native {
    cl_command_queue queue; /* in order; moe_event_seconds also needs CL_QUEUE_PROFILING_ENABLE */
} moe_opencl_native;

static inline moe_mem moe_opencl_buffer(cl_mem buffer, uint64_t offset_in_bytes) {
    const moe_mem mem = {buffer, offset_in_bytes};
    return mem;
}

#endif

/* The host as a device. A kernel has finished when its `run` returns, so streams have nothing to
 * order, and an event is a reading of the clock. */
#include "reference.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ALIGNMENT = 256 };

static moe_status allocate(uint64_t bytes, void **memory, moe_error *error) {
    if (posix_memalign(memory, ALIGNMENT, bytes) == 0)
        return MOE_OK;
    snprintf(error->message, sizeof error->message, "cannot allocate %llu bytes",
             (unsigned long long)bytes);
    return MOE_OUT_OF_MEMORY;
}

static moe_status open_device(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                              moe_error *error) {
    if (native) {
        snprintf(error->message, sizeof error->message, "there is no native object to adopt");
        return MOE_UNAVAILABLE;
    }
    if (ordinal != 0) {
        snprintf(error->message, sizeof error->message, "no device %d: there is only device 0",
                 ordinal);
        return MOE_UNAVAILABLE;
    }
    *hardware = (moe_hardware){.name = "one host core (scalar reference)",
                               .memory_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) *
                                               (uint64_t)sysconf(_SC_PAGESIZE),
                               .device_count = 1};
    const moe_status status = allocate(sizeof(cpu_device), device, error);
    if (status == MOE_OK)
        atomic_init(&((cpu_device *)*device)->index_fault, false);
    return status;
}

static moe_status alloc_memory(void *device, uint64_t bytes, moe_mem *mem, moe_error *error) {
    (void)device;
    *mem = moe_pointer(NULL);
    return allocate(bytes, &mem->handle, error);
}

static void release(void *device, void *object) {
    (void)device;
    free(object);
}

static void free_memory(void *device, moe_mem mem) { release(device, mem.handle); }

static moe_status upload(void *device, void *stream, moe_mem to, const void *from, uint64_t bytes,
                         moe_error *error) {
    (void)device, (void)stream, (void)error;
    memcpy(moe_address(to), from, bytes);
    return MOE_OK;
}

static moe_status download(void *device, void *stream, void *to, moe_mem from, uint64_t bytes,
                           moe_error *error) {
    return upload(device, stream, moe_pointer(to), moe_address(from), bytes, error);
}

static moe_status stream_create(void *device, void **stream, moe_error *error) {
    (void)device;
    return allocate(1, stream, error);
}

static moe_status wait_for_stream(void *device, void *stream, moe_error *error) {
    (void)device, (void)stream, (void)error;
    return MOE_OK;
}

static bool take_fault(void *device, void *stream) {
    (void)stream;
    return atomic_exchange(&((cpu_device *)device)->index_fault, false);
}

static moe_status event_record(void *device, void *stream, void **event, moe_error *error) {
    (void)device, (void)stream;
    const moe_status status = allocate(sizeof(struct timespec), event, error);
    if (status == MOE_OK)
        clock_gettime(CLOCK_MONOTONIC, *event);
    return status;
}

static moe_status event_await(void *device, void *stream, void *event, moe_error *error) {
    (void)event;
    return wait_for_stream(device, stream, error);
}

static moe_status event_seconds(void *device, void *start, void *end, double *seconds,
                                moe_error *error) {
    (void)device, (void)error;
    const struct timespec *from = start;
    const struct timespec *to = end;
    *seconds = (double)(to->tv_sec - from->tv_sec) + (double)(to->tv_nsec - from->tv_nsec) * 1e-9;
    return MOE_OK;
}

int64_t no_scratch(void *device, const moe_op *op) {
    (void)device, (void)op;
    return 0;
}

#define ONLY(kernel) ((const moe_kernel *const[]){&(kernel), NULL})

static const moe_slot vtable[MOE_OP_COUNT] = {
    [MOE_OP_ROUTE] = ONLY(cpu_route),
    [MOE_OP_ROUTE_GRAD] = ONLY(cpu_route_grad),
    [MOE_OP_PLAN] = ONLY(cpu_plan),
    [MOE_OP_PLAN_CHUNKS] = ONLY(cpu_plan_chunks),
    [MOE_OP_PLAN_SORTED] = ONLY(cpu_plan_sorted),
    [MOE_OP_GATHER] = ONLY(cpu_gather),
    [MOE_OP_COMBINE] = ONLY(cpu_combine),
    [MOE_OP_COMBINE_WGRAD] = ONLY(cpu_combine_wgrad),
    [MOE_OP_MATMUL] = ONLY(cpu_matmul),
    [MOE_OP_MATMUL_WGRAD] = ONLY(cpu_matmul_wgrad),
    [MOE_OP_ACT] = ONLY(cpu_act),
    [MOE_OP_ACT_GRAD] = ONLY(cpu_act_grad),
};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend = {
        .size = sizeof(moe_backend),
        .open = open_device,
        .close = free,
        .alloc = alloc_memory,
        .free = free_memory,
        .upload = upload,
        .download = download,
        .stream_create = stream_create,
        .stream_destroy = release,
        .wait = wait_for_stream,
        .take_fault = take_fault,
        .event_record = event_record,
        .event_await = event_await,
        .event_seconds = event_seconds,
        .event_destroy = release,
        .vtable = vtable,
        .slot_count = MOE_OP_COUNT,
    };
    return &backend;
}

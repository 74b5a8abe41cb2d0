/* The device half of a backend. This device is the calling thread: work is done when `run` returns,
 * so all streams are the default one. A real backend calls its driver in each of these. */
#include "example.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static moe_status refuse(moe_error *error, moe_status status, const char *cause) {
    snprintf(error->message, sizeof error->message, "%s", cause);
    return status;
}

static moe_status allocated(const void *memory, moe_error *error) {
    return memory ? MOE_OK : refuse(error, MOE_OUT_OF_MEMORY, "the host is out of memory");
}

static moe_status example_open(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                               moe_error *error) {
    if (ordinal > 0 || native)
        return refuse(error, MOE_UNAVAILABLE, "the example has one device, and adopts nothing");
    *hardware = (moe_hardware){"the example device", UINT64_C(1) << 30, 1};
    *device = calloc(1, sizeof(example_device));
    return allocated(*device, error);
}

static moe_status example_alloc(void *device, uint64_t bytes, moe_mem *mem, moe_error *error) {
    *mem = moe_pointer(malloc(bytes));
    return allocated(mem->handle, error);
}

static void example_free(void *device, moe_mem mem) { free(mem.handle); }

static moe_status example_upload(void *device, void *stream, moe_mem to, const void *from,
                                 uint64_t bytes, moe_error *error) {
    memcpy(moe_address(to), from, bytes);
    return MOE_OK;
}

static moe_status example_download(void *device, void *stream, void *to, moe_mem from,
                                   uint64_t bytes, moe_error *error) {
    memcpy(to, moe_address(from), bytes);
    return MOE_OK;
}

static moe_status example_stream(void *device, void **stream, moe_error *error) {
    *stream = NULL;
    return MOE_OK;
}

static moe_status example_wait(void *device, void *stream, moe_error *error) { return MOE_OK; }

static bool example_fault(void *device, void *stream) {
    return atomic_exchange(&((example_device *)device)->met_bad_index, false);
}

/* An event is the processor time that had been used when it was recorded. */
static moe_status example_record(void *device, void *stream, void **event, moe_error *error) {
    clock_t *ticks = *event = malloc(sizeof *ticks);
    if (ticks)
        *ticks = clock();
    return allocated(ticks, error);
}

static moe_status example_await(void *device, void *stream, void *event, moe_error *error) {
    return MOE_OK;
}

static moe_status example_seconds(void *device, void *start, void *end, double *seconds,
                                  moe_error *error) {
    *seconds = (double)(*(clock_t *)end - *(clock_t *)start) / CLOCKS_PER_SEC;
    return MOE_OK;
}

static void example_destroy(void *device, void *stream_or_event) { free(stream_or_event); }

static const moe_kernel *const gather_kernels[] = {&example_gather, NULL};
static const moe_slot vtable[] = {[MOE_OP_GATHER] = gather_kernels};

static const moe_backend example = {
    .size = sizeof example,
    .vtable = vtable,
    .slot_count = sizeof vtable / sizeof *vtable,
    .open = example_open,
    .close = free,
    .alloc = example_alloc,
    .free = example_free,
    .upload = example_upload,
    .download = example_download,
    .stream_create = example_stream,
    .stream_destroy = example_destroy,
    .wait = example_wait,
    .take_fault = example_fault,
    .event_record = example_record,
    .event_await = example_await,
    .event_seconds = example_seconds,
    .event_destroy = example_destroy,
};

const moe_backend *moe_backend_v1(void) { return &example; }

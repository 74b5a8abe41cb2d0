/* The host side of a plugin: everything in moe_backend but the vtable. */
#ifndef MOE_PORTABLE_RUNTIME_H
#define MOE_PORTABLE_RUNTIME_H

#include <moe/backend.h>

#include "device.h"
#include "platform.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A call into the driver, from gpu_enter to gpu_leave. The device is current in between. */
typedef struct gpu_call {
    gpuError_t status; /* the first failure; make no further call once it is set */
    bool switched;     /* from another device, which `previous` brings back */
    union {
        int ordinal;
        void *context;
    } previous;
} gpu_call;

/* Makes a driver call, unless an earlier one has failed. */
#define ATTEMPT(call, expression)                                                                  \
    do {                                                                                           \
        if ((call).status == gpuSuccess)                                                           \
            (call).status = (expression);                                                          \
    } while (0)

/* These two are in the plugin's current.c. */
gpu_call gpu_enter(const gpu_device *device);
gpuError_t gpu_switch_back(gpu_call call);

/* A failure becomes the message "cannot <action>: <cause>", unless `error` is NULL. */
moe_status gpu_leave(gpu_call call, const char *action, moe_error *error);

/* Does work that a graph capture, by this thread or another, would otherwise forbid. It must be no
 * part of what is captured. */
gpuError_t gpu_beside_captures(gpuError_t (*work)(void *), void *argument);

/* Loads a kernel, which fails if the plugin has no code for the current device. */
gpuError_t gpu_probe(int32_t *code_version);

moe_status gpu_open(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                    moe_error *error);
void gpu_close(void *device);
moe_status gpu_alloc(void *device, uint64_t bytes, moe_mem *mem, moe_error *error);
void gpu_free(void *device, moe_mem mem);
moe_status gpu_upload(void *device, void *stream, moe_mem to, const void *from, uint64_t bytes,
                      moe_error *error);
moe_status gpu_download(void *device, void *stream, void *to, moe_mem from, uint64_t bytes,
                        moe_error *error);
moe_status gpu_stream_create(void *device, void **stream, moe_error *error);
void gpu_stream_destroy(void *device, void *stream);
moe_status gpu_wait(void *device, void *stream, moe_error *error);
bool gpu_take_fault(void *device, void *stream);
moe_status gpu_event_record(void *device, void *stream, void **event, moe_error *error);
moe_status gpu_event_await(void *device, void *stream, void *event, moe_error *error);
moe_status gpu_event_seconds(void *device, void *start, void *end, double *seconds,
                             moe_error *error);
void gpu_event_destroy(void *device, void *event);

/* Initialises a moe_backend with these functions and an array of MOE_OP_COUNT slots, and further
 * fields, among them `close`. */
#define GPU_BACKEND(slots, ...)                                                                    \
    {                                                                                              \
        .size = sizeof(moe_backend), .open = gpu_open, .alloc = gpu_alloc, .free = gpu_free,       \
        .upload = gpu_upload, .download = gpu_download, .stream_create = gpu_stream_create,        \
        .stream_destroy = gpu_stream_destroy, .wait = gpu_wait, .take_fault = gpu_take_fault,      \
        .event_record = gpu_event_record, .event_await = gpu_event_await,                          \
        .event_seconds = gpu_event_seconds, .event_destroy = gpu_event_destroy, .vtable = (slots), \
        .slot_count = MOE_OP_COUNT, __VA_ARGS__                                                    \
    }

#ifdef __cplusplus
}
#endif
#endif

/* The device functions of moe.h: each checks its arguments and hands over to the backend. */
#include "device.h"

#include "error.h"

#define REQUIRE(argument)                                                                          \
    if (!(argument))                                                                               \
    return fail(MOE_INVALID, "%s: %s is null", __func__, #argument)

const char *moe_version(void) { return MOE_VERSION; }

moe_description moe_describe(const moe_device *device) {
    if (!device)
        return (moe_description){.backend = "", .name = "", .plugin = "", .passed_over = ""};
    return (moe_description){.backend = device->name,
                             .name = device->hardware.name,
                             .plugin = device->file.path,
                             .passed_over = device->passed_over,
                             .ordinal = device->ordinal,
                             .device_count = device->hardware.device_count,
                             .memory_bytes = device->hardware.memory_bytes};
}

moe_status moe_poll(moe_device *device, void *stream) {
    REQUIRE(device);
    if (!device->backend->take_fault(device->state, stream))
        return MOE_OK;
    return fail(MOE_INDEX_FAULT,
                "index fault: an earlier call met an expert id, token, row, offset "
                "or chunk that is out of range or out of order, and skipped it");
}

moe_status moe_sync(moe_device *device, void *stream) {
    REQUIRE(device);
    const moe_status status = device->backend->wait(device->state, stream, thread_error());
    return status == MOE_OK ? moe_poll(device, stream) : status;
}

moe_status moe_alloc(moe_device *device, uint64_t bytes, moe_mem *mem) {
    REQUIRE(device);
    REQUIRE(mem);
    *mem = (moe_mem){0};
    return bytes ? device->backend->alloc(device->state, bytes, mem, thread_error()) : MOE_OK;
}

void moe_free(moe_device *device, moe_mem mem) {
    if (device && mem.handle)
        device->backend->free(device->state, mem);
}

moe_status moe_upload(moe_device *device, void *stream, moe_mem to, const void *from,
                      uint64_t bytes) {
    REQUIRE(device);
    if (bytes == 0)
        return MOE_OK;
    REQUIRE(to.handle);
    REQUIRE(from);
    return device->backend->upload(device->state, stream, to, from, bytes, thread_error());
}

moe_status moe_download(moe_device *device, void *stream, void *to, moe_mem from, uint64_t bytes) {
    REQUIRE(device);
    if (bytes == 0)
        return MOE_OK;
    REQUIRE(to);
    REQUIRE(from.handle);
    return device->backend->download(device->state, stream, to, from, bytes, thread_error());
}

moe_status moe_stream_create(moe_device *device, void **stream) {
    REQUIRE(device);
    REQUIRE(stream);
    return device->backend->stream_create(device->state, stream, thread_error());
}

void moe_stream_destroy(moe_device *device, void *stream) {
    if (device && stream)
        device->backend->stream_destroy(device->state, stream);
}

moe_status moe_event_record(moe_device *device, void *stream, void **event) {
    REQUIRE(device);
    REQUIRE(event);
    return device->backend->event_record(device->state, stream, event, thread_error());
}

moe_status moe_event_await(moe_device *device, void *stream, void *event) {
    REQUIRE(device);
    REQUIRE(event);
    return device->backend->event_await(device->state, stream, event, thread_error());
}

moe_status moe_event_seconds(moe_device *device, void *start, void *end, double *seconds) {
    REQUIRE(device);
    REQUIRE(start);
    REQUIRE(end);
    REQUIRE(seconds);
    return device->backend->event_seconds(device->state, start, end, seconds, thread_error());
}

void moe_event_destroy(moe_device *device, void *event) {
    if (device && event)
        device->backend->event_destroy(device->state, event);
}

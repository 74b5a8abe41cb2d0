/* Devices, memory, streams and events. Each function leaves the thread's device as it was. */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>

moe_status gpu_leave(gpu_call call, const char *action, moe_error *error) {
    if (call.switched) {
        const gpuError_t restored = gpu_switch_back(call);
        ATTEMPT(call, restored);
    }
    if (call.status == gpuSuccess)
        return MOE_OK;
    (void)gpuGetLastError(); /* or a program that shares the runtime takes it for its own */
    if (error)
        snprintf(error->message, sizeof error->message, "cannot %s: %s", action,
                 gpuGetErrorString(call.status));
    return call.status == gpuErrorMemoryAllocation ? MOE_OUT_OF_MEMORY : MOE_DEVICE_ERROR;
}

gpuError_t gpu_beside_captures(gpuError_t (*work)(void *), void *argument) {
    gpuStreamCaptureMode mode = gpuStreamCaptureModeRelaxed;
    gpu_call call = {.status = gpuThreadExchangeStreamCaptureMode(&mode)};
    if (call.status != gpuSuccess)
        return call.status;
    call.status = work(argument);
    const gpuError_t restored = gpuThreadExchangeStreamCaptureMode(&mode);
    ATTEMPT(call, restored);
    return call.status;
}

/* ---- Devices ---- */

static moe_status find_device(int32_t ordinal, moe_hardware *hardware, moe_error *error) {
    int count = 0;
    const gpuError_t status = gpuGetDeviceCount(&count);
    hardware->device_count = count;
    if (status != gpuSuccess)
        snprintf(error->message, sizeof error->message, "no usable driver or device: %s",
                 gpuGetErrorString(status));
    else if (ordinal >= count)
        snprintf(error->message, sizeof error->message, "no device %d: the driver lists %d",
                 ordinal, count);
    else
        return MOE_OK;
    return MOE_UNAVAILABLE;
}

static gpuError_t describe_device(gpu_device *device, moe_hardware *hardware) {
    gpuDeviceProp properties;
    const gpuError_t status = gpuGetDeviceProperties(&properties, device->ordinal);
    if (status != gpuSuccess)
        return status;
    snprintf(hardware->name, sizeof hardware->name, "%s", properties.name);
    hardware->memory_bytes = properties.totalGlobalMem;
    device->processors = properties.multiProcessorCount;
    device->capability = 10 * properties.major + properties.minor;
    return gpuDeviceGetAttribute(&device->shared_bytes, gpuDevAttrMaxSharedMemoryPerBlockOptin,
                                 device->ordinal);
}

/* A binding may open a device on its first call, while the thread captures a graph. */
static gpuError_t start_device(void *opened) {
    gpu_device *device = (gpu_device *)opened;
    gpu_call call = {.status = gpu_probe(&device->code_version)};
    ATTEMPT(call, gpuHostAlloc((void **)&device->host_fault, sizeof(uint32_t), gpuHostAllocMapped));
    ATTEMPT(call, gpuHostGetDevicePointer((void **)&device->fault, device->host_fault, 0));
    if (call.status == gpuSuccess)
        *device->host_fault = 0;
    return call.status;
}

moe_status gpu_open(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                    moe_error *error) {
    if (native) {
        snprintf(error->message, sizeof error->message, "this backend adopts no native object");
        return MOE_INVALID;
    }
    const moe_status found = find_device(ordinal, hardware, error);
    if (found != MOE_OK)
        return found;
    gpu_device *opened = (gpu_device *)calloc(1, sizeof *opened);
    if (!opened) {
        snprintf(error->message, sizeof error->message, "out of host memory");
        return MOE_OUT_OF_MEMORY;
    }
    opened->ordinal = ordinal;
    gpu_call call = gpu_enter(opened);
    ATTEMPT(call, describe_device(opened, hardware));
    ATTEMPT(call, gpu_beside_captures(start_device, opened));
    if (gpu_leave(call, "start the device", error) != MOE_OK) {
        gpu_close(opened);
        return MOE_UNAVAILABLE;
    }
    *device = opened;
    return MOE_OK;
}

static gpuError_t free_fault(void *host_fault) { return gpuFreeHost(host_fault); }

void gpu_close(void *device) {
    gpu_device *opened = (gpu_device *)device;
    gpu_call call = gpu_enter(opened);
    ATTEMPT(call, gpu_beside_captures(free_fault, opened->host_fault));
    gpu_leave(call, "close the device", NULL);
    free(opened);
}

bool gpu_take_fault(void *device, void *stream) {
    (void)stream;
    return __atomic_exchange_n(((gpu_device *)device)->host_fault, 0, __ATOMIC_RELAXED) != 0;
}

/* ---- Memory ---- */

moe_status gpu_alloc(void *device, uint64_t bytes, moe_mem *mem, moe_error *error) {
    void *address = NULL;
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuMalloc(&address, bytes));
    *mem = moe_pointer(address);
    char action[64];
    snprintf(action, sizeof action, "allocate %llu bytes", (unsigned long long)bytes);
    return gpu_leave(call, action, error);
}

void gpu_free(void *device, moe_mem mem) {
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuFree(mem.handle));
    gpu_leave(call, "free memory", NULL);
}

static gpu_call copy(void *device, void *stream, void *to, const void *from, uint64_t bytes) {
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuMemcpyAsync(to, from, bytes, gpuMemcpyDefault, (gpuStream_t)stream));
    ATTEMPT(call, gpuStreamSynchronize((gpuStream_t)stream));
    return call;
}

moe_status gpu_upload(void *device, void *stream, moe_mem to, const void *from, uint64_t bytes,
                      moe_error *error) {
    return gpu_leave(copy(device, stream, moe_address(to), from, bytes), "upload", error);
}

moe_status gpu_download(void *device, void *stream, void *to, moe_mem from, uint64_t bytes,
                        moe_error *error) {
    return gpu_leave(copy(device, stream, to, moe_address(from), bytes), "download", error);
}

/* ---- Streams ---- */

moe_status gpu_stream_create(void *device, void **stream, moe_error *error) {
    gpuStream_t created = NULL;
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuStreamCreateWithFlags(&created, gpuStreamNonBlocking));
    *stream = created;
    return gpu_leave(call, "create a stream", error);
}

void gpu_stream_destroy(void *device, void *stream) {
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuStreamDestroy((gpuStream_t)stream));
    gpu_leave(call, "destroy a stream", NULL);
}

moe_status gpu_wait(void *device, void *stream, moe_error *error) {
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuStreamSynchronize((gpuStream_t)stream));
    return gpu_leave(call, "finish the stream's work", error);
}

/* ---- Events ---- */

moe_status gpu_event_record(void *device, void *stream, void **event, moe_error *error) {
    gpuEvent_t created = NULL;
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuEventCreate(&created));
    ATTEMPT(call, gpuEventRecord(created, (gpuStream_t)stream));
    if (call.status == gpuSuccess)
        *event = created;
    else if (created)
        (void)gpuEventDestroy(created);
    return gpu_leave(call, "record an event", error);
}

moe_status gpu_event_await(void *device, void *stream, void *event, moe_error *error) {
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuStreamWaitEvent((gpuStream_t)stream, (gpuEvent_t)event, 0));
    return gpu_leave(call, "await an event", error);
}

moe_status gpu_event_seconds(void *device, void *start, void *end, double *seconds,
                             moe_error *error) {
    float milliseconds = 0;
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuEventSynchronize((gpuEvent_t)end));
    ATTEMPT(call, gpuEventElapsedTime(&milliseconds, (gpuEvent_t)start, (gpuEvent_t)end));
    *seconds = milliseconds * 1e-3;
    return gpu_leave(call, "time two events", error);
}

void gpu_event_destroy(void *device, void *event) {
    gpu_call call = gpu_enter((gpu_device *)device);
    ATTEMPT(call, gpuEventDestroy((gpuEvent_t)event));
    gpu_leave(call, "destroy an event", NULL);
}

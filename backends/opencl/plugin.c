/* The OpenCL backend: opening a device, its memory, queues and events, and the table of kernels. */
#include "launch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static moe_status create_stream(void *device, void **stream, moe_error *error) {
    const opencl_device *self = device;
    cl_int code = CL_SUCCESS;
    *stream = clCreateCommandQueue(self->context, self->id, CL_QUEUE_PROFILING_ENABLE, &code);
    return check(code, "creating a queue", error);
}

static void destroy_stream(void *device, void *stream) {
    (void)device;
    if (stream) {
        clFinish(stream);
        clReleaseCommandQueue(stream);
    }
}

static moe_status create_context(opencl_device *device, int32_t ordinal, int32_t *device_count,
                                 moe_error *error) {
    const moe_status status = find_device(ordinal, &device->id, device_count, error);
    if (status != MOE_OK)
        return status;
    cl_platform_id platform = NULL;
    clGetDeviceInfo(device->id, CL_DEVICE_PLATFORM, sizeof(cl_platform_id), &platform, NULL);
    const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM,
                                                (cl_context_properties)platform, 0};
    cl_int code = CL_SUCCESS;
    device->context = clCreateContext(properties, 1, &device->id, NULL, NULL, &code);
    if (code != CL_SUCCESS)
        return check(code, "creating a context", error);
    return create_stream(device, (void **)&device->queue, error);
}

static moe_status adopt_queue(opencl_device *device, cl_command_queue queue, moe_error *error) {
    const moe_status status = check_queue(queue, error);
    if (status != MOE_OK)
        return status;
    clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof(cl_device_id), &device->id, NULL);
    clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof(cl_context), &device->context, NULL);
    clRetainContext(device->context);
    clRetainCommandQueue(queue);
    device->queue = queue;
    return MOE_OK;
}

static moe_status prepare_kernels(opencl_device *device, moe_error *error) {
    moe_status status = choose_families(device, error);
    for (int family = 0; family < FAMILY_COUNT && status == MOE_OK; family++)
        if (device->programs[family].lanes)
            status = build_program(device, family, error);
    if (status != MOE_OK)
        return status;
    cl_int code = CL_SUCCESS;
    device->faults = clCreateBuffer(device->context, CL_MEM_COPY_HOST_PTR, sizeof(cl_uint),
                                    &device->faults_reported, &code);
    if (code != CL_SUCCESS)
        return check(code, "creating the fault counter", error);
    return create_stream(device, (void **)&device->fault_queue, error);
}

static void close_device(void *device) {
    opencl_device *self = device;
    destroy_stream(self, self->queue);
    destroy_stream(self, self->fault_queue);
    for (int family = 0; family < FAMILY_COUNT; family++)
        release_program(&self->programs[family]);
    if (self->faults)
        clReleaseMemObject(self->faults);
    if (self->context)
        clReleaseContext(self->context);
    pthread_mutex_destroy(&self->launching);
    pthread_mutex_destroy(&self->polling);
    free(self);
}

static moe_status open_device(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                              moe_error *error) {
    opencl_device *self = calloc(1, sizeof *self);
    if (!self)
        return check(CL_OUT_OF_HOST_MEMORY, "opening a device", error);
    pthread_mutex_init(&self->launching, NULL);
    pthread_mutex_init(&self->polling, NULL);
    *hardware = (moe_hardware){.device_count = 1};
    moe_status status = native ? adopt_queue(self, ((moe_opencl_native *)native)->queue, error)
                               : create_context(self, ordinal, &hardware->device_count, error);
    status = status ? status : prepare_kernels(self, error);
    if (status != MOE_OK) {
        close_device(self);
        return status;
    }
    clGetDeviceInfo(self->id, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof self->cores, &self->cores, NULL);
    clGetDeviceInfo(self->id, CL_DEVICE_NAME, sizeof hardware->name - 1, hardware->name, NULL);
    clGetDeviceInfo(self->id, CL_DEVICE_GLOBAL_MEM_SIZE, sizeof hardware->memory_bytes,
                    &hardware->memory_bytes, NULL);
    *device = self;
    return MOE_OK;
}

static moe_status allocate(void *device, uint64_t bytes, moe_mem *mem, moe_error *error) {
    const opencl_device *self = device;
    cl_int code = CL_SUCCESS;
    *mem =
        moe_opencl_buffer(clCreateBuffer(self->context, CL_MEM_READ_WRITE, bytes, NULL, &code), 0);
    char action[64];
    snprintf(action, sizeof action, "allocating %" PRIu64 " bytes", bytes);
    return check(code, action, error);
}

static void release(void *device, moe_mem mem) {
    (void)device;
    clReleaseMemObject(mem.handle);
}

static moe_status measure(void *device, moe_mem mem, bool written, uint64_t *bytes,
                          moe_error *error) {
    cl_context context = NULL;
    cl_mem_flags flags = 0;
    size_t size = 0;
    cl_int code = clGetMemObjectInfo(mem.handle, CL_MEM_SIZE, sizeof size, &size, NULL);
    if (code == CL_SUCCESS) {
        clGetMemObjectInfo(mem.handle, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
        clGetMemObjectInfo(mem.handle, CL_MEM_CONTEXT, sizeof(cl_context), &context, NULL);
        code = context == ((opencl_device *)device)->context ? CL_SUCCESS : CL_INVALID_CONTEXT;
    }
    *bytes = size;
    if (flags & (written ? CL_MEM_READ_ONLY : CL_MEM_WRITE_ONLY))
        return fail(error, MOE_INVALID, "the call %s it, but its buffer is CL_MEM_%s_ONLY",
                    written ? "writes" : "reads", written ? "READ" : "WRITE");
    return check(code, "using its buffer", error);
}

static moe_status upload(void *device, void *stream, moe_mem to, const void *from, uint64_t bytes,
                         moe_error *error) {
    /* A blocking write only promises that the host's memory has been read. */
    cl_command_queue queue = queue_of(device, stream);
    const cl_int code =
        clEnqueueWriteBuffer(queue, to.handle, CL_TRUE, to.offset, bytes, from, 0, NULL, NULL);
    return check(code ? code : clFinish(queue), "uploading", error);
}

static moe_status download(void *device, void *stream, void *to, moe_mem from, uint64_t bytes,
                           moe_error *error) {
    return check(clEnqueueReadBuffer(queue_of(device, stream), from.handle, CL_TRUE, from.offset,
                                     bytes, to, 0, NULL, NULL),
                 "downloading", error);
}

static moe_status wait_for_stream(void *device, void *stream, moe_error *error) {
    return check(clFinish(queue_of(device, stream)), "waiting for the queue", error);
}

static bool take_fault(void *device, void *stream) {
    (void)stream;
    opencl_device *self = device;
    pthread_mutex_lock(&self->polling);
    const cl_uint before = self->faults_reported;
    clEnqueueReadBuffer(self->fault_queue, self->faults, CL_TRUE, 0, sizeof(cl_uint),
                        &self->faults_reported, 0, NULL, NULL);
    const bool raised = self->faults_reported != before;
    pthread_mutex_unlock(&self->polling);
    return raised;
}

static moe_status record_event(void *device, void *stream, void **event, moe_error *error) {
    /* Another queue may wait for an event only once its own queue has been flushed. */
    cl_command_queue queue = queue_of(device, stream);
    const cl_int code = clEnqueueMarkerWithWaitList(queue, 0, NULL, (cl_event *)event);
    return check(code ? code : clFlush(queue), "recording an event", error);
}

static moe_status await_event(void *device, void *stream, void *event, moe_error *error) {
    cl_event awaited = event;
    return check(clEnqueueBarrierWithWaitList(queue_of(device, stream), 1, &awaited, NULL),
                 "awaiting an event", error);
}

static moe_status seconds_between(void *device, void *start, void *end, double *seconds,
                                  moe_error *error) {
    (void)device;
    const cl_event events[] = {start, end};
    cl_ulong nanoseconds[] = {0, 0};
    cl_int code = clWaitForEvents(2, events);
    for (int i = 0; i < 2 && code == CL_SUCCESS; i++)
        code = clGetEventProfilingInfo(events[i], CL_PROFILING_COMMAND_END, sizeof(cl_ulong),
                                       &nanoseconds[i], NULL);
    *seconds = (double)(int64_t)(nanoseconds[1] - nanoseconds[0]) * 1e-9;
    return check(code, "timing events", error);
}

static void destroy_event(void *device, void *event) {
    (void)device;
    clReleaseEvent(event);
}

#define SLOT(...) ((const moe_kernel *const[]){__VA_ARGS__, NULL})

static const moe_slot vtable[] = {
    [MOE_OP_ROUTE] = SLOT(&opencl_route),
    [MOE_OP_ROUTE_GRAD] = SLOT(&opencl_route_grad),
    [MOE_OP_PLAN] = SLOT(&opencl_plan),
    [MOE_OP_PLAN_CHUNKS] = SLOT(&opencl_plan_chunks),
    [MOE_OP_PLAN_SORTED] = SLOT(&opencl_plan_sorted),
    [MOE_OP_GATHER] = SLOT(&opencl_gather),
    [MOE_OP_COMBINE] = SLOT(&opencl_combine),
    [MOE_OP_COMBINE_WGRAD] = SLOT(&opencl_combine_wgrad),
    [MOE_OP_MATMUL] = opencl_matmul,
    [MOE_OP_MATMUL_WGRAD] = opencl_matmul_wgrad,
    [MOE_OP_ACT] = SLOT(&opencl_act),
    [MOE_OP_ACT_GRAD] = SLOT(&opencl_act_grad),
};

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend = {
        .size = sizeof backend,
        .buffers = 1,
        .open = open_device,
        .close = close_device,
        .alloc = allocate,
        .free = release,
        .upload = upload,
        .download = download,
        .stream_create = create_stream,
        .stream_destroy = destroy_stream,
        .wait = wait_for_stream,
        .take_fault = take_fault,
        .event_record = record_event,
        .event_await = await_event,
        .event_seconds = seconds_between,
        .event_destroy = destroy_event,
        .vtable = vtable,
        .slot_count = sizeof vtable / sizeof *vtable,
        .measure = measure,
    };
    return &backend;
}

#include "launch.h"

#include <string.h>

enum {
    /* On a vector core: more than one, so that a slow run does not idle the rest. */
    RUNS_PER_CORE = 8,
    /* Teams widen until a GPU's core has this many lanes; fewer, where each adds to a reduction. */
    LANES_PER_CORE = 1024,
    REDUCING_LANES_PER_CORE = 256
};

/* What open_tensor in kernels/tensor.cl takes apart. */
static cl_long8 view_of(const moe_tensor *tensor) {
    if (!moe_present(tensor))
        return (cl_long8){{0}};
    const int last = tensor->rank - 1;
    const int64_t bytes = moe_dtype_bytes(tensor->dtype);
    return (cl_long8){{(cl_long)tensor->mem.offset, tensor->dtype, last == 2 ? tensor->shape[0] : 1,
                       last >= 1 ? tensor->shape[last - 1] : 1, tensor->shape[last],
                       last == 2 ? tensor->stride[0] * bytes : 0,
                       last >= 1 ? tensor->stride[last - 1] * bytes : 0}};
}

static cl_int set_arguments(const opencl_device *device, cl_kernel kernel, const opencl_call *call,
                            cl_int log2_team_lanes) {
    cl_uint at = 0;
    cl_int code = clSetKernelArg(kernel, at++, sizeof call->units, &call->units);
    code = code ? code : clSetKernelArg(kernel, at++, sizeof log2_team_lanes, &log2_team_lanes);
    code = code ? code : clSetKernelArg(kernel, at++, sizeof(cl_mem), &device->faults);
    for (int i = 0; i < MAX_TENSORS && call->tensors[i]; i++) {
        const moe_tensor *tensor = call->tensors[i];
        cl_mem buffer = moe_elements(tensor) ? tensor->mem.handle : NULL;
        const cl_long8 view = view_of(tensor);
        code = code ? code : clSetKernelArg(kernel, at++, sizeof(cl_mem), &buffer);
        code = code ? code : clSetKernelArg(kernel, at++, sizeof view, &view);
    }
    if (code == CL_SUCCESS && call->options)
        code = clSetKernelArg(kernel, at, call->options_bytes, call->options);
    return code;
}

static const struct opencl_kernel *find_kernel(const opencl_program *program, const char *name) {
    for (cl_uint i = 0; i < program->kernel_count; i++)
        if (strcmp(program->kernels[i].name, name) == 0)
            return &program->kernels[i];
    return NULL;
}

/* The base-2 logarithm of the lanes in a team. */
static int fit_team(const opencl_device *device, int64_t group_lanes, int64_t units,
                    opencl_share share) {
    const int64_t filling =
        (int64_t)device->cores * (share.reduces ? REDUCING_LANES_PER_CORE : LANES_PER_CORE);
    int log2_lanes = 0;
    for (int64_t lanes = 1; lanes < share.things; lanes *= 2, log2_lanes++) {
        const bool busy = lanes * share.per_lane < share.things;
        const bool idle_cores = units * lanes < filling;
        if (lanes < group_lanes ? !busy && !idle_cores : share.reduces || !idle_cores)
            break;
    }
    return log2_lanes;
}

static moe_status enqueue_shared(opencl_family family, const moe_launch *launch,
                                 const opencl_call *call, opencl_share share) {
    opencl_device *device = launch->device;
    const struct opencl_kernel *kernel = find_kernel(&device->programs[family], call->kernel);
    if (!kernel)
        return check(CL_INVALID_KERNEL_NAME, call->kernel, launch->error);
    const moe_status status = launch->stream ? check_queue(launch->stream, launch->error) : MOE_OK;
    if (status != MOE_OK || call->units == 0)
        return status;
    const int64_t lanes = (int64_t)kernel->lanes;
    const int log2_team_lanes = fit_team(device, lanes, call->units, share);
    const size_t items = family == FAMILY_VECTOR
                             ? smaller(call->units, (int64_t)device->cores * RUNS_PER_CORE)
                             : ceil_div(call->units << log2_team_lanes, lanes) * lanes;

    pthread_mutex_lock(&device->launching);
    cl_int code = set_arguments(device, kernel->handle, call, log2_team_lanes);
    if (code == CL_SUCCESS)
        code = clEnqueueNDRangeKernel(queue_of(device, launch->stream), kernel->handle, 1, NULL,
                                      &items, &kernel->lanes, 0, NULL, NULL);
    pthread_mutex_unlock(&device->launching);
    return check(code, call->kernel, launch->error);
}

moe_status enqueue_from(opencl_family family, const moe_launch *launch, const opencl_call *call) {
    return enqueue_shared(family, launch, call, WHOLE_GROUP);
}

moe_status enqueue_teams(const moe_launch *launch, const opencl_call *call, opencl_share share) {
    return enqueue_shared(main_family(launch->device), launch, call, share);
}

moe_status enqueue(const moe_launch *launch, const opencl_call *call) {
    return enqueue_from(main_family(launch->device), launch, call);
}

int64_t no_scratch(void *device, const moe_op *op) {
    (void)device;
    (void)op;
    return 0;
}

#include "device.h"

#include <stdarg.h>
#include <stdio.h>

moe_status fail(moe_error *error, moe_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

/* The codes that a caller or a driver can cause. */
static const struct {
    cl_int code;
    moe_status status;
    const char *meaning;
} causes[] = {
    {CL_DEVICE_NOT_AVAILABLE, MOE_UNAVAILABLE, "the device is in use"},
    {CL_COMPILER_NOT_AVAILABLE, MOE_UNAVAILABLE, "the driver has no compiler"},
    {CL_MEM_OBJECT_ALLOCATION_FAILURE, MOE_OUT_OF_MEMORY, "the device is out of memory"},
    {CL_OUT_OF_HOST_MEMORY, MOE_OUT_OF_MEMORY, "the host is out of memory"},
    {CL_INVALID_BUFFER_SIZE, MOE_OUT_OF_MEMORY, "the device has no buffers that large"},
    {CL_OUT_OF_RESOURCES, MOE_DEVICE_ERROR, "the device is out of resources, or a kernel failed"},
    {CL_PROFILING_INFO_NOT_AVAILABLE, MOE_INVALID, "the queue lacks CL_QUEUE_PROFILING_ENABLE"},
    {CL_INVALID_COMMAND_QUEUE, MOE_INVALID, "it is not a working cl_command_queue"},
    {CL_INVALID_CONTEXT, MOE_INVALID, "a queue, buffer or event belongs to another context"},
    {CL_INVALID_MEM_OBJECT, MOE_INVALID, "the memory is not a cl_mem"},
    {CL_INVALID_VALUE, MOE_INVALID, "a value, such as an offset or a size, is out of range"},
};

moe_status check(cl_int code, const char *action, moe_error *error) {
    if (code == CL_SUCCESS)
        return MOE_OK;
    for (size_t i = 0; i < sizeof causes / sizeof *causes; i++)
        if (causes[i].code == code)
            return fail(error, causes[i].status, "%s: %s (OpenCL error %d)", action,
                        causes[i].meaning, code);
    return fail(error, MOE_DEVICE_ERROR, "%s: OpenCL error %d", action, code);
}

moe_status check_queue(cl_command_queue queue, moe_error *error) {
    cl_command_queue_properties properties = 0;
    const cl_int code =
        clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return fail(error, MOE_INVALID,
                    "the caller's queue runs out of order; libmoe needs one that runs in order");
    return check(code, "using the caller's queue", error);
}

#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

disguise driver;
int sources_built;
char build_options[256];

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
MOE_API cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint room,
                              cl_device_id *ids, cl_uint *count) {
    return driver.no_devices ? CL_DEVICE_NOT_FOUND
                             : REAL(clGetDeviceIDs)(platform, type, room, ids, count);
}

MOE_API cl_int clGetDeviceInfo(cl_device_id id, cl_device_info name, size_t room, void *value,
                               size_t *bytes) {
    const cl_int code = REAL(clGetDeviceInfo)(id, name, room, value, bytes);
    if (name == CL_DEVICE_TYPE && driver.type)
        *(cl_device_type *)value = driver.type;
    if (name == CL_DEVICE_VENDOR_ID && driver.type)
        *(cl_uint *)value = 0;
    if (name == CL_DEVICE_MAX_WORK_GROUP_SIZE && driver.work_group_size)
        *(size_t *)value = driver.work_group_size;
    if (name == CL_DEVICE_LOCAL_MEM_SIZE && driver.local_bytes)
        *(cl_ulong *)value = driver.local_bytes;
    if (name == CL_DRIVER_VERSION && driver.version)
        snprintf(value, room, "%s", driver.version);
    return code;
}

MOE_API cl_int clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id id,
                                        cl_kernel_work_group_info name, size_t room, void *value,
                                        size_t *bytes) {
    const cl_int code = REAL(clGetKernelWorkGroupInfo)(kernel, id, name, room, value, bytes);
    if (name == CL_KERNEL_WORK_GROUP_SIZE && driver.kernel_work_group_size)
        *(size_t *)value = driver.kernel_work_group_size;
    return code;
}

MOE_API cl_program clCreateProgramWithSource(cl_context context, cl_uint count,
                                             const char **sources, const size_t *lengths,
                                             cl_int *code) {
    sources_built++;
    return REAL(clCreateProgramWithSource)(context, count, driver.source ? &driver.source : sources,
                                           lengths, code);
}

MOE_API cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *ids,
                              const char *options, void (*notify)(cl_program, void *), void *user) {
    snprintf(build_options, sizeof build_options, "%s", options);
    return REAL(clBuildProgram)(program, count, ids, options, notify, user);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

void expect_refusal(const char *spec, void *native, moe_status status, const char *words) {
    moe_device *device = NULL;
    ck_assert_int_eq(moe_open(spec, native, &device), status);
    ck_assert_msg(strstr(moe_last_error(), words), "\"%s\" lacks \"%s\"", moe_last_error(), words);
}

/* Builds a family's kernels, from the cache if it has them. */
#include "device.h"

#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name, *source;
} families[FAMILY_COUNT] = {[FAMILY_VECTOR] = {"vector", opencl_vector_source},
                            [FAMILY_TILED] = {"tiled", opencl_tiled_source},
                            [FAMILY_SKINNY] = {"skinny", opencl_skinny_source},
                            [FAMILY_MMA] = {"mma", opencl_mma_source},
                            [FAMILY_SHIFTED] = {"shifted", opencl_shifted_source}};

static moe_status fail_with_log(const opencl_device *device, opencl_family family, cl_int code,
                                moe_error *error) {
    cl_program handle = device->programs[family].handle;
    size_t bytes = 0;
    clGetProgramBuildInfo(handle, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (log)
        clGetProgramBuildInfo(handle, device->id, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    fail(error, MOE_UNAVAILABLE, "the driver could not build the %s kernels (OpenCL error %d): %s",
         families[family].name, code, log ? log : "");
    free(log);
    return MOE_UNAVAILABLE;
}

static moe_status compile(opencl_device *device, opencl_family family, moe_error *error) {
    opencl_program *program = &device->programs[family];
    const char *source = families[family].source;
    char options[256];
    snprintf(options, sizeof options,
             "-cl-std=CL1.2 -w -DLANES=%d -DTILE=%d -DTILE_ROWS=%d -DIN_FLIGHT=%d -DMOST_DIGITS=%d "
             "-DSLOT_WINDOW=%d %s",
             program->lanes, program->tile, program->tile_rows, IN_FLIGHT, MOST_DIGITS, SLOT_WINDOW,
             program->tuning ? program->tuning : "");

    const uint64_t key = cache_key(device->id, source, options);
    program->handle = cache_load(device, key, options);
    if (program->handle)
        return MOE_OK;

    cl_int code = CL_SUCCESS;
    program->handle = clCreateProgramWithSource(device->context, 1, &source, NULL, &code);
    if (code != CL_SUCCESS)
        return check(code, "creating a program", error);
    code = clBuildProgram(program->handle, 1, &device->id, options, NULL, NULL);
    if (code != CL_SUCCESS)
        return fail_with_log(device, family, code, error);
    cache_store(program->handle, device->id, key);
    return MOE_OK;
}

/* A kernel that takes many registers may not fit a work-group that the device itself allows. */
static moe_status describe_kernel(cl_device_id id, struct opencl_kernel *kernel, moe_error *error) {
    size_t sizes[3] = {0};
    size_t most_lanes = 0;
    cl_int code = clGetKernelWorkGroupInfo(kernel->handle, id, CL_KERNEL_COMPILE_WORK_GROUP_SIZE,
                                           sizeof sizes, sizes, NULL);
    kernel->lanes = sizes[0];
    code = code ? code
                : clGetKernelWorkGroupInfo(kernel->handle, id, CL_KERNEL_WORK_GROUP_SIZE,
                                           sizeof most_lanes, &most_lanes, NULL);
    code = code ? code
                : clGetKernelInfo(kernel->handle, CL_KERNEL_FUNCTION_NAME, sizeof kernel->name,
                                  kernel->name, NULL);
    if (code == CL_SUCCESS && most_lanes < kernel->lanes)
        return fail(error, MOE_UNAVAILABLE,
                    "the kernel %s needs work-groups of %zu, but the driver allows it only %zu; "
                    "MOE_OPENCL_FAMILY=vector needs none",
                    kernel->name, kernel->lanes, most_lanes);
    return check(code, "describing a kernel", error);
}

moe_status build_program(opencl_device *device, opencl_family family, moe_error *error) {
    moe_status status = compile(device, family, error);
    if (status != MOE_OK)
        return status;

    opencl_program *program = &device->programs[family];
    cl_kernel handles[MAX_KERNELS];
    cl_uint count = 0;
    const cl_int code = clCreateKernelsInProgram(program->handle, MAX_KERNELS, handles, &count);
    program->kernel_count = code == CL_SUCCESS ? count : 0;
    status = check(code, "creating the kernels", error);
    for (cl_uint i = 0; i < program->kernel_count; i++) {
        program->kernels[i].handle = handles[i];
        status = status ? status : describe_kernel(device->id, &program->kernels[i], error);
    }
    return status;
}

void release_program(opencl_program *program) {
    for (cl_uint i = 0; i < program->kernel_count; i++)
        clReleaseKernel(program->kernels[i].handle);
    if (program->handle)
        clReleaseProgram(program->handle);
}

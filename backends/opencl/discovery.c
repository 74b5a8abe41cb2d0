/* Numbers the devices of all platforms. A platform without a device is passed over. */
#include "device.h"

#include <stdio.h>
#include <string.h>

enum { MAX_PLATFORMS = 32, MAX_DEVICES = 256 };

static cl_uint at_most(cl_uint count, cl_uint limit) { return count < limit ? count : limit; }

static moe_status fail_without_devices(const cl_platform_id *platforms, cl_uint count,
                                       moe_error *error) {
    fail(error, MOE_UNAVAILABLE, "no OpenCL platform has a device; found");
    for (cl_uint i = 0; i < count; i++) {
        char name[256] = "";
        clGetPlatformInfo(platforms[i], CL_PLATFORM_NAME, sizeof name - 1, name, NULL);
        const size_t used = strlen(error->message);
        snprintf(error->message + used, sizeof error->message - used, "%s \"%s\"", i ? "," : "",
                 name);
    }
    return MOE_UNAVAILABLE;
}

moe_status find_device(int32_t ordinal, cl_device_id *id, int32_t *count, moe_error *error) {
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint platform_count = 0;
    if (clGetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count) != CL_SUCCESS ||
        platform_count == 0)
        return fail(error, MOE_UNAVAILABLE,
                    "no OpenCL driver is installed: the loader found none that works in "
                    "/etc/OpenCL/vendors or OCL_ICD_VENDORS");
    platform_count = at_most(platform_count, MAX_PLATFORMS);

    static const cl_device_type types[] = {CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_ACCELERATOR,
                                           CL_DEVICE_TYPE_CPU};
    cl_device_id devices[MAX_DEVICES];
    cl_uint total = 0;
    for (size_t pass = 0; pass < sizeof types / sizeof *types; pass++)
        for (cl_uint i = 0; i < platform_count; i++) {
            cl_device_id found[MAX_DEVICES];
            cl_uint found_count = 0;
            if (clGetDeviceIDs(platforms[i], types[pass], MAX_DEVICES, found, &found_count))
                continue;
            for (cl_uint j = 0; j < at_most(found_count, MAX_DEVICES) && total < MAX_DEVICES; j++)
                if (!memmem(devices, total * sizeof(cl_device_id), &found[j], sizeof(cl_device_id)))
                    devices[total++] = found[j]; /* a simulator may claim several types */
        }

    if (total == 0)
        return fail_without_devices(platforms, platform_count, error);
    if ((cl_uint)ordinal >= total)
        return fail(error, MOE_UNAVAILABLE, "there is no device %d: OpenCL has %u", ordinal, total);
    *id = devices[ordinal];
    *count = (int32_t)total;
    return MOE_OK;
}

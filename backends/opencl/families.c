/* Chooses kernel families and tile sizes from the device's type and limits. */
#include "device.h"

#include <CL/cl_ext.h>
#include <stdlib.h>
#include <string.h>

enum {
    TEAM_LANES = 64,       /* a whole wavefront or two warps; 32 such teams fill an NVIDIA core */
    VECTOR_TILE = 64,      /* its sums and panels take 32 KiB, a first-level cache */
    MMA_TILE = 128,        /* fixed by the layout of its warps */
    FIRST_MMA_VERSION = 8, /* the compute capability that brought bf16 and asynchronous copies */
    NVIDIA = 0x10de,       /* its PCI vendor id */
    KIB = 1024
};

/* Best first. A work-item sums 8 by 8 outputs. */
static const struct tiling {
    int tile;
    size_t lanes;
    cl_ulong local_kib;
} tilings[] = {{128, 256, 32}, {64, 64, 16}};

/* 0 on other vendors' devices. */
static cl_uint compute_capability(cl_device_id id) {
    cl_uint vendor = 0;
    cl_uint major = 0;
    clGetDeviceInfo(id, CL_DEVICE_VENDOR_ID, sizeof vendor, &vendor, NULL);
    if (vendor == NVIDIA)
        clGetDeviceInfo(id, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV, sizeof major, &major, NULL);
    return major;
}

static const struct tiling *best_tiling(cl_device_id id) {
    size_t lanes = 0;
    cl_ulong local_bytes = 0;
    clGetDeviceInfo(id, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof lanes, &lanes, NULL);
    clGetDeviceInfo(id, CL_DEVICE_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
    for (size_t i = 0; i < sizeof tilings / sizeof *tilings; i++)
        if (tilings[i].lanes <= lanes && tilings[i].local_kib * KIB <= local_bytes)
            return &tilings[i];
    return NULL;
}

moe_status choose_families(opencl_device *device, moe_error *error) {
    const char *wanted = secure_getenv("MOE_OPENCL_FAMILY");
    const bool automatic = !wanted || !*wanted;
    const bool wants_tiled = !automatic && strcmp(wanted, "tiled") == 0;
    if (!automatic && !wants_tiled && strcmp(wanted, "vector") != 0)
        return fail(error, MOE_INVALID, "MOE_OPENCL_FAMILY is \"%s\"; expected tiled or vector",
                    wanted);

    const struct tiling *tiling = best_tiling(device->id);
    if (wants_tiled && !tiling)
        return fail(error, MOE_UNAVAILABLE,
                    "MOE_OPENCL_FAMILY is tiled, which needs work-groups of 64 and 16 KiB of local "
                    "memory; this device has less");

    cl_device_type type = 0;
    clGetDeviceInfo(device->id, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    if (wants_tiled || (automatic && tiling && (type & CL_DEVICE_TYPE_GPU))) {
        /* On NVIDIA's cores, this many registers leave room for two tiles at once. */
        const cl_uint nvidia = compute_capability(device->id);
        device->programs[FAMILY_TILED] =
            (opencl_program){.lanes = TEAM_LANES,
                             .tile = tiling->tile,
                             .tuning = nvidia ? "-cl-nv-maxrregcount=128" : NULL};
        if (automatic && nvidia >= FIRST_MMA_VERSION)
            device->programs[FAMILY_MMA] = (opencl_program){.lanes = TEAM_LANES, .tile = MMA_TILE};
    } else {
        device->programs[FAMILY_VECTOR] = (opencl_program){.lanes = 1, .tile = VECTOR_TILE};
    }
    return MOE_OK;
}

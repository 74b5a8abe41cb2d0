/* Chooses kernel families and tile sizes from the device's type and limits. */
#include "device.h"

#include <CL/cl_ext.h>
#include <stdlib.h>
#include <string.h>

enum {
    GROUP_LANES = 64,      /* a whole wavefront or two warps; 32 such groups fill an NVIDIA core */
    VECTOR_TILE = 64,      /* its sums and panels take 34 KiB, a first-level cache */
    CPU_TILE = 128,        /* 132 KiB, but each operand is widened half as often */
    MMA_TILE = 128,        /* fixed by the layout of its warps */
    SKINNY_TILE = 64,      /* fixed by the layout of its work-items */
    SKINNY_ROWS = 4,       /* their sums and inputs take 64 registers */
    FIRST_MMA_VERSION = 8, /* the compute capability that brought bf16 and asynchronous copies */
    NVIDIA = 0x10de,       /* its PCI vendor id */
    KIB = 1024
};

/* Best first. A work-item sums 8 by 8 outputs. */
static const struct tiling {
    int tile;
    size_t lanes;
    cl_ulong local_kib;
    int groups_per_core;
} tilings[] = {{128, 256, 32, 2}, {64, 64, 16, 4}};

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

static void choose_for_gpu(opencl_device *device, const struct tiling *tiling, bool with_mma) {
    const cl_uint nvidia = compute_capability(device->id);
    opencl_program *programs = device->programs;
    /* On NVIDIA's cores, this many registers leave room for two tiles at once. */
    programs[FAMILY_TILED] =
        (opencl_program){GROUP_LANES,         tiling->tile,
                         tiling->tile,        tiling->groups_per_core,
                         .shortest_part = 64, .tuning = nvidia ? "-cl-nv-maxrregcount=128" : NULL};
    programs[FAMILY_SKINNY] = (opencl_program){GROUP_LANES, SKINNY_TILE, SKINNY_ROWS,
                                               .groups_per_core = 16, .shortest_part = 128};
    if (!with_mma || nvidia < FIRST_MMA_VERSION)
        return;
    programs[FAMILY_MMA] = (opencl_program){GROUP_LANES, MMA_TILE, MMA_TILE, .groups_per_core = 2,
                                            .shortest_part = 256};
    programs[FAMILY_SHIFTED] = (opencl_program){GROUP_LANES, MMA_TILE, MMA_TILE,
                                                .groups_per_core = 2, .shortest_part = 128};
}

static void choose_for_vectors(opencl_device *device, cl_device_type type) {
    cl_uint floats = 0;
    clGetDeviceInfo(device->id, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT, sizeof floats, &floats, NULL);
    const int tile = type == CL_DEVICE_TYPE_CPU ? CPU_TILE : VECTOR_TILE;
    /* A sweep's sums take 16 registers of 16 floats, or else 8 of 8. */
    const char *sweep = floats >= 16 ? "-DSWEPT_RUNS=4" : "-DSWEPT_RUNS=1";
    device->programs[FAMILY_VECTOR] = (opencl_program){
        1, tile, tile, .groups_per_core = 1, .shortest_part = 256, .tuning = sweep};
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
    if (wants_tiled || (automatic && tiling && (type & CL_DEVICE_TYPE_GPU)))
        choose_for_gpu(device, tiling, automatic);
    else
        choose_for_vectors(device, type);
    return MOE_OK;
}

/* An open OpenCL device, and what the parts of the backend offer each other. */
#ifndef MOE_OPENCL_DEVICE_H
#define MOE_OPENCL_DEVICE_H

#include <moe/backend.h>
#include <moe/opencl.h>

#include <pthread.h>

/* The ways to compute a product. A device has `vector`, or else `tiled` and `skinny`, and then
 * perhaps `mma` and `shifted` as well. */
typedef enum opencl_family {
    FAMILY_VECTOR,
    FAMILY_TILED,
    FAMILY_SKINNY,
    FAMILY_MMA,
    FAMILY_SHIFTED,
    FAMILY_COUNT
} opencl_family;

enum { MAX_KERNELS = 32, MAX_KERNEL_NAME = 32 };

/* One family's kernels. `tiled` and `vector` also hold those of all other operations. */
typedef struct opencl_program {
    int lanes;           /* LANES in kernels/team.cl; 0 if the device does not use this family */
    int tile, tile_rows; /* columns and rows in a tile of a product */
    int groups_per_core; /* how many tiles it takes to keep a core busy */
    int shortest_part;   /* the depth that takes about as long as launching sum_parts */
    const char *tuning;  /* a build option, or NULL */
    cl_program handle;
    cl_uint kernel_count;
    struct opencl_kernel {
        char name[MAX_KERNEL_NAME];
        cl_kernel handle;
        size_t lanes;
    } kernels[MAX_KERNELS];
} opencl_program;

typedef struct opencl_device {
    cl_device_id id;
    cl_context context;
    cl_command_queue queue; /* the default stream */
    cl_uint cores;
    opencl_program programs[FAMILY_COUNT];
    pthread_mutex_t launching; /* a cl_kernel holds its arguments, so threads take turns */

    cl_mem faults;                /* how many index faults the kernels have raised */
    cl_command_queue fault_queue; /* reads them without waiting for any stream */
    cl_uint faults_reported;
    pthread_mutex_t polling;
} opencl_device;

enum {
    IN_FLIGHT = 4,      /* the pieces of a row that a lane of gather loads before it stores any */
    MOST_DIGITS = 1280, /* the counters that a work-group of plan has */
    SLOT_WINDOW = 32    /* the slots among which route_grad looks for repeated ids at a time */
};

static inline cl_command_queue queue_of(const opencl_device *device, void *stream) {
    return stream ? stream : device->queue;
}

/* The family that holds the kernels of all operations. */
static inline opencl_family main_family(const opencl_device *device) {
    return device->programs[FAMILY_TILED].lanes ? FAMILY_TILED : FAMILY_VECTOR;
}

/* errors.c */
moe_status fail(moe_error *error, moe_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* MOE_OK for CL_SUCCESS. Otherwise a message that says what was being done and names the code. */
moe_status check(cl_int code, const char *action, moe_error *error);
/* Refuses a queue that runs out of order: the steps of a call rely on each other. */
moe_status check_queue(cl_command_queue queue, moe_error *error);

/* discovery.c: GPUs and accelerators of all platforms come first, then the other devices. */
moe_status find_device(int32_t ordinal, cl_device_id *id, int32_t *count, moe_error *error);

/* families.c: fills in the sizes of the programs that suit the device. */
moe_status choose_families(opencl_device *device, moe_error *error);

/* programs.c */
moe_status build_program(opencl_device *device, opencl_family family, moe_error *error);
void release_program(opencl_program *program);

/* cache.c: compiled programs on disk. A cache that cannot be used only costs time. */
uint64_t cache_key(cl_device_id id, const char *source, const char *options);
cl_program cache_load(const opencl_device *device, uint64_t key, const char *options);
void cache_store(cl_program program, cl_device_id id, uint64_t key);

/* The kernels' source for each family, embedded by the build. */
extern const char opencl_vector_source[], opencl_tiled_source[], opencl_skinny_source[],
    opencl_mma_source[], opencl_shifted_source[];

#endif

/* An open device. */
#ifndef MOE_PORTABLE_DEVICE_H
#define MOE_PORTABLE_DEVICE_H

#include <stdint.h>

enum { GPU_GRANT_PLACES = 1021 }; /* a prime, and many times the kernels that need one */
enum { GPU_MAX_CLUSTER = 8 };     /* blocks, on any device that has clusters */

typedef struct gpu_device {
    int32_t ordinal;
    int32_t processors;   /* multiprocessors, or compute units */
    int32_t capability;   /* of the hardware: 10 * major + minor */
    int32_t code_version; /* likewise, of the code that the driver chose for it */
    int32_t shared_bytes; /* the most shared memory that a block can have */
    /* The index fault: a word of mapped host memory, as kernels and as the host address it. */
    uint32_t *fault;
    uint32_t *host_fault;
    /* Kernels that have been granted all the shared memory, each at its address modulo the length.
     * One that another has displaced is granted it again. */
    const void *granted[GPU_GRANT_PLACES];
} gpu_device;

#endif

/* The allocator of a cluster that was given none. It keeps what is given back, because a driver's
 * allocations are slow and wait for the device. */
#ifndef MOE_CORE_PARALLEL_POOL_H
#define MOE_CORE_PARALLEL_POOL_H

#include <moe/parallel.h>

typedef struct pool {
    moe_device *device;
    struct block *blocks;
} pool;

moe_allocator pool_allocator(pool *from);

/* Frees every block that is not in use. */
void pool_trim(pool *from);

#endif

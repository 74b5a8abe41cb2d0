#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <moe/backend.h>

#include <stdatomic.h>

typedef struct example_device {
    atomic_bool met_bad_index;
} example_device;

extern const moe_kernel example_gather;

#endif

/* An open device: a backend, and that backend's own state. */
#ifndef MOE_CORE_DEVICE_H
#define MOE_CORE_DEVICE_H

#include "plugin.h"

#include <moe/backend.h>

struct moe_device {
    const moe_backend *backend;
    void *state;
    moe_hardware hardware;
    int32_t ordinal;
    char name[PLUGIN_NAME_SIZE];
    plugin file;
    char passed_over[sizeof(moe_error)];
};

#endif

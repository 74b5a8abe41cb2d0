/* Built several times, into plugins that each fail to open in their own way. */
#include <moe/backend.h>

#include <stdio.h>

#ifndef TABLE_SIZE
#define TABLE_SIZE sizeof(moe_backend)
#endif

#ifdef UNRESOLVED
MOE_API void vendor_driver_init(void);
#endif

static moe_status open_device(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                              moe_error *error) {
    (void)ordinal, (void)native, (void)device, (void)hardware;
#ifdef UNRESOLVED
    vendor_driver_init();
#endif
    snprintf(error->message, sizeof error->message, "the driver is not installed");
    return MOE_UNAVAILABLE;
}

const moe_backend *moe_backend_v1(void) {
    static const moe_backend backend = {.size = TABLE_SIZE, .open = open_device};
    return &backend;
}

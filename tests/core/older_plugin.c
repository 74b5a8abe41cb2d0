/* A plugin from a time when act_grad was the last operation, and had no dscale. */
#include <moe/backend.h>

static moe_status open_device(int32_t ordinal, void *native, void **device, moe_hardware *hardware,
                              moe_error *error) {
    (void)ordinal, (void)native, (void)hardware, (void)error;
    *device = NULL;
    return MOE_OK;
}

static void close_device(void *device) { (void)device; }

static int64_t accepts(void *device, const moe_op *op) {
    (void)device, (void)op;
    return 0;
}

const moe_backend *moe_backend_v1(void) {
    static const moe_kernel kernel = {"older", offsetof(moe_act_grad_args, dscale), accepts, NULL};
    static const moe_kernel *const slot[] = {&kernel, NULL};
    static const moe_slot vtable[] = {[MOE_OP_ACT_GRAD] = slot};
    static const moe_backend backend = {.size = sizeof(moe_backend),
                                        .open = open_device,
                                        .close = close_device,
                                        .vtable = vtable,
                                        .slot_count = MOE_OP_ACT_GRAD + 1};
    return &backend;
}

/* libmoe: a portable Mixture-of-Experts runtime.
 *
 * Open a device, fill in an argument struct from ops.h, ask moe_query for the workspace, and run.
 * The caller owns memory, stream and workspace. Threads may share a device. The library never
 * prints or aborts: a call that fails returns a status and leaves a message in moe_last_error. */
#ifndef MOE_MOE_H
#define MOE_MOE_H

#include "ops.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOE_API __attribute__((visibility("default")))

typedef enum moe_status {
    MOE_OK,
    MOE_INVALID,       /* a bad argument; nothing was enqueued */
    MOE_UNSUPPORTED,   /* no kernel takes these arguments; nothing was enqueued */
    MOE_UNAVAILABLE,   /* no such plugin, driver or device */
    MOE_OUT_OF_MEMORY, /* an allocation failed, or the workspace is too small */
    MOE_DEVICE_ERROR,  /* the driver reported a failure */
    MOE_INDEX_FAULT    /* an earlier call met an index out of range, and skipped it */
} moe_status;

/* The message of this thread's latest failure. */
MOE_API const char *moe_last_error(void);

/* "major.minor.patch" */
MOE_API const char *moe_version(void);

/* ---- Devices ---- */

typedef struct moe_device moe_device;

/* Opens the first device in `spec` that works. spec is a list of name[:ordinal], such as "cuda:1"
 * or "cuda,hip". NULL means the variable MOE_BACKEND or, if that is unset, "cuda,hip,opencl,cpu".
 * `native` is NULL, or an object of the backend's own API to adopt (see moe/opencl.h). */
MOE_API moe_status moe_open(const char *spec, void *native, moe_device **device);
MOE_API void moe_close(moe_device *device);

/* The strings live as long as the device. */
typedef struct moe_description {
    const char *backend;
    const char *name;        /* the hardware */
    const char *plugin;      /* the file that was loaded */
    const char *passed_over; /* earlier entries of the spec, a line each, with the reason */
    int32_t ordinal;
    int32_t device_count; /* of this backend */
    uint64_t memory_bytes;
} moe_description;

MOE_API moe_description moe_describe(const moe_device *device);

/* ---- Running operations ---- */

/* How to run a call. NULL or zeros mean the default stream, no workspace and the best kernels. */
typedef struct moe_exec {
    void *stream; /* a cudaStream_t, hipStream_t or in-order cl_command_queue */
    moe_mem workspace;
    uint64_t workspace_bytes;
    /* Pins a kernel ("sm90.gemm") or a family of them ("portable"). The steps of a recipe use it
     * where it applies. "recipe" composes a recipe from primitives alone. */
    const char *kernel;
    /* Called for each kernel that moe_query has chosen, or after moe_run enqueues it. */
    void (*on_step)(void *user, const char *operation, const char *kernel);
    void *user;
} moe_exec;

typedef struct moe_choice {
    uint64_t workspace_bytes; /* enough for any routing */
    const char *kernel;       /* its name, or "recipe" */
} moe_choice;

/* Checks a call and says what it needs. A tensor's memory may be null here, and counts as aligned.
 * `op` is the first member of an argument struct, and holds that struct's size and code. */
MOE_API moe_status moe_query(moe_device *device, const moe_op *op, const moe_exec *exec,
                             moe_choice *choice);

/* Enqueues a call. It allocates no tensor, and does not wait, read back or compile. Its launches
 * depend on shapes alone, so a captured graph replays with any routing. */
MOE_API moe_status moe_run(moe_device *device, const moe_op *op, const moe_exec *exec);

/* Waits for the stream, then reports and clears the device's index fault. */
MOE_API moe_status moe_sync(moe_device *device, void *stream);

/* Reports and clears an index fault that finished work has raised, without waiting. */
MOE_API moe_status moe_poll(moe_device *device, void *stream);

/* moe_run by type: these fill in args->op themselves. */
#define MOE_TYPED_RUN(function, type, code)                                                        \
    static inline moe_status function(moe_device *device, const type *args,                        \
                                      const moe_exec *exec) {                                      \
        type call = *args;                                                                         \
        const moe_op op = {sizeof call, code};                                                     \
        call.op = op;                                                                              \
        return moe_run(device, &call.op, exec);                                                    \
    }
MOE_TYPED_RUN(moe_route, moe_route_args, MOE_OP_ROUTE)
MOE_TYPED_RUN(moe_route_grad, moe_route_grad_args, MOE_OP_ROUTE_GRAD)
MOE_TYPED_RUN(moe_plan, moe_plan_args, MOE_OP_PLAN)
MOE_TYPED_RUN(moe_plan_chunks, moe_plan_chunks_args, MOE_OP_PLAN_CHUNKS)
MOE_TYPED_RUN(moe_plan_sorted, moe_plan_sorted_args, MOE_OP_PLAN_SORTED)
MOE_TYPED_RUN(moe_gather, moe_gather_args, MOE_OP_GATHER)
MOE_TYPED_RUN(moe_combine, moe_combine_args, MOE_OP_COMBINE)
MOE_TYPED_RUN(moe_combine_wgrad, moe_combine_wgrad_args, MOE_OP_COMBINE_WGRAD)
MOE_TYPED_RUN(moe_matmul, moe_matmul_args, MOE_OP_MATMUL)
MOE_TYPED_RUN(moe_matmul_wgrad, moe_matmul_wgrad_args, MOE_OP_MATMUL_WGRAD)
MOE_TYPED_RUN(moe_act, moe_act_args, MOE_OP_ACT)
MOE_TYPED_RUN(moe_act_grad, moe_act_grad_args, MOE_OP_ACT_GRAD)
MOE_TYPED_RUN(moe_matmul_act, moe_matmul_act_args, MOE_OP_MATMUL_ACT)
MOE_TYPED_RUN(moe_matmul_act_grad, moe_matmul_act_grad_args, MOE_OP_MATMUL_ACT_GRAD)
MOE_TYPED_RUN(moe_router, moe_router_args, MOE_OP_ROUTER)
MOE_TYPED_RUN(moe_router_grad, moe_router_grad_args, MOE_OP_ROUTER_GRAD)
MOE_TYPED_RUN(moe_experts, moe_experts_args, MOE_OP_EXPERTS)
MOE_TYPED_RUN(moe_experts_grad, moe_experts_grad_args, MOE_OP_EXPERTS_GRAD)
MOE_TYPED_RUN(moe_layer, moe_layer_args, MOE_OP_LAYER)
MOE_TYPED_RUN(moe_layer_grad, moe_layer_grad_args, MOE_OP_LAYER_GRAD)
#undef MOE_TYPED_RUN

/* ---- Memory, streams and events, for programs that do not use the vendor's API ---- */

MOE_API moe_status moe_alloc(moe_device *device, uint64_t bytes, moe_mem *mem);
MOE_API void moe_free(moe_device *device, moe_mem mem);

/* Both copy after the stream's earlier work, and return when the copy is done. */
MOE_API moe_status moe_upload(moe_device *device, void *stream, moe_mem to, const void *from,
                              uint64_t bytes);
MOE_API moe_status moe_download(moe_device *device, void *stream, void *to, moe_mem from,
                                uint64_t bytes);

MOE_API moe_status moe_stream_create(moe_device *device, void **stream);
MOE_API void moe_stream_destroy(moe_device *device, void *stream);

/* Marks the end of the work enqueued so far with a new event. */
MOE_API moe_status moe_event_record(moe_device *device, void *stream, void **event);
/* Makes the stream's later work wait for the event. */
MOE_API moe_status moe_event_await(moe_device *device, void *stream, void *event);
/* Waits for `end`, and gives the device's time since `start`. */
MOE_API moe_status moe_event_seconds(moe_device *device, void *start, void *end, double *seconds);
MOE_API void moe_event_destroy(moe_device *device, void *event);

#ifdef __cplusplus
}
#endif
#endif

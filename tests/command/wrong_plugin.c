/* The cpu backend, with further kernels that are wrong on purpose: each runs the reference and then
 * does one kind of damage. They come after the reference in their slots, so only a pin reaches
 * them. */
#include <moe/backend.h>

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const moe_backend *cpu;

static int64_t accepts(void *device, const moe_op *op) {
    return cpu->vtable[op->code][0]->accepts(device, op);
}

static int64_t declines(void *device, const moe_op *op) {
    (void)device, (void)op;
    return MOE_DECLINE;
}

static moe_status reference(const moe_launch *launch, const moe_op *op) {
    return cpu->vtable[op->code][0]->run(launch, op);
}

static float *floats(const moe_tensor *tensor) { return moe_address(tensor->mem); }

/* The tests give these kernels contiguous f32 tensors. */
#define DAMAGE(name, type, statement)                                                              \
    static moe_status run_##name(const moe_launch *launch, const moe_op *op) {                     \
        const type *args = (const type *)op;                                                       \
        const moe_status status = reference(launch, op);                                           \
        statement;                                                                                 \
        return status;                                                                             \
    }                                                                                              \
    static const moe_kernel name = {"wrong." #name, sizeof(type), accepts, run_##name}

static void scale(const moe_tensor *tensor, float factor) {
    for (int64_t i = 0; i < moe_elements(tensor); i++)
        floats(tensor)[i] *= factor;
}

static void drift_once_more(float *value) {
    static int calls;
    for (int i = calls++ % 3; i >= 0; i--)
        *value = nextafterf(*value, INFINITY);
}

/* As a kernel would that pads a tile with a neighbour's row, and multiplies that by zero. */
static void add_nothing_times_every_row(const moe_matmul_wgrad_args *args) {
    for (int64_t i = 0; i < moe_elements(&args->g); i++)
        floats(&args->dw)[0] += 0 * floats(&args->g)[i];
}

DAMAGE(zeros, moe_matmul_args, scale(&args->out, 0));
DAMAGE(coarse, moe_matmul_args, scale(&args->out, 1 + 0x1p-12F));
DAMAGE(one_element, moe_matmul_args, floats (&args->out)[5 * args->out.stride[0] + 3] += 0.01F);
DAMAGE(past_end, moe_matmul_args, floats (&args->out)[moe_elements(&args->out)] = 0);
DAMAGE(before_start, moe_matmul_args, floats (&args->out)[-1] = 0);
DAMAGE(input, moe_matmul_args, floats (&args->x)[1] = 0);
DAMAGE(workspace, moe_matmul_args,
       memset(moe_address(launch->scratch), 0, (size_t)accepts(launch->device, &args->op) + 600));
DAMAGE(drifting, moe_matmul_args, drift_once_more(floats(&args->out)));
DAMAGE(silent, moe_matmul_args, (void)args; cpu->take_fault(launch->device, NULL));
DAMAGE(crash, moe_matmul_args, (void)args; abort());
DAMAGE(neighbour, moe_matmul_wgrad_args, add_nothing_times_every_row(args));
DAMAGE(gradient, moe_matmul_wgrad_args, scale(&args->dw, 1.001F));
DAMAGE(not_quite_zero, moe_matmul_wgrad_args, floats (&args->dw)[0] += 1e-12F);
DAMAGE(map, moe_plan_args, ((int32_t *)moe_address(args->maps.slot_of_row.mem))[2] ^= 1);

/* Leaves the last row of a map as it finds it, which is right if it happens to hold -1. */
static moe_status run_unwritten(const moe_launch *launch, const moe_op *op) {
    const moe_tensor *rows = &((const moe_plan_args *)op)->maps.token_of_row;
    int32_t *last = (int32_t *)moe_address(rows->mem) + rows->shape[0] - 1;
    const int32_t found = *last;
    const moe_status status = reference(launch, op);
    *last = found;
    return status;
}

static moe_status run_failing(const moe_launch *launch, const moe_op *op) {
    (void)op;
    (void)snprintf(launch->error->message, sizeof launch->error->message, "the launch failed");
    return MOE_DEVICE_ERROR;
}

static const moe_kernel unwritten = {"wrong.unwritten", sizeof(moe_plan_args), accepts,
                                     run_unwritten};
static const moe_kernel failing = {"wrong.failing", sizeof(moe_matmul_args), accepts, run_failing};
static const moe_kernel right = {"right.always", sizeof(moe_plan_chunks_args), accepts, reference};
static const moe_kernel never = {"right.never", sizeof(moe_plan_chunks_args), declines, reference};
static const moe_kernel foreign = {"foreign.never", sizeof(moe_plan_chunks_args), declines,
                                   reference};

const moe_backend *moe_backend_v1(void) {
    static const moe_kernel *matmul[] = {
        NULL,       &zeros,    &coarse, &one_element, &past_end, &before_start, &input,
        &workspace, &drifting, &silent, &crash,       &failing,  NULL};
    static const moe_kernel *matmul_wgrad[] = {NULL, &neighbour, &gradient, &not_quite_zero, NULL};
    static const moe_kernel *plan[] = {NULL, &map, &unwritten, NULL};
    static const moe_kernel *plan_chunks[] = {NULL, &right, &never, &foreign, NULL};
    static const moe_kernel **const longer[MOE_OP_COUNT] = {[MOE_OP_MATMUL] = matmul,
                                                            [MOE_OP_MATMUL_WGRAD] = matmul_wgrad,
                                                            [MOE_OP_PLAN] = plan,
                                                            [MOE_OP_PLAN_CHUNKS] = plan_chunks};
    static moe_slot vtable[MOE_OP_COUNT];
    static moe_backend backend;

    const moe_backend *(*entry)(void) = NULL;
    *(void **)&entry = dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "moe_backend_v1");
    cpu = entry();
    for (uint32_t code = 0; code < cpu->slot_count; code++) {
        if (longer[code])
            longer[code][0] = cpu->vtable[code][0];
        vtable[code] = longer[code] ? longer[code] : cpu->vtable[code];
    }
    backend = *cpu;
    backend.vtable = vtable;
    return &backend;
}

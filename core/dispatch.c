/* The one door: checks a call, then takes the first kernel in its slot that accepts it, or else
 * its recipe. */
#include "error.h"
#include "recipes/recipes.h"
#include "validate.h"
#include "walk.h"

#include <inttypes.h>
#include <string.h>

#define RECIPE "recipe"

typedef void (*recipe)(moe_walk *walk, const moe_any_args *args);

static const recipe recipes[MOE_OP_COUNT] = {
    [MOE_OP_MATMUL_ACT] = matmul_act_recipe, [MOE_OP_MATMUL_ACT_GRAD] = matmul_act_grad_recipe,
    [MOE_OP_ROUTER] = router_recipe,         [MOE_OP_ROUTER_GRAD] = router_grad_recipe,
    [MOE_OP_EXPERTS] = experts_recipe,       [MOE_OP_EXPERTS_GRAD] = experts_grad_recipe,
    [MOE_OP_LAYER] = layer_recipe,           [MOE_OP_LAYER_GRAD] = layer_grad_recipe,
};

/* ---- Choosing a kernel ---- */

static moe_slot slot_of(const moe_device *device, uint32_t code) {
    static const moe_kernel *const empty[] = {NULL};
    const moe_backend *backend = device->backend;
    return code < backend->slot_count && backend->vtable[code] ? backend->vtable[code] : empty;
}

const char *moe_kernel_name(const moe_device *device, uint32_t code, uint32_t index) {
    if (!device || !moe_signature_of(code))
        return NULL;
    for (moe_slot slot = slot_of(device, code); *slot; slot++)
        if (index-- == 0)
            return (*slot)->name;
    return index == 0 && recipes[code] ? RECIPE : NULL;
}

/* Whether `pin` is the kernel's name or its family. */
static bool pins(const char *pin, const moe_kernel *kernel) {
    const size_t length = strlen(pin);
    return strncmp(kernel->name, pin, length) == 0 &&
           (kernel->name[length] == '\0' || kernel->name[length] == '.');
}

static const moe_kernel *first_accepting(const moe_device *device, const moe_op *op,
                                         const char *pin, int64_t *scratch_bytes) {
    for (moe_slot slot = slot_of(device, op->code); *slot; slot++) {
        const moe_kernel *kernel = *slot;
        if ((pin && !pins(pin, kernel)) || !zero_from(op, kernel->args_size, op->size))
            continue;
        *scratch_bytes = kernel->accepts(device->state, op);
        if (*scratch_bytes >= 0)
            return kernel;
    }
    return NULL;
}

/* A pin on the caller's own operation is strict: a primitive must run on it, and so must a recipe
 * whose slot has a kernel of exactly that name. Any other pin is for a recipe's steps. */
static moe_status check_pin(const moe_device *device, uint32_t code, const char *pin,
                            bool *strict) {
    *strict = !recipes[code];
    bool known = !*strict && strcmp(pin, RECIPE) == 0;
    for (uint32_t other = 1; other < MOE_OP_COUNT; other++) {
        for (moe_slot slot = slot_of(device, other); *slot; slot++) {
            known = known || (pins(pin, *slot) && (other == code || recipes[code]));
            *strict = *strict || (other == code && strcmp(pin, (*slot)->name) == 0);
        }
    }
    if (known)
        return MOE_OK;
    char names[sizeof(moe_error)] = "";
    for (uint32_t i = 0; moe_kernel_name(device, code, i); i++)
        append(names, sizeof names, "%s%s", i ? ", " : "", moe_kernel_name(device, code, i));
    return fail(MOE_INVALID, "%s has no kernel \"%s\"; it has %s", device->name, pin, names);
}

/* ---- Walking ---- */

moe_mem walk_take(moe_walk *walk, uint64_t bytes) {
    const moe_mem mem = {walk->workspace.handle, walk->workspace.offset + walk->used};
    walk->used += (bytes + WORKSPACE_ALIGNMENT - 1) / WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT;
    if (walk->peak < walk->used)
        walk->peak = walk->used;
    return mem;
}

/* One run of a kernel. */
typedef struct moe_kernel_run {
    const moe_kernel *kernel;
    moe_mem scratch;
    const moe_op *op, *rider;
} moe_kernel_run;

/* The longest recipe, layer_grad from primitives alone, has 17. */
enum { MOST_STEPS = 20 };

struct moe_runs {
    int count, copied;
    moe_kernel_run runs[MOST_STEPS];
    moe_any_args copies[MOST_STEPS];
};

static const moe_op *copy_op(struct moe_runs *list, const moe_op *op) {
    return op ? memcpy(&list->copies[list->copied++], op, op->size) : NULL;
}

static moe_status list_run(struct moe_runs *list, moe_kernel_run run) {
    if (list->copied + 1 + (run.rider != NULL) > MOST_STEPS)
        return fail(MOE_UNSUPPORTED, "the call takes more than %d steps", MOST_STEPS);
    run.op = copy_op(list, run.op);
    run.rider = copy_op(list, run.rider);
    list->runs[list->count++] = run;
    return MOE_OK;
}

/* Runs a kernel. What the backend holds back is enqueued if this is the `last`, or if it fails. */
static moe_status launch(const moe_walk *walk, moe_kernel_run run, bool last) {
    const moe_device *device = walk->device;
    void *stream = walk->exec->stream;
    const moe_launch details = {device->state, stream, run.scratch, thread_error(), run.rider};
    const moe_status status = run.kernel->run(&details, run.op);
    if (!device->backend->flush || (status == MOE_OK && !last))
        return status;
    if (status == MOE_OK)
        return device->backend->flush(device->state, stream, thread_error());
    moe_error later;
    device->backend->flush(device->state, stream, &later);
    return status;
}

static void choose_kernel(moe_walk *walk, const moe_kernel *kernel, const moe_op *op,
                          int64_t scratch_bytes, const moe_op **rider) {
    const char *pin = walk->exec->kernel;
    const moe_device *device = walk->device;
    moe_kernel_run run = {kernel, walk_take(walk, (uint64_t)scratch_bytes), op, NULL};
    int64_t unused = 0;
    if (rider && device->backend->carries && (!pin || pins(pin, kernel)) &&
        device->backend->carries(device->state, kernel, op,
                                 first_accepting(device, *rider, pin, &unused), *rider)) {
        run.rider = *rider;
        *rider = NULL;
    }
    if (walk->runs)
        walk->status = list_run(walk->runs, run);
    else if (walk->launching)
        walk->status = launch(walk, run, true);
}

/* Runs a checked call, and returns the name of what ran it. If its kernel carries the `rider`,
 * which is optional, that becomes NULL. A recipe's steps are not offered it. */
static const char *dispatch(moe_walk *walk, const moe_any_args *args, bool strict,
                            const moe_op **rider) {
    const char *pin = walk->exec->kernel;
    const recipe composed = strict ? NULL : recipes[args->op.code];
    int64_t scratch_bytes = 0;
    const moe_kernel *kernel = first_accepting(walk->device, &args->op, pin, &scratch_bytes);
    if (!kernel && pin && !strict && !composed)
        kernel = first_accepting(walk->device, &args->op, NULL, &scratch_bytes);

    const uint64_t used = walk->used;
    if (kernel)
        choose_kernel(walk, kernel, &args->op, scratch_bytes, rider);
    else if (composed)
        composed(walk, args);
    else if (strict)
        walk->status = fail(MOE_UNSUPPORTED, "kernel \"%s\" declines these arguments", pin);
    else
        walk->status =
            fail(MOE_UNSUPPORTED, "no kernel of %s takes these arguments", walk->device->name);
    walk->used = used;
    return kernel ? kernel->name : RECIPE;
}

static moe_status check(moe_any_args *args, call_facts *facts) {
    const moe_status status = check_operands(args, facts);
    return status == MOE_OK ? check_rules(args, facts) : status;
}

/* Puts the operation's name before the message of a failure. */
static moe_status named(moe_status status, const moe_op *op) {
    if (status == MOE_OK)
        return MOE_OK;
    return fail(status, "%s: %s", moe_signature_of(op->code)->name, moe_last_error());
}

/* Whether the walk is still sound after checking this step, and the step has anything to write. */
static bool check_step(moe_walk *walk, moe_any_args *args) {
    if (walk->status != MOE_OK)
        return false;
    call_facts facts;
    walk->status = named(check(args, &facts), &args->op);
    return walk->status == MOE_OK && facts.writes;
}

static void run_step(moe_walk *walk, const moe_any_args *args, const moe_op **rider) {
    if (walk->status != MOE_OK)
        return;
    dispatch(walk, args, false, rider);
    named(walk->status, &args->op);
}

void walk_step(moe_walk *walk, moe_any_args *args) {
    if (check_step(walk, args))
        run_step(walk, args, NULL);
}

void walk_together(moe_walk *walk, moe_any_args *first, moe_any_args *second) {
    const bool first_writes = check_step(walk, first);
    const moe_op *rider = check_step(walk, second) ? &second->op : NULL;
    if (first_writes)
        run_step(walk, first, rider ? &rider : NULL);
    if (rider)
        run_step(walk, second, NULL);
}

/* ---- The caller's call ---- */

static moe_status copy_args(const moe_device *device, const moe_op *op, moe_any_args *args) {
    if (!device || !op)
        return fail(MOE_INVALID, "%s is null", device ? "op" : "device");
    const moe_signature *signature = moe_signature_of(op->code);
    if (!signature)
        return fail(MOE_INVALID, "op.code is %u, expected a moe_op_code", op->code);
    const uint32_t size = signature->args_size;
    if (op->size < size)
        return fail(MOE_INVALID, "%s: op.size is %u, expected %u", signature->name, op->size, size);
    if (!zero_from(op, size, op->size))
        return fail(MOE_UNSUPPORTED, "%s: op.size is %u, with options newer than libmoe %s",
                    signature->name, op->size, moe_version());
    memcpy(args, op, size);
    args->op.size = size;
    return MOE_OK;
}

static moe_status check_workspace(const moe_device *device, const moe_exec *exec, uint64_t needed) {
    if (needed > exec->workspace_bytes)
        return fail(MOE_OUT_OF_MEMORY,
                    "the workspace has %" PRIu64 " bytes, but moe_query asks for %" PRIu64,
                    exec->workspace_bytes, needed);
    if (needed > 0 && !exec->workspace.handle)
        return fail(MOE_INVALID, "the workspace is null");
    return needed ? check_extent(device, "the workspace", exec->workspace, needed, true) : MOE_OK;
}

static moe_status walk_call(moe_device *device, moe_any_args *args, const moe_exec *exec,
                            bool launching, moe_choice *choice) {
    static const moe_exec defaults = {0};
    if (!exec)
        exec = &defaults;
    *choice = (moe_choice){0, "none"};
    call_facts facts;
    bool strict = false;
    moe_status status = check(args, &facts);
    if (status == MOE_OK && launching)
        status = check_memory(device, args);
    if (status == MOE_OK && exec->kernel)
        status = check_pin(device, args->op.code, exec->kernel, &strict);
    if (status != MOE_OK || !facts.writes)
        return status;

    struct moe_runs list;
    list.count = list.copied = 0;
    moe_walk walk = {.device = device,
                     .exec = exec,
                     .runs = &list,
                     .workspace = aligned_workspace(device, exec->workspace)};
    choice->kernel = dispatch(&walk, args, strict, NULL);
    choice->workspace_bytes = walk.peak ? walk.peak + WORKSPACE_ALIGNMENT : 0;
    status = walk.status;
    if (status == MOE_OK && launching)
        status = check_workspace(device, exec, choice->workspace_bytes);

    for (int i = 0; i < list.count && status == MOE_OK; i++) {
        const moe_kernel_run run = list.runs[i];
        if (launching)
            status = launch(&walk, run, exec->on_step || i + 1 == list.count);
        if (status != MOE_OK && run.op->code != args->op.code)
            named(status, run.op);
        if (status == MOE_OK && exec->on_step)
            exec->on_step(exec->user, moe_signature_of(run.op->code)->name, run.kernel->name);
    }
    return status;
}

static moe_status enter(moe_device *device, const moe_op *op, const moe_exec *exec, bool launching,
                        moe_choice *choice) {
    moe_any_args args;
    const moe_status status = copy_args(device, op, &args);
    return status == MOE_OK ? named(walk_call(device, &args, exec, launching, choice), op) : status;
}

moe_status moe_query(moe_device *device, const moe_op *op, const moe_exec *exec,
                     moe_choice *choice) {
    return choice ? enter(device, op, exec, false, choice) : fail(MOE_INVALID, "choice is null");
}

moe_status moe_run(moe_device *device, const moe_op *op, const moe_exec *exec) {
    moe_choice choice;
    return enter(device, op, exec, true, &choice);
}

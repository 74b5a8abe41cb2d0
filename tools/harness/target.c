#include "target.h"

#include <stdlib.h>

bool target_open(target *on, const char *spec, bool exact) {
    *on = (target){.exact = exact, .lock = PTHREAD_MUTEX_INITIALIZER};
    return succeeded(moe_open(spec, NULL, &on->device));
}

void target_close(target *on) {
    if (on->arena_bytes)
        moe_free(on->device, on->arena);
    if (on->device)
        moe_close(on->device);
    on->device = NULL;
    on->arena_bytes = 0;
}

static void note_step(void *user, const char *operation, const char *kernel) {
    steps *found = user;
    if (found->count < (int)COUNT_OF(found->list))
        found->list[found->count++] = (struct step){operation, kernel};
}

moe_status query_steps(moe_device *device, const moe_op *op, const char *kernel, moe_choice *choice,
                       steps *found) {
    const moe_exec exec = {.kernel = kernel, .on_step = note_step, .user = found};
    found->count = 0;
    return moe_query(device, op, &exec, choice);
}

void append_steps(text *to, const steps *found) {
    for (int i = 0; i < found->count; i++)
        append(to, "%s%s:%s", i ? " " : "", found->list[i].operation, found->list[i].kernel);
}

bool kernel_matches(const char *kernel, const char *name) {
    const size_t length = strlen(name);
    return strncmp(kernel, name, length) == 0 && (kernel[length] == '\0' || kernel[length] == '.');
}

/* A range of host bytes and its place on the device. */
typedef struct piece {
    char *host;
    moe_mem mem;
    uint64_t bytes;
    bool comes_back;
} piece;

typedef struct placement {
    moe_any_args args;
    moe_exec exec;
    piece pieces[MAX_OPERANDS + 3];
    int piece_count;
} placement;

static moe_mem beyond(moe_mem mem, uint64_t bytes) {
    return (moe_mem){mem.handle, mem.offset + bytes};
}

static moe_status place_in_arena(target *on, const call *of, char *image, char *workspace,
                                 placement *at) {
    const uint64_t image_bytes = (uint64_t)of->image_bytes;
    const uint64_t workspace_bytes = at->exec.workspace_bytes;
    const uint64_t needed = image_bytes + workspace_bytes + GUARD_BYTES;
    if (needed > on->arena_bytes) {
        if (on->arena_bytes)
            moe_free(on->device, on->arena);
        on->arena_bytes = 0;
        const moe_status status = moe_alloc(on->device, needed + needed / 2, &on->arena);
        if (status != MOE_OK)
            return status;
        on->arena_bytes = needed + needed / 2;
    }
    at->args = call_args(of, on->arena);
    at->exec.workspace = beyond(on->arena, image_bytes);
    at->pieces[at->piece_count++] = (piece){image, on->arena, image_bytes, true};
    at->pieces[at->piece_count++] = (piece){workspace, at->exec.workspace, workspace_bytes, false};
    at->pieces[at->piece_count++] =
        (piece){workspace + workspace_bytes, beyond(at->exec.workspace, workspace_bytes),
                GUARD_BYTES, true};
    return MOE_OK;
}

static moe_status add_allocation(target *on, placement *at, piece next, moe_mem *mem) {
    const moe_status status = next.bytes ? moe_alloc(on->device, next.bytes, &next.mem) : MOE_OK;
    if (status == MOE_OK && next.bytes)
        at->pieces[at->piece_count++] = next;
    *mem = next.mem;
    return status;
}

static moe_status place_exactly(target *on, const call *of, char *image, char *workspace,
                                placement *at) {
    at->args = of->args;
    FOR_OPERANDS(each, of) {
        moe_mem *mem = &tensor_in(&at->args, each)->mem;
        const operand *add = call_operand(of, "add");
        if (add && add != each && add->tensor.mem.offset == each->tensor.mem.offset) {
            *mem = tensor_in(&at->args, add)->mem;
            continue;
        }
        const uint64_t shift = (uint64_t)of->spec.shift * moe_dtype_bytes(each->tensor.dtype);
        const piece whole = {image + each->tensor.mem.offset - shift,
                             .bytes = shift + (uint64_t)extent_bytes(&each->tensor), true};
        const moe_status status = add_allocation(on, at, whole, mem);
        if (status != MOE_OK)
            return status;
        mem->offset += shift;
    }
    return add_allocation(on, at, (piece){workspace, .bytes = at->exec.workspace_bytes},
                          &at->exec.workspace);
}

static moe_status run_placed(moe_device *device, const placement *at) {
    const piece *end = at->pieces + at->piece_count;
    moe_status status = MOE_OK;
    for (const piece *each = at->pieces; each < end && status == MOE_OK; each++)
        status = moe_upload(device, NULL, each->mem, each->host, each->bytes);
    if (status == MOE_OK)
        status = moe_run(device, &at->args.op, &at->exec);
    if (status != MOE_OK)
        return status;
    const moe_status outcome = moe_sync(device, NULL);
    status = outcome == MOE_INDEX_FAULT ? MOE_OK : outcome;
    for (const piece *each = at->pieces; each < end && status == MOE_OK; each++)
        if (each->comes_back)
            status = moe_download(device, NULL, each->host, each->mem, each->bytes);
    return status == MOE_OK ? outcome : status;
}

moe_status target_run(target *on, const call *of, const char *kernel, char *image, int poison) {
    placement at = {.exec = {.kernel = kernel}};
    moe_choice choice;
    moe_status status = moe_query(on->device, &of->args.op, &at.exec, &choice);
    if (!succeeded(status))
        return status;
    at.exec.workspace_bytes = choice.workspace_bytes;
    char *workspace = allocate(choice.workspace_bytes + GUARD_BYTES, 1);
    memset(workspace, poison, choice.workspace_bytes + GUARD_BYTES);

    pthread_mutex_lock(&on->lock);
    status = (on->exact ? place_exactly : place_in_arena)(on, of, image, workspace, &at);
    if (status == MOE_OK)
        status = run_placed(on->device, &at);
    (void)succeeded(status);
    for (int i = 0; on->exact && i < at.piece_count; i++)
        moe_free(on->device, at.pieces[i].mem);
    pthread_mutex_unlock(&on->lock);

    for (int i = 0; i < GUARD_BYTES; i++)
        if (workspace[choice.workspace_bytes + (uint64_t)i] != (char)poison) {
            fail("a write %d bytes past the end of the workspace", i);
            status = MOE_OUT_OF_MEMORY;
            break;
        }
    free(workspace);
    return status;
}

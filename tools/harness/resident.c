#include "resident.h"

#include "inputs.h"

#include <stdlib.h>

enum {
    POOL_PERIOD = 262139,
    EXPERT_STEP = 1009 /* between the starts of two experts in the pool */
};

moe_tensor resident_tensor(const resident *on, const operand *which) {
    return *(const moe_tensor *)((const char *)&on->args + which->info->offset);
}

bool download_tensor(moe_device *device, moe_tensor tensor, moe_tensor *copy) {
    *copy = with_memory(tensor);
    return succeeded(
        moe_download(device, NULL, copy->mem.handle, tensor.mem, (uint64_t)extent_bytes(&tensor)));
}

/* Every pool is new, so what an earlier call has left in device memory is never a right answer. */
static moe_mem make_pool(const operand *which, int64_t bytes) {
    static uint64_t pools;
    const int64_t width = larger(moe_dtype_bytes(which->tensor.dtype), 1);
    char *pool = allocate((size_t)bytes, 1);
    const moe_tensor period =
        moe_matrix(moe_pointer(pool), which->tensor.dtype, 1, smaller(POOL_PERIOD, bytes / width));
    rng random = rng_for(pools++, "pool");
    fill_normal(&period, &random, deviation_of(which));
#pragma omp parallel for if (bytes > 1 << 24)
    for (int64_t at = POOL_PERIOD * width; at < bytes; at += POOL_PERIOD * width)
        memcpy(pool + at, pool, (size_t)smaller(POOL_PERIOD * width, bytes - at));
    return moe_pointer(pool);
}

/* The device spreads data far sooner than the host can send it. */
static bool copy_rows(moe_device *device, moe_tensor from, moe_tensor to) {
    const moe_gather_args copy = {{sizeof copy, MOE_OP_GATHER}, .src = from, .out = to};
    return succeeded(moe_run(device, &copy.op, NULL));
}

/* All that a tensor spans, gaps included. */
static int64_t extent_of(const moe_tensor *tensor) {
    return extent_bytes(tensor) / larger(moe_dtype_bytes(tensor->dtype), 1);
}

static moe_tensor rows_at(moe_mem mem, int32_t dtype, int64_t rows, int64_t length, int64_t step) {
    moe_tensor made = moe_matrix(mem, dtype, rows, length);
    made.stride[0] = step;
    return made;
}

/* Fills a tensor from `source`, a pool's period at a time. */
static bool copy_periods(moe_device *device, moe_mem source, int64_t step, moe_tensor to) {
    const int64_t whole = extent_of(&to) / POOL_PERIOD;
    const int64_t rest = extent_of(&to) % POOL_PERIOD;
    const moe_tensor from = rows_at(source, to.dtype, whole, POOL_PERIOD, step);
    const moe_tensor onto = moe_matrix(to.mem, to.dtype, whole, POOL_PERIOD);
    return (!whole || copy_rows(device, from, onto)) &&
           (!rest || copy_rows(device, moe_matrix(part_of(from, whole, 1).mem, to.dtype, 1, rest),
                               moe_matrix(part_of(onto, whole, 1).mem, to.dtype, 1, rest)));
}

static bool upload_operand(const resident *on, const operand *which) {
    const moe_tensor *host = &on->host[which - on->of->operands];
    const moe_tensor tensor = resident_tensor(on, which);
    if (moe_present(host) && host->rank < 3)
        return succeeded(moe_upload(on->device, NULL, tensor.mem, host->mem.handle,
                                    (uint64_t)extent_bytes(host)));

    const bool streamed = !moe_present(host);
    const int64_t bytes =
        streamed ? smaller(extent_of(&tensor), POOL_PERIOD) * moe_dtype_bytes(tensor.dtype)
                 : extent_bytes(host);
    moe_mem pool = {0};
    if (!succeeded(moe_alloc(on->device, (uint64_t)larger(bytes, 1), &pool)))
        return false;
    void *made = streamed ? make_pool(which, bytes).handle : NULL;
    bool ok = succeeded(
        moe_upload(on->device, NULL, pool, streamed ? made : host->mem.handle, (uint64_t)bytes));
    if (streamed) {
        ok = ok && copy_periods(on->device, pool, 0, tensor);
    } else {
        const moe_tensor one = part_of(tensor, 0, 1);
        const int64_t experts = tensor.shape[0];
        ok = ok &&
             copy_rows(
                 on->device, rows_at(pool, tensor.dtype, experts, extent_of(&one), EXPERT_STEP),
                 rows_at(tensor.mem, tensor.dtype, experts, extent_of(&one), tensor.stride[0]));
    }
    ok = ok && succeeded(moe_sync(on->device, NULL));
    moe_free(on->device, pool);
    free(made);
    return ok;
}

static moe_tensor generate(const call *of, const operand *which) {
    moe_tensor host = which->tensor;
    const bool wide_rows = which->axes[1] && which->axes[1] != 'K';
    if (!wide_rows) {
        host = with_memory(host);
        fill_operand(of, which, &host, (uint64_t)of->spec.seed);
        return host;
    }
    if (strchr("TR", which->axes[0]) && !is_named(which, "logits") && !needs_steering(of))
        return (moe_tensor){0};
    if (host.rank == 3)
        host.stride[0] = EXPERT_STEP;
    host.mem = make_pool(which, extent_bytes(&host));
    return host;
}

static moe_tensor host_named(const resident *on, const char *name) {
    const operand *which = call_operand(on->of, name);
    return which ? on->host[which - on->of->operands] : (moe_tensor){0};
}

/* Makes the inputs that depend on other inputs. */
static bool derive_inputs(const resident *on) {
    const moe_tensor logits = host_named(on, "logits");
    const moe_tensor x = host_named(on, "x");
    const moe_tensor router = host_named(on, "router");
    const moe_tensor ids = host_named(on, "ids");
    const moe_tensor weights = host_named(on, "weights");
    if (needs_steering(on->of))
        steer(on->of, moe_present(&x) ? &x : &logits, &router);
    return on->of->spec.code != MOE_OP_LAYER_GRAD || !moe_present(&logits) ||
           weigh_slots(on->of, &logits, &ids, &weights);
}

static bool allocate_tensor(moe_device *device, int32_t shift, moe_tensor *tensor) {
    const uint64_t shift_bytes = (uint64_t)shift * moe_dtype_bytes(tensor->dtype);
    const uint64_t bytes = (uint64_t)larger(extent_bytes(tensor), 1) + shift_bytes;
    const bool ok = succeeded(moe_alloc(device, bytes, &tensor->mem));
    tensor->mem.offset += shift_bytes;
    return ok;
}

bool resident_create(resident *made, moe_device *device, const test_case *spec,
                     const resident *lender) {
    *made = (resident){.device = device, .of = call_create(spec, NULL, NULL)};
    made->args = made->of->args;
    for (int i = 0; i < made->of->operand_count; i++) {
        const operand *each = &made->of->operands[i];
        moe_tensor *tensor = tensor_in(&made->args, each);
        if (lender && tensor->rank == 3) {
            *tensor = resident_tensor(lender, each);
            continue;
        }
        made->owned[i] = allocate_tensor(device, spec->shift, tensor);
        if (!made->owned[i])
            return fail("%s: %s", each->info->name, failure());
    }
    for (int i = 0; i < made->of->operand_count; i++)
        if (made->owned[i] && made->of->operands[i].read)
            made->host[i] = generate(made->of, &made->of->operands[i]);
    bool ok = derive_inputs(made);
    for (int i = 0; ok && i < made->of->operand_count; i++)
        if (made->owned[i] && made->of->operands[i].read)
            ok = upload_operand(made, &made->of->operands[i]);
    return ok;
}

bool resident_copy(resident *made, const resident *original) {
    *made = (resident){original->device, original->of, original->args, .is_copy = true};
    for (int i = 0; i < made->of->operand_count; i++) {
        const operand *each = &made->of->operands[i];
        moe_tensor *tensor = tensor_in(&made->args, each);
        const moe_mem source = tensor->mem;
        made->owned[i] = allocate_tensor(made->device, made->of->spec.shift, tensor);
        if (!made->owned[i] ||
            (each->read && !copy_periods(made->device, source, POOL_PERIOD, *tensor)))
            return fail("%s: %s", each->info->name, failure());
    }
    return true;
}

void resident_destroy(resident *made) {
    for (int i = 0; made->of && i < made->of->operand_count; i++) {
        moe_tensor tensor = resident_tensor(made, &made->of->operands[i]);
        tensor.mem.offset -= (uint64_t)made->of->spec.shift * moe_dtype_bytes(tensor.dtype);
        if (made->owned[i])
            moe_free(made->device, tensor.mem);
        free(made->host[i].mem.handle);
    }
    if (!made->is_copy)
        call_destroy(made->of);
    made->of = NULL;
}

bool resident_reset(const resident *on) {
    FOR_OPERANDS(each, on->of)
        if (each->read && each->written && !upload_operand(on, each))
            return false;
    return true;
}

bool resident_learn_routing(resident *on, const moe_exec *exec) {
    const test_case *spec = &on->of->spec;
    const operand *given = call_operand(on->of, "ids");
    if (!call_routes(on->of))
        return true;
    moe_any_args args = on->args;
    moe_tensor ids = moe_matrix((moe_mem){0}, MOE_I32, spec->tokens, spec->routing.top_k);
    if (given)
        ids = resident_tensor(on, given);
    else if (allocate_tensor(on->device, 0, &ids))
        args.layer.ids = ids; /* only the layer can do without them */
    else
        return false;

    moe_tensor picked = {0};
    const bool ok = succeeded(moe_run(on->device, &args.op, exec)) &&
                    succeeded(moe_sync(on->device, NULL)) &&
                    download_tensor(on->device, ids, &picked);
    if (ok) {
        routing old = on->of->plan;
        const moe_tensor narrow =
            moe_matrix(moe_pointer(old.ids), MOE_I32, ids.shape[0], ids.shape[1]);
        copy_tensor(&narrow, &picked);
        on->of->plan = routing_make(spec, old.ids, NULL);
        routing_free(&old);
    }
    free(picked.mem.handle);
    if (!given)
        moe_free(on->device, ids.mem);
    return ok;
}

/* Runs each kind of case file as calls of the library. After the first failure every step does
 * nothing, so a kind reads as a straight list of calls. */
#include "case_file.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct job {
    const case_file *file;
    moe_device *device;
    tensor_set *results;
    moe_mem allocations[64];
    int allocation_count;
    bool ok;
} job;

#define HEADER(args, code) .op = {sizeof(args), code}

static moe_mem device_memory(job *run, uint64_t bytes) {
    moe_mem mem = {0};
    if (run->ok && bytes) {
        run->ok = succeeded(moe_alloc(run->device, bytes, &mem));
        if (run->ok)
            run->allocations[run->allocation_count++] = mem;
    }
    return mem;
}

static moe_tensor input(job *run, const char *name) {
    moe_tensor tensor = case_file_input(run->file, name);
    const void *host = tensor.mem.handle;
    const uint64_t bytes = (uint64_t)extent_bytes(&tensor);
    tensor.mem = device_memory(run, bytes);
    run->ok = run->ok && succeeded(moe_upload(run->device, NULL, tensor.mem, host, bytes));
    return tensor;
}

/* For x and y, which the library's messages would call src or out. */
static moe_tensor input_rows(job *run, const char *name) {
    const moe_tensor rows = input(run, name);
    if (run->ok && rows.rank != 2)
        run->ok = fail("%s has rank %d, expected 2", name, rows.rank);
    if (run->ok && run->file->kind == KIND_PERMUTE && !is_float(rows.dtype))
        run->ok =
            fail("%s has dtype %s, expected f32, f16 or bf16", name, moe_dtype_name(rows.dtype));
    return rows;
}

/* Outputs start without memory. They get it in submit, once the library has accepted the shapes. */
static moe_tensor like(moe_tensor tensor) {
    tensor.mem = (moe_mem){0};
    return tensor;
}

static moe_tensor vector(int32_t dtype, int64_t length) {
    return moe_vector((moe_mem){0}, dtype, length);
}

static moe_tensor matrix(int32_t dtype, int64_t rows, int64_t columns) {
    return moe_matrix((moe_mem){0}, dtype, rows, columns);
}

static moe_tensor as(int32_t dtype, moe_tensor tensor) {
    tensor.dtype = dtype;
    return like(tensor);
}

static void submit(job *run, moe_op *op) {
    const moe_signature *signature = moe_signature_of(op->code);
    moe_choice choice = {0};
    run->ok = run->ok && succeeded(moe_query(run->device, op, NULL, &choice));
    for (uint32_t i = 0; run->ok && i < signature->operand_count; i++) {
        moe_tensor *tensor = (moe_tensor *)((char *)op + signature->operands[i].offset);
        if (!tensor->mem.handle)
            tensor->mem = device_memory(run, (uint64_t)extent_bytes(tensor));
    }
    const moe_exec exec = {.workspace = device_memory(run, choice.workspace_bytes),
                           .workspace_bytes = choice.workspace_bytes};
    run->ok = run->ok && succeeded(moe_run(run->device, op, &exec)) &&
              succeeded(moe_sync(run->device, NULL));
}

static void result(job *run, const char *name, moe_tensor tensor) {
    if (!run->ok || !moe_present(&tensor))
        return;
    const moe_tensor *host = set_try_add(run->results, name, tensor);
    run->ok = host && succeeded(moe_download(run->device, NULL, host->mem.handle, tensor.mem,
                                             (uint64_t)extent_bytes(&tensor)));
}

static moe_maps maps_for(moe_tensor ids, int64_t experts, int64_t rows) {
    return (moe_maps){.counts = vector(MOE_I32, experts),
                      .offsets = vector(MOE_I32, experts + 1),
                      .row_of_slot = as(MOE_I32, ids),
                      .slot_of_row = vector(MOE_I32, rows),
                      .token_of_row = vector(MOE_I32, rows)};
}

static void run_route(job *run) {
    const moe_routing routing = run->file->options.routing;
    const moe_tensor logits = input(run, "logits");
    moe_route_args route = {HEADER(route, MOE_OP_ROUTE),
                            routing,
                            logits,
                            input(run, "bias"),
                            .ids = matrix(MOE_I32, logits.shape[0], routing.top_k),
                            .weights = matrix(MOE_F32, logits.shape[0], routing.top_k)};
    submit(run, &route.op);
    result(run, "ids", route.ids);
    result(run, "weights", route.weights);

    moe_route_grad_args grad = {HEADER(grad, MOE_OP_ROUTE_GRAD),
                                routing,
                                logits,
                                route.ids,
                                .dweights = input(run, "dweights"),
                                .dlogits = as(MOE_F32, logits)};
    if (!moe_present(&grad.dweights))
        return;
    submit(run, &grad.op);
    result(run, "dlogits", grad.dlogits);
}

static int64_t count_local_experts(job *run) {
    const int64_t experts = run->file->options.experts;
    const moe_tensor map = case_file_input(run->file, "expert_map");
    if (!moe_present(&map))
        return experts;
    if (map.rank != 1 || map.shape[0] != experts) {
        run->ok = fail("expert_map: expected one entry for each of %" PRId64 " experts", experts);
        return 0;
    }
    int64_t local = 0;
    for (int64_t expert = 0; expert < experts; expert++)
        local += load_value(&map, expert, 0) >= 0;
    return local;
}

/* The plan's R, from the counts of a plan that has no padding and so is as small as the file. */
static int64_t count_rows(job *run, moe_plan_args packed) {
    const test_case *options = &run->file->options;
    packed.align = packed.capacity = 0;
    packed.maps.slot_of_row = packed.maps.token_of_row = (moe_tensor){0};
    submit(run, &packed.op);
    result(run, "counts", packed.maps.counts);
    const moe_tensor counts = set_find(run->results, "counts");
    int64_t rows = 0;
    for (int64_t expert = 0; run->ok && expert < counts.shape[0]; expert++)
        rows += options->capacity
                    ? options->capacity
                    : round_up((int64_t)load_value(&counts, expert, 0), larger(options->align, 1));
    return rows;
}

static void run_permute(job *run) {
    const test_case *options = &run->file->options;
    const moe_tensor ids = input(run, "ids");
    const moe_tensor y = input_rows(run, "y");
    const int64_t local = count_local_experts(run);

    moe_plan_args plan = {HEADER(plan, MOE_OP_PLAN),
                          options->align,
                          options->capacity,
                          .ids = ids,
                          .expert_map = input(run, "expert_map"),
                          maps_for(ids, local, 0)};
    const int64_t rows = count_rows(run, plan);
    if (rows == 0)
        plan.align = 0; /* nothing is padded, so no room is kept for it */
    if (run->ok && y.shape[1] == 0)
        run->ok = fail("y: expected rows with at least one column");
    if (run->ok && rows != y.shape[0])
        run->ok = fail("y has %" PRId64 " rows, but the plan has %" PRId64, y.shape[0], rows);
    plan.maps =
        maps_for(ids, local, moe_plan_rows(moe_elements(&ids), local, plan.align, plan.capacity));
    submit(run, &plan.op);
    result(run, "offsets", plan.maps.offsets);

    const moe_tensor x = input_rows(run, "x");
    const moe_tensor row_of_slot = plan.maps.row_of_slot;
    moe_gather_args gather = {HEADER(gather, MOE_OP_GATHER), x,
                              moe_vector(plan.maps.token_of_row.mem, MOE_I32, rows),
                              .row_of_slot = row_of_slot, .out = matrix(x.dtype, rows, x.shape[1])};
    submit(run, &gather.op);
    result(run, "rows", gather.out);

    moe_combine_args combine = {HEADER(combine, MOE_OP_COMBINE), y, row_of_slot,
                                .weights = input(run, "weights"), .out = like(x)};
    submit(run, &combine.op);
    result(run, "out", combine.out);

    moe_combine_wgrad_args grad = {HEADER(grad, MOE_OP_COMBINE_WGRAD), y, row_of_slot,
                                   .dout = input(run, "dout"), as(MOE_F32, ids)};
    submit(run, &grad.op);
    result(run, "dweights", grad.dweights);
}

static void run_chunks(job *run) {
    const moe_tensor x = input_rows(run, "x");
    const moe_tensor probs = input(run, "probs");
    const int64_t rows = x.shape[0];
    if (run->ok && (probs.rank != 1 || probs.shape[0] != rows))
        run->ok = fail("probs: expected one value for each of the %" PRId64 " rows of x", rows);
    moe_plan_chunks_args plan = {HEADER(plan, MOE_OP_PLAN_CHUNKS), input(run, "sizes"),
                                 input(run, "order"), vector(MOE_I32, rows), vector(MOE_I32, rows)};
    submit(run, &plan.op);
    result(run, "row_map", plan.destination);

    moe_gather_args gather = {HEADER(gather, MOE_OP_GATHER), x, plan.source, .out = like(x)};
    submit(run, &gather.op);
    result(run, "sorted_x", gather.out);

    gather.src = moe_matrix(probs.mem, probs.dtype, rows, 1);
    gather.out = like(gather.src);
    submit(run, &gather.op);
    result(run, "sorted_probs", moe_vector(gather.out.mem, probs.dtype, rows));
}

static moe_params input_params(job *run) {
    return (moe_params){input(run, "w1"), input(run, "b1"), input(run, "w2"), input(run, "b2")};
}

static moe_params gradients_of(moe_params params) {
    return (moe_params){like(params.w1), like(params.b1), like(params.w2), like(params.b2)};
}

static void result_params(job *run, moe_params dparams) {
    const bool swap = run->file->options.transposed;
    result(run, "dw1", swap ? moe_transposed(dparams.w1) : dparams.w1);
    result(run, "db1", dparams.b1);
    result(run, "dw2", swap ? moe_transposed(dparams.w2) : dparams.w2);
    result(run, "db2", dparams.b2);
}

/* Without dout the case is one of inference, which keeps no h. */
static moe_tensor kept_h(moe_tensor dout, int64_t rows, moe_params params) {
    return moe_present(&dout) ? matrix(params.w1.dtype, rows, params.w1.shape[1]) : (moe_tensor){0};
}

static void run_experts(job *run) {
    const moe_activation activation = run->file->options.activation;
    const moe_tensor x = input(run, "x");
    const moe_tensor ids = input(run, "ids");
    const moe_tensor dout = input(run, "dout");
    const moe_params params = input_params(run);
    const int64_t rows = moe_elements(&ids);
    moe_experts_args forward = {HEADER(forward, MOE_OP_EXPERTS),
                                activation,
                                x,
                                ids,
                                input(run, "tokens"),
                                .weights = input(run, "weights"),
                                params,
                                maps_for(ids, params.w1.shape[0], rows),
                                kept_h(dout, rows, params),
                                like(x)};
    if (moe_present(&forward.tokens))
        forward.maps.slot_offsets = vector(MOE_I32, x.shape[0] + 1);
    submit(run, &forward.op);
    result(run, "out", forward.out);
    if (!moe_present(&dout))
        return;

    moe_experts_grad_args grad = {HEADER(grad, MOE_OP_EXPERTS_GRAD),
                                  activation,
                                  .x = x,
                                  forward.weights,
                                  params,
                                  forward.maps,
                                  forward.h,
                                  dout,
                                  like(x),
                                  like(forward.weights),
                                  gradients_of(params)};
    submit(run, &grad.op);
    result(run, "dx", grad.dx);
    result(run, "dweights", grad.dweights);
    result_params(run, grad.dparams);
}

static void run_layer(job *run) {
    const test_case *options = &run->file->options;
    const moe_tensor x = input(run, "x");
    const moe_tensor router = input(run, "router");
    const moe_tensor dout = input(run, "dout");
    const moe_params params = input_params(run);
    const moe_tensor ids = matrix(MOE_I32, smaller(x.shape[0], INT32_MAX), options->routing.top_k);
    const int64_t rows = moe_elements(&ids);
    moe_layer_args forward = {HEADER(forward, MOE_OP_LAYER),
                              options->routing,
                              options->activation,
                              x,
                              router,
                              input(run, "router_bias"),
                              input(run, "bias"),
                              .params = params,
                              matrix(MOE_F32, x.shape[0], router.shape[0]),
                              ids,
                              as(MOE_F32, ids),
                              maps_for(ids, params.w1.shape[0], rows),
                              kept_h(dout, rows, params),
                              like(x)};
    submit(run, &forward.op);
    result(run, "out", forward.out);
    result(run, "ids", forward.ids);
    if (!moe_present(&dout))
        return;

    moe_layer_grad_args grad = {HEADER(grad, MOE_OP_LAYER_GRAD),
                                options->routing,
                                options->activation,
                                .x = x,
                                router,
                                params,
                                forward.logits,
                                forward.ids,
                                forward.weights,
                                forward.maps,
                                forward.h,
                                dout,
                                .dx = like(x),
                                like(router),
                                like(forward.router_bias),
                                gradients_of(params)};
    submit(run, &grad.op);
    result(run, "dx", grad.dx);
    result(run, "drouter", grad.drouter);
    result(run, "drouter_bias", grad.drouter_bias);
    result_params(run, grad.dparams);
}

bool case_file_run(const case_file *file, moe_device *device, tensor_set *results) {
    static void (*const kinds[KIND_COUNT])(job *) = {run_route, run_permute, run_chunks,
                                                     run_experts, run_layer};
    job run = {file, device, results, .ok = true};
    kinds[file->kind](&run);
    for (int i = 0; i < run.allocation_count; i++)
        moe_free(device, run.allocations[i]);
    return run.ok;
}

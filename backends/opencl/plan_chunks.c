#include "launch.h"

typedef struct chunks_scratch {
    moe_tensor claims, starts, totals;
    moe_mem end;
} chunks_scratch;

static chunks_scratch divide_scratch(const moe_plan_chunks_args *args, moe_mem start) {
    const int64_t chunks = args->sizes.shape[0];
    chunks_scratch scratch = {.end = start};
    scratch.claims = take_scratch(&scratch.end, MOE_I32, 1, chunks);
    scratch.starts = take_scratch(&scratch.end, MOE_I32, 2, chunks + 1);
    scratch.totals = take_scan_totals(&scratch.end, &scratch.starts);
    return scratch;
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return (int64_t)divide_scratch((const moe_plan_chunks_args *)op, (moe_mem){0}).end.offset;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_chunks_args *args = (const moe_plan_chunks_args *)op;
    const chunks_scratch scratch = divide_scratch(args, launch->scratch);
    const int64_t units = units_for(launch->device, args->sizes.shape[0]);
    const opencl_call claim = {"plan_chunks_claim", units,
                               .tensors = {&args->order, &scratch.claims}};
    const opencl_call sizes = {
        "plan_chunks_sizes", units,
        .tensors = {&args->sizes, &args->order, &scratch.claims, &scratch.starts}};
    const opencl_call maps = {
        "plan_chunks_maps", units_for(launch->device, args->source.shape[0]),
        .tensors = {&args->order, &scratch.starts, &args->destination, &args->source}};
    moe_status status = enqueue(launch, &claim);
    status = status ? status : enqueue(launch, &sizes);
    status = status ? status : scan_rows(launch, &scratch.starts, &scratch.totals);
    return status ? status : enqueue(launch, &maps);
}

const moe_kernel opencl_plan_chunks = {"team.plan_chunks", sizeof(moe_plan_chunks_args), accepts,
                                       run};

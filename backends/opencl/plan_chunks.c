#include "launch.h"

static moe_tensor take_table(moe_mem *scratch, const moe_op *op) {
    return take_scratch(scratch, MOE_I32, 3,
                        ((const moe_plan_chunks_args *)op)->sizes.shape[0] + 1);
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    moe_mem scratch = {0};
    take_table(&scratch, op);
    return (int64_t)scratch.offset;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_chunks_args *args = (const moe_plan_chunks_args *)op;
    const int32_t rows = (int32_t)args->source.shape[0];
    moe_mem scratch = launch->scratch;
    const moe_tensor table = take_table(&scratch, op);
    const opencl_call starts = {
        "plan_chunks_starts", 1, {&args->sizes, &args->order, &table}, &rows, sizeof rows};
    const opencl_call maps = {"plan_chunks_maps",
                              units_for(launch->device, rows),
                              {&args->order, &table, &args->destination, &args->source},
                              NULL,
                              0};
    const moe_status status = enqueue(launch, &starts);
    return status ? status : enqueue(launch, &maps);
}

const moe_kernel opencl_plan_chunks = {"team.plan_chunks", sizeof(moe_plan_chunks_args), accepts,
                                       run};

#include "launch.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_sorted_args *args = (const moe_plan_sorted_args *)op;
    const int64_t slots = args->order.shape[0];
    const int64_t rows =
        larger(moe_elements(&args->slot_of_row), moe_elements(&args->token_of_row));
    const opencl_call clear = {"plan_sorted_clear",
                               units_for(launch->device, larger(slots, rows)),
                               {&args->row_of_slot, &args->slot_of_row, &args->token_of_row},
                               NULL,
                               0};
    const opencl_call place = {"plan_sorted_place",
                               units_for(launch->device, larger(slots, moe_elements(&args->ends))),
                               {&args->order, &args->ends, &args->row_ends, &args->row_of_slot,
                                &args->slot_of_row, &args->token_of_row},
                               &args->capacity,
                               sizeof args->capacity};
    const moe_status status = enqueue(launch, &clear);
    return status ? status : enqueue(launch, &place);
}

const moe_kernel opencl_plan_sorted = {"team.plan_sorted", sizeof(moe_plan_sorted_args), no_scratch,
                                       run};

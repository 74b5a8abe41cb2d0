/* a = activation(h). */
#include "elements.h"
#include "functions.h"
#include "indices.h"
#include "reference.h"

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_act_args *args = (const moe_act_args *)op;
    const span rows = owned_rows(launch, &args->offsets, args->a.shape[0]);
    for (int64_t row = rows.begin; row < rows.end; row++)
        for (int64_t column = 0; column < args->a.shape[1]; column++)
            store(&args->a, cell(&args->a, row, column),
                  activate(&args->activation, &args->h, row, column).value);
    return MOE_OK;
}

const moe_kernel cpu_act = {"reference", sizeof(moe_act_args), no_scratch, run};

/* The gradient of scale[r] * activation(h[r]), with respect to h and to the scale. */
#include "elements.h"
#include "functions.h"
#include "indices.h"
#include "reference.h"

/* Writes the row of dh and of scaled_a, and returns that of dscale. */
static double row_gradient(const moe_act_grad_args *args, int64_t row) {
    const double scale = load_or(&args->scale, row, 1);
    double dscale = 0;
    for (int64_t column = 0; column < args->da.shape[1]; column++) {
        const activated a = activate(&args->activation, &args->h, row, column);
        const double da = load(&args->da, cell(&args->da, row, column));
        store(&args->dh, cell(&args->dh, row, a.gate_at), scale * da * a.by_gate);
        if (args->activation.gate_layout != MOE_GATE_NONE)
            store(&args->dh, cell(&args->dh, row, a.up_at), scale * da * a.by_up);
        if (moe_present(&args->scaled_a))
            store(&args->scaled_a, cell(&args->scaled_a, row, column), scale * a.value);
        dscale += da * a.value;
    }
    return dscale;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_act_grad_args *args = (const moe_act_grad_args *)op;
    const span owned = owned_rows(launch, &args->offsets, args->h.shape[0]);
    for (int64_t row = 0; row < args->h.shape[0]; row++) {
        const double dscale = within(owned, row) ? row_gradient(args, row) : 0;
        if (moe_present(&args->dscale))
            store(&args->dscale, row, dscale);
    }
    return MOE_OK;
}

const moe_kernel cpu_act_grad = {"reference", sizeof(moe_act_grad_args), no_scratch, run};

/* out[r] = w[e] x[r] + bias[e], as dot products, for TILE rows of one expert at a time. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static double dot(const double *a, const double *b, int64_t length) {
    double sum = 0;
    for (int64_t i = 0; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

static void multiply_tile(const moe_launch *launch, const moe_matmul_args *args, int64_t expert,
                          span rows) {
    const moe_tensor w = expert_matrix(&args->w, expert);
    const int64_t depth = w.shape[1];
    double *w_row = moe_address(launch->scratch);
    double *x_rows = w_row + depth;

    for (int64_t row = rows.begin; row < rows.end; row++)
        load_row(&args->x, lookup(launch, &args->index, row, args->x.shape[0]),
                 x_rows + (row - rows.begin) * depth);
    for (int64_t column = 0; column < w.shape[0]; column++) {
        load_row(&w, column, w_row);
        const double bias = load_or(&args->bias, cell(&args->bias, expert, column), 0);
        for (int64_t row = rows.begin; row < rows.end; row++)
            store(&args->out, cell(&args->out, row, column),
                  dot(w_row, x_rows + (row - rows.begin) * depth, depth) + bias);
    }
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return (1 + TILE) * ((const moe_matmul_args *)op)->w.shape[2] * (int64_t)sizeof(double);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_matmul_args *args = (const moe_matmul_args *)op;
    const int64_t row_count = args->out.shape[0];

    const span owned = owned_rows(launch, &args->offsets, row_count);
    for (int64_t row = 0; row < row_count; row++)
        if (!within(owned, row) && !args->skip_unowned)
            zero_row(&args->out, row);

    span rows = {0, 0};
    for (int64_t expert = 0; expert < args->w.shape[0]; expert++) {
        rows = expert_rows(launch, &args->offsets, expert, rows, row_count);
        for (int64_t row = rows.begin; row < rows.end; row += TILE)
            multiply_tile(launch, args, expert, tile_at(row, rows.end));
    }
    return MOE_OK;
}

const moe_kernel cpu_matmul = {"reference", sizeof(moe_matmul_args), accepts, run};

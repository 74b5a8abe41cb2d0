/* dw[e] = the sum of g[r] x[r]^T over an expert's rows, for TILE columns of g at a time, and
 * dbias[e] = the sum of scale[r] g[r]. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

static double load_g(const moe_launch *launch, const moe_matmul_wgrad_args *args, int64_t row,
                     int64_t column) {
    const int64_t source = lookup(launch, &args->g_index, row, args->g.shape[0]);
    return source < 0 ? 0 : load(&args->g, cell(&args->g, source, column));
}

static void emit(const moe_matmul_wgrad_args *args, const moe_tensor *gradient, int64_t at,
                 double sum) {
    store(gradient, at, args->accumulate ? load(gradient, at) + sum : sum);
}

static void weight_tile(const moe_launch *launch, const moe_matmul_wgrad_args *args,
                        const moe_tensor *dw, span rows, span columns) {
    const int64_t depth = dw->shape[1];
    double *x_row = moe_address(launch->scratch);
    double *sums = x_row + depth;

    for (int64_t i = 0; i < TILE * depth; i++)
        sums[i] = 0;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        load_row(&args->x, lookup(launch, &args->x_index, row, args->x.shape[0]), x_row);
        for (int64_t column = columns.begin; column < columns.end; column++) {
            const double g = load_g(launch, args, row, column);
            for (int64_t i = 0; i < depth; i++)
                sums[(column - columns.begin) * depth + i] += g * x_row[i];
        }
    }
    for (int64_t column = columns.begin; column < columns.end; column++)
        for (int64_t i = 0; i < depth; i++)
            emit(args, dw, cell(dw, column, i), sums[(column - columns.begin) * depth + i]);
}

static void bias_gradient(const moe_launch *launch, const moe_matmul_wgrad_args *args,
                          int64_t expert, span rows) {
    for (int64_t column = 0; column < args->g.shape[1]; column++) {
        double sum = 0;
        for (int64_t row = rows.begin; row < rows.end; row++)
            sum += load_or(&args->scale, row, 1) * load_g(launch, args, row, column);
        emit(args, &args->dbias, cell(&args->dbias, expert, column), sum);
    }
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    const moe_tensor *dw = &((const moe_matmul_wgrad_args *)op)->dw;
    return moe_present(dw) ? (1 + TILE) * dw->shape[2] * (int64_t)sizeof(double) : 0;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_matmul_wgrad_args *args = (const moe_matmul_wgrad_args *)op;
    const int64_t row_count = (moe_present(&args->g_index) ? args->g_index : args->g).shape[0];
    const int64_t experts = (moe_present(&args->dw) ? args->dw : args->dbias).shape[0];
    const int64_t width = args->g.shape[1];

    span rows = {0, 0};
    for (int64_t expert = 0; expert < experts; expert++) {
        rows = expert_rows(launch, &args->offsets, expert, rows, row_count);
        if (args->accumulate && rows.begin == rows.end)
            continue;
        if (moe_present(&args->dw)) {
            const moe_tensor dw = expert_matrix(&args->dw, expert);
            for (int64_t column = 0; column < width; column += TILE)
                weight_tile(launch, args, &dw, rows, tile_at(column, width));
        }
        if (moe_present(&args->dbias))
            bias_gradient(launch, args, expert, rows);
    }
    return MOE_OK;
}

const moe_kernel cpu_matmul_wgrad = {"reference", sizeof(moe_matmul_wgrad_args), accepts, run};

/* dw[e] = the sum of g[r] x[r]^T over an expert's rows, and dbias[e] = the sum of scale[r] g[r],
 * for a tile at a time. */
#include "elements.h"
#include "indices.h"
#include "product.h"
#include "reference.h"

/* Some columns of one row of a gradient. */
static void emit(const moe_matmul_wgrad_args *args, const moe_tensor *gradient, int64_t row,
                 span columns, double *sums) {
    if (args->accumulate)
        add_run(gradient, row, columns, 1, sums);
    store_run(gradient, row, columns, sums);
}

static void weight_gradient(const moe_launch *launch, const moe_matmul_wgrad_args *args,
                            int64_t expert, span rows, span outputs) {
    const moe_tensor dw = expert_matrix(&args->dw, expert);
    const factor g = {args->g, args->g_index, .deep = false};
    const factor x = {args->x, args->x_index, .deep = false};
    for (int64_t first = 0; first < dw.shape[1]; first += TILE) {
        const span inputs = tile_at(first, dw.shape[1]);
        tile sums;
        multiply_tile(launch, &g, outputs, &x, inputs, rows, sums);
        for (int64_t i = 0; i < length_of(outputs); i++)
            emit(args, &dw, outputs.begin + i, inputs, sums[i]);
    }
}

static void bias_gradient(const moe_launch *launch, const moe_matmul_wgrad_args *args,
                          int64_t expert, span rows, span outputs) {
    double sums[TILE] = {0};
    for (int64_t row = rows.begin; row < rows.end; row++)
        add_run(&args->g, lookup(launch, &args->g_index, row, args->g.shape[0]), outputs,
                load_or(&args->scale, row, 1), sums);
    emit(args, &args->dbias, expert, outputs, sums);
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
        for (int64_t first = 0; first < width; first += TILE) {
            if (moe_present(&args->dw))
                weight_gradient(launch, args, expert, rows, tile_at(first, width));
            if (moe_present(&args->dbias))
                bias_gradient(launch, args, expert, rows, tile_at(first, width));
        }
    }
    return MOE_OK;
}

const moe_kernel cpu_matmul_wgrad = {"reference", sizeof(moe_matmul_wgrad_args), no_scratch, run};

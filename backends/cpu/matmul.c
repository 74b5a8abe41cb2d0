/* out[r] = w[e] x[r] + bias[e], for a tile of one expert's rows and columns at a time. */
#include "elements.h"
#include "indices.h"
#include "product.h"
#include "reference.h"

static void write_tile(const moe_launch *launch, const moe_matmul_args *args, int64_t expert,
                       span rows, span columns) {
    const moe_tensor matrix = expert_matrix(&args->w, expert);
    const bool deep = matrix.stride[1] == 1;
    const factor x = {args->x, args->index, .deep = true};
    const factor w = {deep ? matrix : moe_transposed(matrix), .deep = deep};
    tile sums;
    multiply_tile(launch, &x, rows, &w, columns, (span){0, matrix.shape[1]}, sums);

    for (int64_t row = rows.begin; row < rows.end; row++) {
        add_run(&args->bias, expert, columns, 1, sums[row - rows.begin]);
        store_run(&args->out, row, columns, sums[row - rows.begin]);
    }
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_matmul_args *args = (const moe_matmul_args *)op;
    const int64_t row_count = args->out.shape[0], width = args->out.shape[1];

    const span owned = owned_rows(launch, &args->offsets, row_count);
    for (int64_t row = 0; row < row_count; row++)
        if (!within(owned, row) && !args->skip_unowned)
            zero_row(&args->out, row);

    span rows = {0, 0};
    for (int64_t expert = 0; expert < args->w.shape[0]; expert++) {
        rows = expert_rows(launch, &args->offsets, expert, rows, row_count);
        for (int64_t row = rows.begin; row < rows.end; row += TILE)
            for (int64_t column = 0; column < width; column += TILE)
                write_tile(launch, args, expert, tile_at(row, rows.end), tile_at(column, width));
    }
    return MOE_OK;
}

const moe_kernel cpu_matmul = {"reference", sizeof(moe_matmul_args), no_scratch, run};

/* out[r] = src[index[r]] * weight. The inverse map says nothing new, so it is not read. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

#include <string.h>

static char *row_address(const moe_tensor *matrix, int64_t row) {
    return (char *)moe_address(matrix->mem) + cell(matrix, row, 0) * moe_dtype_bytes(matrix->dtype);
}

static int64_t slot_limit(const moe_gather_args *args) {
    if (moe_present(&args->weights))
        return moe_elements(&args->weights);
    return moe_present(&args->row_of_slot) ? moe_elements(&args->row_of_slot) : INT32_MAX;
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_gather_args *args = (const moe_gather_args *)op;
    const moe_tensor *src = &args->src;
    const moe_tensor *out = &args->out;
    const size_t row_bytes = (size_t)out->shape[1] * moe_dtype_bytes(out->dtype);
    const span owned = bounded_rows(launch, &args->offsets, out->shape[0]);
    const int64_t rows = moe_present(&args->row_count) ? load_int(&args->row_count, 0) : INT64_MAX;

    for (int64_t row = 0; row < out->shape[0] && row < rows; row++) {
        const int64_t token = lookup(launch, &args->index, row, src->shape[0]);
        const int64_t slot = moe_present(&args->slot_of_row)
                                 ? lookup(launch, &args->slot_of_row, row, slot_limit(args))
                                 : row;
        if (token < 0 || slot < 0 || !within(owned, row))
            memset(row_address(out, row), 0, row_bytes);
        else if (!moe_present(&args->weights))
            memcpy(row_address(out, row), row_address(src, token), row_bytes);
        else
            for (int64_t column = 0; column < out->shape[1]; column++)
                store(out, cell(out, row, column),
                      load(src, cell(src, token, column)) * load(&args->weights, slot));
    }
    return MOE_OK;
}

const moe_kernel cpu_gather = {"reference", sizeof(moe_gather_args), no_scratch, run};

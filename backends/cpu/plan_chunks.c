/* The maps of a reordering of runs of rows: find where each chunk starts, then walk the order. */
#include "elements.h"
#include "indices.h"
#include "reference.h"

typedef struct chunk {
    span rows;
    bool ordered;
} chunk;

/* False if the sizes do not fit in the rows, or the order is no permutation. */
static bool read_chunks(const moe_plan_chunks_args *args, chunk *chunks) {
    const int64_t count = args->sizes.shape[0];
    int64_t end = 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t size = load_int(&args->sizes, i);
        if (size < 0 || size > args->destination.shape[0] - end)
            return false;
        chunks[i] = (chunk){{end, end + size}, false};
        end += size;
    }
    for (int64_t place = 0; place < count; place++) {
        const int64_t i = load_int(&args->order, place);
        if (i < 0 || i >= count || chunks[i].ordered)
            return false;
        chunks[i].ordered = true;
    }
    return true;
}

static void move_row(const moe_plan_chunks_args *args, int64_t from, int64_t to) {
    store_int(&args->destination, from, to);
    store_int(&args->source, to, from);
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return ((const moe_plan_chunks_args *)op)->sizes.shape[0] * (int64_t)sizeof(chunk);
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_plan_chunks_args *args = (const moe_plan_chunks_args *)op;
    chunk *chunks = moe_address(launch->scratch);
    if (!read_chunks(args, chunks)) {
        fill_int(&args->destination, -1);
        fill_int(&args->source, -1);
        raise_index_fault(launch);
        return MOE_OK;
    }

    int64_t to = 0;
    for (int64_t place = 0; place < args->order.shape[0]; place++) {
        const span rows = chunks[load_int(&args->order, place)].rows;
        for (int64_t from = rows.begin; from < rows.end; from++)
            move_row(args, from, to++);
    }
    for (; to < args->destination.shape[0]; to++)
        move_row(args, to, to);
    return MOE_OK;
}

const moe_kernel cpu_plan_chunks = {"reference", sizeof(moe_plan_chunks_args), accepts, run};

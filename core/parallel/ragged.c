/* Tokens travel with K ids each. Where a token may have any number of slots, K is the most that any
 * has, and the host spreads the slots into a table of cells, with -1 in the cells left over. */
#include "cluster.h"

#include <inttypes.h>
#include <stdlib.h>

/* Reads integers of either width. One that needs more than 32 bits stays out of range. */
static moe_status read_ints(call *run, const moe_tensor *tensor, void *room, int32_t *values) {
    const bool wide = tensor->dtype == MOE_I64;
    TRY(link_download(&run->cluster->link, run->exec.stream, wide ? room : values, tensor->mem,
                      (uint64_t)tensor->shape[0] * moe_dtype_bytes(tensor->dtype)));
    for (int64_t i = 0; wide && i < tensor->shape[0]; i++) {
        const int64_t value = ((const int64_t *)room)[i];
        values[i] = value < INT32_MIN || value > INT32_MAX ? INT32_MAX : (int32_t)value;
    }
    return MOE_OK;
}

moe_status measure_ragged(call *run, int64_t *longest) {
    const int64_t slots = run->args.ids.shape[0];
    int32_t *tokens = run->ragged = calloc(4 * (size_t)slots + 1, sizeof *tokens);
    if (!tokens)
        return no_host_memory();
    TRY(read_ints(run, &run->args.tokens, tokens + 2 * slots, tokens));
    TRY(read_ints(run, &run->args.ids, tokens + 2 * slots, tokens + slots));
    for (int64_t slot = 0, first = 0; slot < slots; slot++) {
        if (tokens[slot] < (slot ? tokens[slot - 1] : 0) || tokens[slot] >= run->args.x.shape[0])
            return fail(MOE_INDEX_FAULT, "tokens[%" PRId64 "] is out of range or out of order",
                        slot);
        first = tokens[slot] == tokens[first] ? first : slot;
        *longest = slot - first + 1 > *longest ? slot - first + 1 : *longest;
    }
    return MOE_OK;
}

/* Uploads each cell's id, each cell's slot, and each slot's cell, end to end. */
static moe_status upload_cells(call *run, moe_tensor tables, int64_t cells) {
    const int64_t slots = run->args.ids.shape[0];
    const int32_t *tokens = run->ragged;
    const size_t bytes = (size_t)tables.shape[0] * sizeof(int32_t);
    int32_t *host = malloc(bytes + 1);
    if (!host)
        return no_host_memory();
    for (int64_t cell = 0; cell < 2 * cells; cell++)
        host[cell] = -1;
    for (int64_t slot = 0, first = 0; slot < slots; slot++) {
        first = tokens[slot] == tokens[first] ? first : slot;
        const int64_t cell = tokens[slot] * run->pass->top_k + slot - first;
        host[cell] = tokens[slots + slot];
        host[cells + cell] = (int32_t)slot;
        host[2 * cells + slot] = (int32_t)cell;
    }
    const moe_status status =
        link_upload(&run->cluster->link, run->exec.stream, tables.mem, host, bytes);
    free(host);
    return status;
}

void spread_ragged(call *run) {
    moe_pass *pass = run->making;
    moe_walk *walk = &run->work;
    const int64_t cells = pass->token_count * pass->top_k;
    const moe_tensor tables = walk_vector(&run->kept, MOE_I32, 2 * cells + pass->slot_count);
    if (walk->launching)
        walk->status = upload_cells(run, tables, cells);
    run->ids = moe_matrix(tables.mem, MOE_I32, pass->token_count, pass->top_k);
    pass->cell_of_slot = part_of(tables, 2 * cells, pass->slot_count);
    if (!moe_present(&run->args.weights))
        return;
    pass->cell_weights = walk_matrix(&run->kept, MOE_F32, pass->token_count, pass->top_k);
    STEP(walk, gather, MOE_OP_GATHER, .src = column(run->args.weights),
         .index = part_of(tables, cells, cells), .out = column(pass->cell_weights));
}

/* Finds, on the device, the ranks that each token goes to, with no rank twice.
 *
 * A gather gives each slot's rank, and a combine of one-hot rows counts a token's slots on each.
 * A token reaches at most D = min(K, P-1) other ranks, so those are the top D of its counts. D
 * decoy columns of zeros come first, and as ties go to the lower id they win over the ranks with no
 * slot. The plan then drops the decoys. */
#include "cluster.h"

#include <stdlib.h>
#include <string.h>

/* The tables that lie in cluster->tables. */
typedef struct tables {
    moe_tensor one_hot;        /* [P+1,2P]: row r+1 marks column P+r, unless r is this rank */
    moe_tensor rank_of_column; /* [2P]: -1 for a decoy */
    moe_tensor by_expert; /* E+1 rows of one_hot, with row 0 for "none"; then E local numbers */
    uint64_t bytes;
} tables;

static tables lay_out(const moe_cluster *cluster) {
    const int64_t ranks = cluster->link.transport.ranks;
    moe_walk walk = {.workspace = cluster->tables};
    tables laid = {0};
    laid.one_hot = walk_matrix(&walk, MOE_F32, ranks + 1, 2 * ranks);
    laid.rank_of_column = walk_vector(&walk, MOE_I32, 2 * ranks);
    laid.by_expert = walk_vector(&walk, MOE_I32, 2 * MOE_MAX_EXPERTS + 1);
    laid.bytes = walk.peak;
    return laid;
}

moe_status create_tables(moe_cluster *cluster) {
    rank_link *link = &cluster->link;
    const int32_t ranks = link->transport.ranks;
    const tables offsets = lay_out(cluster);
    TRY(moe_alloc(link->device, offsets.bytes, &cluster->tables));
    cluster->placement = calloc(MOE_MAX_EXPERTS, sizeof *cluster->placement);
    float *one_hot = cluster->placement ? calloc(offsets.by_expert.mem.offset, 1) : NULL;
    if (!one_hot)
        return no_host_memory();
    int32_t *rank_of_column = (int32_t *)((char *)one_hot + offsets.rank_of_column.mem.offset);
    for (int32_t rank = 0; rank < ranks; rank++) {
        one_hot[(int64_t)(rank + 1) * 2 * ranks + ranks + rank] =
            rank == link->transport.rank ? 0 : 1;
        rank_of_column[rank] = -1;
        rank_of_column[ranks + rank] = rank;
    }
    const moe_status status =
        link_upload(link, link->stream, cluster->tables, one_hot, offsets.by_expert.mem.offset);
    free(one_hot);
    return status;
}

/* The link's stream is behind the cluster's earlier calls, but not behind the caller's other work.
 */
static moe_status load_placement(moe_cluster *cluster, const int32_t *placement, int64_t experts) {
    const size_t bytes = (size_t)experts * sizeof *placement;
    if (experts == cluster->experts && memcmp(placement, cluster->placement, bytes) == 0)
        return MOE_OK;
    int32_t *host = calloc(2 * (size_t)experts + 1, sizeof *host);
    if (!host)
        return no_host_memory();
    for (int32_t expert = 0, local = 0; expert < experts; expert++) {
        host[expert] = placement[expert] + 1;
        host[experts + 1 + expert] =
            placement[expert] == cluster->link.transport.rank ? local++ : -1;
    }
    const moe_tensor table = lay_out(cluster).by_expert;
    const moe_status status = link_upload(&cluster->link, cluster->link.stream, table.mem, host,
                                          2 * bytes + sizeof *host);
    free(host);
    memcpy(cluster->placement, placement, bytes);
    cluster->experts = status == MOE_OK ? experts : 0;
    cluster->local_of_expert = part_of(table, experts + 1, experts);
    return status;
}

/* Memory of the pass, for a result of the router that the caller did not ask for. */
static moe_tensor unless_given(call *run, moe_tensor given, int32_t dtype, int64_t columns) {
    return moe_present(&given) ? (moe_tensor){0}
                               : walk_matrix(&run->kept, dtype, run->pass->token_count, columns);
}

/* Gives call->ids, and counts each expert's slots. Ids out of range raise the index fault here. */
static void count_slots(call *run) {
    const moe_parallel_args *args = &run->args;
    moe_pass *pass = run->making;
    moe_walk *walk = &run->work;
    const moe_maps maps = {
        part_of(run->counts, 0, args->experts), walk_vector(walk, MOE_I32, args->experts + 1),
        .row_of_slot = walk_matrix(walk, MOE_I32, pass->token_count, pass->top_k)};
    run->ids = args->ids;
    if (moe_present(&args->tokens))
        spread_ragged(run);
    if (!moe_present(&args->router)) {
        STEP(walk, plan, MOE_OP_PLAN, .ids = run->ids, .maps = maps);
        return;
    }
    pass->logits = unless_given(run, args->logits, MOE_F32, args->experts);
    pass->router_ids = unless_given(run, args->ids, MOE_I32, pass->top_k);
    pass->router_weights = unless_given(run, args->weights, MOE_F32, pass->top_k);
    run->ids = given_or(args->ids, pass->router_ids);
    STEP(walk, router, MOE_OP_ROUTER, .routing = args->routing, .x = args->x,
         .router = args->router, .router_bias = args->router_bias, .bias = args->bias,
         .logits = given_or(args->logits, pass->logits), .ids = run->ids,
         .weights = own_weights(run), .maps = maps);
}

/* An i64 id that is in range equals its low word. */
static void narrow_ids(call *run) {
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low word comes first");
    moe_tensor low_words = moe_matrix(run->ids.mem, MOE_I32, moe_elements(&run->ids), 1);
    low_words.stride[0] = 2;
    run->ids = walk_matrix(&run->kept, MOE_I32, run->ids.shape[0], run->ids.shape[1]);
    STEP(&run->work, gather, MOE_OP_GATHER, .src = low_words, .out = column(run->ids));
}

static void plan_trips(call *run) {
    moe_pass *pass = run->making;
    moe_walk *walk = &run->work;
    const int64_t tokens = pass->token_count;
    const int64_t ranks = ranks_of(run);
    const int64_t most = pass->top_k < ranks - 1 ? pass->top_k : ranks - 1;
    const tables table = lay_out(run->cluster);

    const moe_tensor rank_of_slot = walk_matrix(walk, MOE_I32, tokens, pass->top_k);
    STEP(walk, gather, MOE_OP_GATHER,
         .src = column(part_of(table.by_expert, 0, run->args.experts + 1)), .index = flat(run->ids),
         .out = column(rank_of_slot));

    const moe_tensor one_hot =
        moe_transposed(part_of(moe_transposed(table.one_hot), ranks - most, most + ranks));
    const moe_tensor slots_on_rank = walk_matrix(walk, MOE_F32, tokens, most + ranks);
    STEP(walk, combine, MOE_OP_COMBINE, .src = one_hot, .row_of_slot = rank_of_slot,
         .out = slots_on_rank);

    pass->trips = (moe_maps){part_of(run->counts, run->args.experts, ranks),
                             walk_vector(walk, MOE_I32, ranks + 1),
                             walk_matrix(&run->kept, MOE_I32, tokens, most),
                             .token_of_row = walk_vector(&run->kept, MOE_I32, tokens * most)};
    STEP(walk, router, MOE_OP_ROUTER, .routing = {.top_k = (int32_t)most}, .logits = slots_on_rank,
         .expert_map = part_of(table.rank_of_column, ranks - most, most + ranks),
         .ids = walk_matrix(walk, MOE_I32, tokens, most),
         .weights = walk_matrix(walk, MOE_F32, tokens, most), .maps = pass->trips);
}

static void routing_steps(call *run) {
    const moe_parallel_args *args = &run->args;
    run->counts = walk_vector(&run->work, MOE_I32, args->experts + ranks_of(run));
    count_slots(run);
    if (run->ids.dtype == MOE_I64)
        narrow_ids(run);
    if (ranks_of(run) > 1)
        plan_trips(run);
    if (moe_present(&args->counts))
        STEP(&run->work, gather, MOE_OP_GATHER,
             .src = column(part_of(run->counts, 0, args->experts)), .out = column(args->counts));
}

static moe_status read_shares(call *run, int32_t *counts, size_t bytes) {
    rank_link *link = &run->cluster->link;
    share *sent = run->making->shares;
    const int64_t experts = run->args.experts;
    TRY(link_download(link, run->exec.stream, counts, run->counts.mem, bytes));
    if (moe_poll(link->device, run->exec.stream) != MOE_OK)
        return fail(
            MOE_INDEX_FAULT,
            "index fault: an id is out of range, unless the fault is left from an earlier call");
    int64_t all_slots = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        sent[run->args.placement[expert]].slots += counts[expert];
        all_slots += counts[expert];
    }
    for (int32_t rank = 0; rank < ranks_of(run); rank++) {
        sent[rank].tokens = rank == link->transport.rank ? 0 : counts[experts + rank];
        sent[rank].all_slots = all_slots;
    }
    return MOE_OK;
}

moe_status find_destinations(call *run) {
    TRY(load_placement(run->cluster, run->args.placement, run->args.experts));
    TRY(prepare_phase(run, routing_steps, &run->making->routing_block));
    TRY(launch_phase(run, routing_steps));
    const size_t bytes = (size_t)run->counts.shape[0] * sizeof(int32_t);
    int32_t *counts = malloc(bytes);
    const moe_status status = counts ? read_shares(run, counts, bytes) : no_host_memory();
    free(counts);
    return status;
}

/* The forward pass: route, agree on the counts, agree that everyone has the memory, and run. */
#include "cluster.h"

#include <stdlib.h>

enum { X, IDS, WEIGHTS };

/* A plan has room for every slot, but h has rows only for those of local experts. */
static void compute_piece(call *run, const shipment *load, int at) {
    const moe_parallel_args *args = &run->args;
    const moe_tensor ids = load->outward[IDS].away[at];
    piece *part = &run->making->pieces[at];
    moe_maps *maps = &part->maps;
    moe_walk *memory = run->training ? &run->kept : &run->work;
    *maps = complete_maps(memory, (moe_maps){0}, &ids, part->tokens, args->params.w1.shape[0]);
    if (run->training) {
        maps->slot_of_row = walk_vector(memory, MOE_I32, moe_elements(&ids));
        part->h = walk_matrix(memory, args->x.dtype, part->slots, args->params.w1.shape[1]);
    }
    STEP(&run->work, plan, MOE_OP_PLAN, .ids = ids, .expert_map = run->cluster->local_of_expert,
         .maps = *maps);
    maps->token_of_row = part_of(maps->token_of_row, 0, part->slots);
    maps->slot_of_row = part_of(maps->slot_of_row, 0, part->slots);

    part->x = load->outward[X].away[at];
    part->weights = load->outward[WEIGHTS].away[at];
    STEP(&run->work, experts, MOE_OP_EXPERTS, .activation = args->activation, .x = part->x,
         .weights = part->weights, .params = args->params, .maps = *maps, .h = part->h,
         .out = load->homeward[0].away[at]);
}

static void forward_steps(call *run) {
    shipment load = {.compute = compute_piece};
    load.outward[X] = pack(run, run->args.x, &run->kept);
    load.outward[IDS] = pack(run, run->ids, &run->work);
    load.outward[WEIGHTS] = pack(run, own_weights(run), &run->kept);
    load.homeward[0] = expect_back(run, run->args.out, &load.outward[X]);
    run_pipeline(run, &load);
}

static moe_status create_pass(call *run) {
    moe_pass *pass = calloc(1, sizeof *pass + 2 * (size_t)ranks_of(run) * sizeof(share));
    if (!pass)
        return no_host_memory();
    pass->cluster = run->cluster;
    pass->agreed = run->wanted;
    pass->token_count = run->args.x.shape[0];
    pass->slot_count = moe_elements(&run->args.tokens);
    pass->top_k = run->args.routing.top_k;
    run->pass = run->making = pass;
    return MOE_OK;
}

static moe_status agree_on_cells(call *run) {
    moe_pass *pass = run->making;
    share *received = pass->shares + ranks_of(run);
    share longest = {.slots = 1};
    const moe_status status = measure_ragged(run, &longest.slots);
    for (int32_t rank = 0; rank < ranks_of(run); rank++)
        received[rank] = longest;
    TRY(link_agree(&run->cluster->link, status, &run->wanted, received, received));
    for (int32_t rank = 0; rank < ranks_of(run); rank++)
        pass->top_k = received[rank].slots > pass->top_k ? received[rank].slots : pass->top_k;
    return MOE_OK;
}

static moe_status forward(call *run) {
    rank_link *link = &run->cluster->link;
    moe_pass *pass = run->making;
    if (moe_present(&run->args.tokens))
        TRY(agree_on_cells(run));
    TRY(link_agree(link, find_destinations(run), &run->wanted, pass->shares,
                   pass->shares + ranks_of(run)));
    cut_pieces(run);
    TRY(link_agree(link, prepare_phase(run, forward_steps, &pass->pieces_block), NULL, NULL, NULL));
    pass->number = ++run->cluster->passes;
    return link_require(link, launch_phase(run, forward_steps));
}

moe_status moe_parallel_forward(moe_cluster *cluster, const moe_parallel_args *args, void *stream,
                                moe_pass **pass) {
    if (pass)
        *pass = NULL;
    EXPECT(cluster, "cluster is null");
    call run;
    moe_status status = begin_call(&run, cluster, stream);
    run.training = pass != NULL;
    if (status == MOE_OK)
        status = take_forward(&run, args);
    if (status == MOE_OK)
        status = create_pass(&run);
    status = run.making ? forward(&run) : link_agree(&cluster->link, status, NULL, NULL, NULL);
    status = end_call(&run, status);
    if (status == MOE_OK && pass)
        *pass = run.making;
    else
        moe_pass_free(run.making);
    return status;
}

/* The backward pass retraces the forward one: dout goes where x went, and dx and dweights come
 * home. The counts are known, so the ranks only agree that all are able to run. */
#include "cluster.h"

enum { DX, DWEIGHTS };

moe_router_grad_args router_grad_args(const call *run, moe_tensor dweights, moe_tensor dx) {
    const moe_parallel_args *args = &run->args;
    return (moe_router_grad_args){.op = {sizeof(moe_router_grad_args), MOE_OP_ROUTER_GRAD},
                                  .routing = args->routing,
                                  .accumulate = run->grad.accumulate,
                                  .x = args->x,
                                  .router = args->router,
                                  .logits = given_or(args->logits, run->pass->logits),
                                  .ids = given_or(args->ids, run->pass->router_ids),
                                  .dweights = dweights,
                                  .dlogits = run->grad.dlogits,
                                  .dx = dx,
                                  .drouter = run->grad.drouter,
                                  .drouter_bias = run->grad.drouter_bias};
}

static void compute_piece(call *run, const shipment *load, int at) {
    const piece *part = &run->pass->pieces[at];
    STEP(&run->work, experts_grad, MOE_OP_EXPERTS_GRAD, .activation = run->args.activation,
         .accumulate = run->grad.accumulate || at > 0, .x = at ? part->x : run->args.x,
         .weights = at ? part->weights : own_weights(run), .params = run->args.params,
         .maps = part->maps, .h = part->h, .dout = load->outward[0].away[at],
         .dx = load->homeward[DX].away[at], .dweights = load->homeward[DWEIGHTS].away[at],
         .dparams = run->grad.dparams);
}

/* Adds the router's share to dx. */
static void router_steps(call *run, moe_tensor dweights) {
    moe_walk *walk = &run->work;
    const moe_tensor dx = run->grad.dx;
    const moe_tensor share_of_dx = rows_like(walk, dx, run->pass->token_count);
    moe_any_args router = {.router_grad = router_grad_args(run, dweights, share_of_dx)};
    walk_step(walk, &router);
    if (!moe_present(&dx))
        return;
    const moe_tensor same_row = identity_map(walk, run->pass->token_count);
    STEP(walk, combine, MOE_OP_COMBINE, .src = share_of_dx, .row_of_slot = column(same_row),
         .add = dx, .out = dx);
}

static void backward_steps(call *run) {
    const moe_parallel_grad_args *grad = &run->grad;
    const moe_pass *pass = run->pass;
    const bool through_router =
        moe_present(&run->args.router) &&
        (moe_present(&grad->dx) || moe_present(&grad->drouter) || moe_present(&grad->drouter_bias));
    const bool through_cells = moe_present(&run->args.tokens) && moe_present(&grad->dweights);
    const moe_tensor dweights =
        through_router || through_cells
            ? walk_matrix(&run->work, MOE_F32, pass->token_count, pass->top_k)
            : grad->dweights;

    const uint64_t used = run->work.used;
    shipment load = {.compute = compute_piece};
    load.outward[0] = pack(run, grad->dout, &run->work);
    load.homeward[DX] = expect_back(run, grad->dx, &load.outward[0]);
    load.homeward[DWEIGHTS] = expect_back(run, dweights, NULL);
    run_pipeline(run, &load);
    run->work.used = used;

    if (through_router)
        router_steps(run, dweights);
    if (through_cells)
        STEP(&run->work, gather, MOE_OP_GATHER, .src = column(dweights),
             .index = pass->cell_of_slot, .out = column(grad->dweights));
}

moe_status moe_parallel_backward(moe_cluster *cluster, const moe_parallel_args *args,
                                 const moe_parallel_grad_args *grad, void *stream,
                                 const moe_pass *pass) {
    EXPECT(cluster, "cluster is null");
    call run;
    moe_status status = begin_call(&run, cluster, stream);
    run.pass = pass;
    if (status == MOE_OK)
        status = take_backward(&run, args, grad);
    if (status == MOE_OK)
        status = prepare_phase(&run, backward_steps, NULL);
    status = link_agree(&cluster->link, status, &run.wanted, NULL, NULL);
    if (status == MOE_OK)
        status = link_require(&cluster->link, launch_phase(&run, backward_steps));
    return end_call(&run, status);
}

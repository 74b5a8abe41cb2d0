#include "problem.h"

#include <math.h>
#include <stdlib.h>

/* Outputs start as this, which an accumulating call keeps and any other must overwrite. */
static const double START = 0.25;

static const moe_tensor ABSENT;
static void *allocations[1024];
static size_t allocation_count;
static rng random_numbers;

static moe_tensor shape(int32_t dtype, int64_t first, int64_t second, int64_t third) {
    const moe_tensor tensor = {
        .dtype = dtype, .rank = 1 + !!second + !!third, {first, second, third}};
    return dense_like(tensor);
}

moe_tensor fresh(moe_tensor like, double value) {
    if (!moe_present(&like))
        return like;
    like = with_memory(like);
    ck_assert_uint_lt(allocation_count, COUNT_OF(allocations));
    allocations[allocation_count++] = like.mem.handle;
    for (int64_t i = 0; i < moe_elements(&like); i++)
        store_value(&like, i / columns_of(&like), i % columns_of(&like), value);
    return like;
}

static moe_tensor normal(bool present, int64_t first, int64_t second, int64_t third) {
    if (!present)
        return ABSENT;
    const moe_tensor tensor = fresh(shape(MOE_F32, first, second, third), 0);
    fill_normal(&tensor, &random_numbers, 0.7F);
    return tensor;
}

/* An empty run has null memory. */
static moe_tensor run_of(moe_tensor tensor, int64_t begin, int64_t end) {
    if (!moe_present(&tensor))
        return tensor;
    tensor = part_of(tensor, begin, end - begin);
    tensor.mem = begin < end ? tensor.mem : (moe_mem){0};
    return tensor;
}

static moe_params gradients(moe_params params) {
    return (moe_params){fresh(params.w1, START), fresh(params.b1, START), fresh(params.w2, START),
                        fresh(params.b2, START)};
}

/* ---- The whole layer ---- */

/* Ids repeat, and include -1 and E, whose weights are NaN. */
static void draw_slots(problem *task) {
    moe_parallel_args *whole = &task->whole;
    const int32_t dtype = task->wide_ids ? MOE_I64 : MOE_I32;
    const bool ragged = task->routed_by == BY_RAGGED_IDS;
    const int64_t tokens = whole->x.shape[0];
    int64_t slots = 0;
    if (ragged)
        whole->tokens = fresh(shape(dtype, 2 * tokens * task->top_k, 0, 0), 0);
    for (int32_t r = 0; ragged && r < task->cluster.count; task->first_slot[++r] = slots)
        for (int64_t token = task->first_token[r]; token < task->first_token[r + 1]; token++)
            for (int64_t n = rng_below(&random_numbers, 2 * task->top_k + 1); n > 0; n--)
                store_value(&whole->tokens, slots++, 0, (double)token);
    whole->tokens = run_of(whole->tokens, 0, slots);
    whole->ids = fresh(shape(dtype, ragged ? slots : tokens, ragged ? 0 : task->top_k, 0), 0);
    whole->weights = normal(!task->unweighted, whole->ids.shape[0], whole->ids.shape[1], 0);
    const int64_t columns = columns_of(&whole->ids);
    for (int64_t slot = 0; slot < moe_elements(&whole->ids); slot++) {
        const int64_t id = task->id_pool ? rng_below(&random_numbers, task->id_pool)
                                         : rng_below(&random_numbers, task->experts + 2) - 1;
        store_value(&whole->ids, slot / columns, slot % columns, (double)id);
        if (!task->unweighted && (id < 0 || id == task->experts))
            store_value(&whole->weights, slot / columns, slot % columns, NAN);
    }
}

static void draw_layer(problem *task) {
    const bool routed = task->routed_by == BY_ROUTER;
    const int64_t tokens = task->first_token[task->cluster.count];
    const int64_t experts = task->experts;
    moe_parallel_args *whole = &task->whole;
    *whole = (moe_parallel_args){.size = sizeof *whole,
                                 .chunks = task->chunks,
                                 .experts = experts,
                                 .placement = task->placement,
                                 .routing = {.top_k = routed ? task->top_k : 0},
                                 .x = normal(true, tokens, HIDDEN, 0),
                                 .router = normal(routed, experts, HIDDEN, 0),
                                 .router_bias = normal(routed && task->biases, experts, 0, 0),
                                 .params = {normal(true, experts, 2 * WIDTH, HIDDEN),
                                            normal(task->biases, experts, 2 * WIDTH, 0),
                                            normal(true, experts, HIDDEN, WIDTH),
                                            normal(task->biases, experts, HIDDEN, 0)},
                                 .counts = fresh(shape(MOE_I32, experts, 0, 0), -1)};
    whole->out = fresh(whole->x, START);
    if (!routed)
        draw_slots(task);
    if (task->inference)
        return;
    task->whole_grad =
        (moe_parallel_grad_args){.size = sizeof task->whole_grad,
                                 .accumulate = task->accumulate,
                                 .dout = normal(true, tokens, HIDDEN, 0),
                                 .dlogits = normal(routed && task->biases, tokens, experts, 0),
                                 .dx = task->no_dx ? ABSENT : fresh(whole->x, START),
                                 .dweights = fresh(whole->weights, START),
                                 .drouter = fresh(whole->router, START),
                                 .drouter_bias = fresh(whole->router_bias, START),
                                 .dparams = gradients(whole->params)};
}

static void run_plain(const moe_op *op) { ck_assert_msg(run_on_host(op), "%s", failure()); }

static void solve_whole(const problem *task) {
    const moe_parallel_args *args = &task->whole;
    const moe_parallel_grad_args *grad = &task->whole_grad;
    const int64_t tokens = args->x.shape[0];
    moe_tensor ids =
        task->routed_by == BY_ROUTER ? shape(MOE_I32, tokens, task->top_k, 0) : args->ids;
    ids.dtype = MOE_I32;
    const int64_t slots = moe_elements(&ids);
    const moe_tensor h = fresh(shape(MOE_F32, slots, 2 * WIDTH, 0), 0);
    const moe_maps maps = {args->counts,
                           fresh(shape(MOE_I32, task->experts + 1, 0, 0), 0),
                           fresh(ids, 0),
                           fresh(shape(MOE_I32, slots, 0, 0), 0),
                           fresh(shape(MOE_I32, slots, 0, 0), 0),
                           ids.rank == 1 ? fresh(shape(MOE_I32, tokens + 1, 0, 0), 0) : ABSENT};
    if (task->routed_by != BY_ROUTER) {
        const moe_experts_args forward = {{sizeof forward, MOE_OP_EXPERTS},
                                          .x = args->x,
                                          args->ids,
                                          args->tokens,
                                          .weights = args->weights,
                                          args->params,
                                          maps,
                                          h,
                                          args->out};
        const moe_experts_grad_args backward = {{sizeof backward, MOE_OP_EXPERTS_GRAD},
                                                .accumulate = grad->accumulate,
                                                .x = args->x,
                                                args->weights,
                                                args->params,
                                                maps,
                                                h,
                                                grad->dout,
                                                grad->dx,
                                                grad->dweights,
                                                grad->dparams};
        run_plain(&forward.op);
        if (!task->inference)
            run_plain(&backward.op);
        return;
    }
    const moe_layer_args forward = {{sizeof forward, MOE_OP_LAYER},
                                    args->routing,
                                    .x = args->x,
                                    args->router,
                                    args->router_bias,
                                    .params = args->params,
                                    normal(true, tokens, task->experts, 0),
                                    fresh(ids, 0),
                                    normal(true, tokens, task->top_k, 0),
                                    maps,
                                    h,
                                    args->out};
    const moe_layer_grad_args backward = {{sizeof backward, MOE_OP_LAYER_GRAD},
                                          args->routing,
                                          .accumulate = grad->accumulate,
                                          .x = args->x,
                                          args->router,
                                          args->params,
                                          forward.logits,
                                          forward.ids,
                                          forward.weights,
                                          maps,
                                          h,
                                          grad->dout,
                                          grad->dlogits,
                                          grad->dx,
                                          grad->drouter,
                                          grad->drouter_bias,
                                          grad->dparams};
    run_plain(&forward.op);
    if (!task->inference)
        run_plain(&backward.op);
}

/* ---- A rank's part ---- */

static moe_tensor tokens_of(const problem *task, int32_t r, moe_tensor all) {
    return run_of(all, task->first_token[r], task->first_token[r + 1]);
}

static moe_tensor slots_of(const problem *task, int32_t r, moe_tensor all) {
    return all.rank == 1 ? run_of(all, task->first_slot[r], task->first_slot[r + 1])
                         : tokens_of(task, r, all);
}

static moe_tensor experts_of(const problem *task, int32_t r, moe_tensor all) {
    const moe_tensor own = fresh(all, 0);
    int64_t count = 0;
    for (int64_t expert = 0; expert < all.shape[0]; expert++) {
        if (task->placement[expert] != r)
            continue;
        const moe_tensor from = run_of(all, expert, expert + 1);
        const moe_tensor to = run_of(own, count, count + 1);
        copy_tensor(&to, &from);
        count++;
    }
    return run_of(own, 0, count);
}

static void deal(problem *task, int32_t r) {
    const moe_params *params = &task->whole.params;
    moe_parallel_args *args = &task->cluster.ranks[r].args;
    moe_parallel_grad_args *grad = &task->cluster.ranks[r].grad;
    *args = task->whole;
    args->x = tokens_of(task, r, args->x);
    args->ids = slots_of(task, r, args->ids);
    args->weights = slots_of(task, r, args->weights);
    const moe_tensor tokens = slots_of(task, r, args->tokens);
    args->tokens = fresh(tokens, 0);
    for (int64_t slot = 0; slot < moe_elements(&tokens); slot++)
        store_value(&args->tokens, slot, 0,
                    load_value(&tokens, slot, 0) - (double)task->first_token[r]);
    args->params = (moe_params){experts_of(task, r, params->w1), experts_of(task, r, params->b1),
                                experts_of(task, r, params->w2), experts_of(task, r, params->b2)};
    args->counts = fresh(args->counts, -1);
    args->out = fresh(args->x, NAN);
    *grad = task->whole_grad;
    grad->dout = tokens_of(task, r, grad->dout);
    grad->dlogits = tokens_of(task, r, grad->dlogits);
    grad->dx = fresh(tokens_of(task, r, grad->dx), NAN);
    grad->dweights = fresh(slots_of(task, r, grad->dweights), NAN);
    grad->drouter = fresh(grad->drouter, task->accumulate && r > 0 ? 0 : START);
    grad->drouter_bias = fresh(grad->drouter_bias, task->accumulate && r > 0 ? 0 : START);
    grad->dparams = task->inference ? (moe_params){0} : gradients(args->params);
}

void problem_open(problem *task) {
    random_numbers = rng_for(task->seed, "problem");
    for (int32_t r = 0; r < task->cluster.count; r++)
        task->first_token[r + 1] = task->first_token[r] + task->tokens[r];
    draw_layer(task);
    solve_whole(task);
    for (int32_t r = 0; r < task->cluster.count; r++)
        deal(task, r);
    job_open(&task->cluster);
}

void problem_close(problem *task) {
    job_close(&task->cluster);
    while (allocation_count > 0)
        free(allocations[--allocation_count]);
}

/* ---- Comparing ---- */

static void expect_same(const problem *task, const char *name, moe_tensor got, moe_tensor right) {
    ck_assert_int_eq(moe_elements(&got), moe_elements(&right));
    const int64_t columns = columns_of(&got);
    for (int64_t i = 0; i < moe_elements(&got); i++) {
        const double value = load_value(&got, i / columns, i % columns);
        const double answer = load_value(&right, i / columns, i % columns);
        if (!(fabs(value - answer) <= 2e-5 * (1 + fabs(answer))))
            ck_abort_msg("seed %d: %s[%d] is %g, expected %g", (int)task->seed, name, (int)i, value,
                         answer);
    }
}

/* `own` is rank 0's tensor. */
static moe_tensor summed(const problem *task, const moe_tensor *own) {
    const moe_tensor sum = fresh(*own, 0);
    const int64_t columns = columns_of(own);
    for (int32_t r = 0; r < task->cluster.count; r++) {
        const moe_tensor *part = (const moe_tensor *)((const char *)own + r * sizeof(rank));
        for (int64_t i = 0; i < moe_elements(own); i++)
            store_value(&sum, i / columns, i % columns,
                        load_value(&sum, i / columns, i % columns) +
                            load_value(part, i / columns, i % columns));
    }
    return sum;
}

void problem_solve(problem *task) {
    const moe_parallel_grad_args *right = &task->whole_grad;
    const rank *ranks = task->cluster.ranks;
    job_run(&task->cluster, train);
    for (int32_t r = 0; r < task->cluster.count; r++) {
        const moe_parallel_grad_args *grad = &ranks[r].grad;
        ck_assert_msg(ranks[r].status == MOE_OK, "seed %d: %s", (int)task->seed,
                      ranks[r].message.chars);
        expect_same(task, "out", ranks[r].args.out, tokens_of(task, r, task->whole.out));
        expect_same(task, "dx", grad->dx, tokens_of(task, r, right->dx));
        expect_same(task, "dweights", grad->dweights, slots_of(task, r, right->dweights));
        expect_same(task, "dw1", grad->dparams.w1, experts_of(task, r, right->dparams.w1));
        expect_same(task, "db1", grad->dparams.b1, experts_of(task, r, right->dparams.b1));
        expect_same(task, "dw2", grad->dparams.w2, experts_of(task, r, right->dparams.w2));
        expect_same(task, "db2", grad->dparams.b2, experts_of(task, r, right->dparams.b2));
    }
    expect_same(task, "counts", summed(task, &ranks->args.counts), task->whole.counts);
    expect_same(task, "drouter", summed(task, &ranks->grad.drouter), right->drouter);
    expect_same(task, "drouter_bias", summed(task, &ranks->grad.drouter_bias), right->drouter_bias);
}

/* moe run --transport. Every rank reads the file, and takes an even share of the tokens and of the
 * experts. Rank 0 puts the results together again. */
#include "team.h"

#include "harness/resident.h"

#include <math.h>
#include <stdlib.h>

typedef struct part {
    team *ranks;
    const case_file *file;
    moe_parallel_args args;
    moe_parallel_grad_args grad;
    bool ok;
} part;

static moe_tensor upload(part *mine, moe_tensor host) {
    const moe_tensor copy = team_tensor(mine->ranks, host, &mine->ok);
    mine->ok =
        mine->ok && succeeded(moe_upload(mine->ranks->device, NULL, copy.mem, moe_address(host.mem),
                                         (uint64_t)extent_bytes(&host)));
    return copy;
}

static moe_tensor whole(part *mine, const char *name) {
    return upload(mine, case_file_input(mine->file, name));
}

static moe_tensor share_of(part *mine, const char *name) {
    const moe_tensor all = case_file_input(mine->file, name);
    const int32_t rank = mine->ranks->world.rank;
    const int64_t first = even_start(mine->ranks, rank, all.shape[0]);
    const int64_t end = even_start(mine->ranks, rank + 1, all.shape[0]);
    return upload(mine, part_of(all, first, end - first));
}

static moe_tensor output(part *mine, moe_tensor like) {
    return team_tensor(mine->ranks, like, &mine->ok);
}

/* The router's gradients are summed over the ranks, so they stay in f32. */
static moe_tensor wide_output(part *mine, moe_tensor like) {
    like.dtype = moe_present(&like) ? MOE_F32 : MOE_NONE;
    return output(mine, like);
}

/* The first slot of a rank's tokens. Every slot goes to some rank, whatever its token. */
static int64_t first_slot(const part *mine, const moe_tensor *tokens, int32_t rank) {
    const int64_t first = even_start(mine->ranks, rank, case_file_input(mine->file, "x").shape[0]);
    const bool past_the_last = rank == mine->ranks->world.ranks;
    int64_t slot = 0;
    while (rank > 0 && slot < tokens->shape[0] &&
           (past_the_last || load_value(tokens, slot, 0) < (double)first))
        slot++;
    return slot;
}

static void take_ragged_slots(part *mine, moe_tensor tokens) {
    const moe_tensor ids = case_file_input(mine->file, "ids");
    const moe_tensor weights = case_file_input(mine->file, "weights");
    if (tokens.rank != 1 || ids.shape[0] != tokens.shape[0] || weights.shape[0] != ids.shape[0]) {
        mine->ok = fail("tokens, ids and weights: expected one entry for each slot");
        return;
    }
    const int32_t rank = mine->ranks->world.rank;
    const int64_t first = even_start(mine->ranks, rank, case_file_input(mine->file, "x").shape[0]);
    const int64_t begin = first_slot(mine, &tokens, rank);
    const int64_t end = first_slot(mine, &tokens, rank + 1);
    const moe_tensor renumbered = with_memory(part_of(tokens, begin, end - begin));
    for (int64_t slot = begin; slot < end; slot++) /* a wild token stays wild, and fits any dtype */
        store_value(&renumbered, slot - begin, 0,
                    fmin(fmax(load_value(&tokens, slot, 0) - (double)first, -1), INT32_MAX));
    mine->args.tokens = upload(mine, renumbered);
    mine->args.ids = upload(mine, part_of(ids, begin, end - begin));
    mine->args.weights = upload(mine, part_of(weights, begin, end - begin));
    free(renumbered.mem.handle);
}

static void take_routing(part *mine) {
    moe_parallel_args *args = &mine->args;
    const moe_tensor tokens = case_file_input(mine->file, "tokens");
    if (mine->file->kind == KIND_LAYER) {
        args->routing = mine->file->options.routing;
        args->router = whole(mine, "router");
        args->router_bias = whole(mine, "router_bias");
        args->bias = whole(mine, "bias");
        /* A top_k out of range is for the library to refuse. */
        const int64_t top_k = larger(smaller(args->routing.top_k, args->experts), 1);
        args->ids = output(mine, moe_matrix((moe_mem){0}, MOE_I32, args->x.shape[0], top_k));
    } else if (moe_present(&tokens)) {
        take_ragged_slots(mine, tokens);
    } else {
        args->ids = share_of(mine, "ids");
        args->weights = share_of(mine, "weights");
    }
}

static bool take_share(part *mine) {
    moe_parallel_args *args = &mine->args;
    if (mine->file->kind != KIND_EXPERTS && mine->file->kind != KIND_LAYER)
        return fail("--transport runs experts and layer cases, and this is of kind %s",
                    case_kinds[mine->file->kind].name);
    args->experts = case_file_input(mine->file, "w1").shape[0];
    if (args->experts > MOE_MAX_EXPERTS || case_file_input(mine->file, "x").shape[0] > INT32_MAX)
        return fail("expected at most %d experts and %d tokens", MOE_MAX_EXPERTS, INT32_MAX);
    args->placement = even_placement(mine->ranks, args->experts);
    args->activation = mine->file->options.activation;
    args->x = share_of(mine, "x");
    args->params = (moe_params){share_of(mine, "w1"), share_of(mine, "b1"), share_of(mine, "w2"),
                                share_of(mine, "b2")};
    args->out = output(mine, args->x);
    take_routing(mine);

    moe_parallel_grad_args *grad = &mine->grad;
    grad->dout = share_of(mine, "dout");
    if (!moe_present(&grad->dout))
        return mine->ok;
    grad->dx = output(mine, args->x);
    grad->dweights = output(mine, args->weights);
    grad->drouter = wide_output(mine, args->router);
    grad->drouter_bias = wide_output(mine, args->router_bias);
    grad->dparams = (moe_params){output(mine, args->params.w1), output(mine, args->params.b1),
                                 output(mine, args->params.w2), output(mine, args->params.b2)};
    return mine->ok;
}

static bool run_share(const part *mine) {
    const team *ranks = mine->ranks;
    const bool training = moe_present(&mine->grad.dout);
    moe_pass *pass = NULL;
    const bool ran =
        cluster_succeeded(ranks, moe_parallel_forward(ranks->cluster, &mine->args, NULL,
                                                      training ? &pass : NULL)) &&
        (!training || cluster_succeeded(ranks, moe_parallel_backward(ranks->cluster, &mine->args,
                                                                     &mine->grad, NULL, pass))) &&
        everyone(ranks, cluster_succeeded(ranks, moe_sync(ranks->device, NULL)));
    moe_pass_free(pass);
    return ran;
}

static void join(char **next, const float *data, size_t bytes, bool sum) {
    if (!sum)
        *next = mempcpy(*next, data, bytes);
    for (size_t i = 0; sum && i < bytes / sizeof *data; i++)
        ((float *)*next)[i] += data[i];
}

/* Lays the ranks' tensors end to end on rank 0, or with `sum` adds them, in f32. */
static void collect(part *mine, tensor_set *results, const char *name, moe_tensor own, bool sum) {
    const team *ranks = mine->ranks;
    if (!moe_present(&own))
        return;
    moe_tensor *all = team_share(ranks, &own, sizeof own);
    moe_tensor copy;
    mine->ok = download_tensor(ranks->device, own, &copy) && mine->ok;
    if (ranks->world.rank > 0) {
        team_send(ranks, 0, copy.mem.handle, (size_t)extent_bytes(&own));
    } else {
        for (int32_t rank = 1; !sum && rank < ranks->world.ranks; rank++)
            own.shape[0] += all[rank].shape[0];
        char *next = set_add(results, name, own)->mem.handle;
        join(&next, copy.mem.handle, (size_t)extent_bytes(&copy), sum);
        for (int32_t rank = 1; rank < ranks->world.ranks; rank++) {
            const size_t bytes = (size_t)extent_bytes(&all[rank]);
            float *data = allocate(bytes, 1);
            team_receive(ranks, rank, data, bytes);
            join(&next, data, bytes, sum);
            free(data);
        }
    }
    free(copy.mem.handle);
    free(all);
}

static bool collect_results(part *mine, tensor_set *results) {
    const moe_parallel_grad_args *grad = &mine->grad;
    const moe_params *dparams = &grad->dparams;
    const bool swap = mine->file->options.transposed;
    collect(mine, results, "out", mine->args.out, false);
    if (mine->file->kind == KIND_LAYER)
        collect(mine, results, "ids", mine->args.ids, false);
    collect(mine, results, "dx", grad->dx, false);
    collect(mine, results, "dweights", grad->dweights, false);
    collect(mine, results, "drouter", grad->drouter, true);
    collect(mine, results, "drouter_bias", grad->drouter_bias, true);
    collect(mine, results, "dw1", swap ? moe_transposed(dparams->w1) : dparams->w1, false);
    collect(mine, results, "db1", dparams->b1, false);
    collect(mine, results, "dw2", swap ? moe_transposed(dparams->w2) : dparams->w2, false);
    collect(mine, results, "db2", dparams->b2, false);
    return everyone(mine->ranks, mine->ok);
}

bool team_run_file(team *ranks, const char *path, case_file *file, tensor_set *results) {
    part mine = {ranks, file, {.size = sizeof mine.args}, {.size = sizeof mine.grad}, true};
    const bool ran = everyone(ranks, case_file_load(path, file) && take_share(&mine)) &&
                     run_share(&mine) && collect_results(&mine, results);
    free((void *)mine.args.placement);
    team_release(ranks);
    return ran;
}

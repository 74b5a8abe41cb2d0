/* moe bench --transport. Every rank also holds the whole layer, with T tokens of its own. That
 * plain layer gives the answers to verify with, a time to compare with, and the rank's speed. Times
 * are the host's, because these calls wait for the device and for other ranks. */
#include "team.h"

#include "harness/resident.h"

#include <math.h>
#include <stdlib.h>

/* The contenders take turns, so that a device that slows as it warms treats them alike. */
enum { ROUNDS = 3, VERIFIED_TOKENS = 64 };
enum { PLAIN, EVEN, COMPUTED, CONTENDERS };

typedef struct contender {
    moe_parallel_args args;
    moe_parallel_grad_args grad;
    moe_pass *pass;
    moe_traffic traffic;
    double seconds[ROUNDS];
} contender;

typedef struct race {
    team *ranks;
    resident layer;
    moe_layer_grad_args layer_grad;
    moe_exec exec;
    bool training, backward;
    contender field[CONTENDERS];
    int count;
    bool ok;
} race;

static moe_tensor output(race *run, moe_tensor like) {
    return team_tensor(run->ranks, like, &run->ok);
}

static moe_params gradients(race *run, moe_params params) {
    return (moe_params){output(run, params.w1), output(run, params.b1), output(run, params.w2),
                        output(run, params.b2)};
}

/* ---- The plain layer ---- */

static test_case as_forward(const test_case *spec) {
    static const char *const options[] = {"router_bias", "bias", "b1", "b2"};
    test_case forward = *spec;
    if (spec->code == MOE_OP_LAYER || !case_parse("layer", &forward))
        return *spec;
    const uint64_t operands = forward.operands;
    forward = *spec;
    forward.code = MOE_OP_LAYER;
    forward.operands = operands;
    for (size_t i = 0; i < COUNT_OF(options); i++)
        case_give(&forward, options[i], case_has(spec, options[i]));
    return forward;
}

static void reserve_workspace(race *run, const moe_op *op) {
    moe_choice choice = {0};
    run->ok = run->ok && succeeded(moe_query(run->ranks->device, op, NULL, &choice));
    if (choice.workspace_bytes > run->exec.workspace_bytes)
        run->exec.workspace_bytes = choice.workspace_bytes;
}

/* x serves as dout. */
static bool prepare_plain(race *run, const test_case *spec) {
    const test_case forward = as_forward(spec);
    const moe_layer_args *layer = &run->layer.args.layer;
    run->ok = resident_create(&run->layer, run->ranks->device, &forward, NULL);
    reserve_workspace(run, &layer->op);
    if (run->backward) {
        run->layer_grad = (moe_layer_grad_args){{sizeof run->layer_grad, MOE_OP_LAYER_GRAD},
                                                layer->routing,
                                                layer->activation,
                                                .x = layer->x,
                                                layer->router,
                                                layer->params,
                                                layer->logits,
                                                layer->ids,
                                                layer->weights,
                                                layer->maps,
                                                layer->h,
                                                .dout = layer->x,
                                                .dx = output(run, layer->x),
                                                output(run, layer->router),
                                                .dparams = gradients(run, layer->params)};
        reserve_workspace(run, &run->layer_grad.op);
    }
    const int64_t bytes = (int64_t)run->exec.workspace_bytes;
    run->exec.workspace = output(run, moe_vector((moe_mem){0}, MOE_U8, bytes)).mem;
    return run->ok && succeeded(moe_run(run->ranks->device, &layer->op, &run->exec));
}

/* ---- The layer across the ranks ---- */

/* This rank's experts, from the host's copy of the plain layer's. */
static moe_tensor local_stack(race *run, const char *name, const int32_t *placement) {
    const operand *which = call_operand(run->layer.of, name);
    if (!which)
        return (moe_tensor){0};
    const moe_tensor *host = &run->layer.host[which - run->layer.of->operands];
    const int64_t width = moe_dtype_bytes(host->dtype);
    moe_tensor stack = which->tensor;
    stack.shape[0] = 1;
    const uint64_t bytes = (uint64_t)extent_bytes(&stack);
    stack.shape[0] = 0;
    for (int64_t expert = 0; expert < host->shape[0]; expert++)
        stack.shape[0] += placement[expert] == run->ranks->world.rank;
    stack = output(run, stack);
    moe_mem next = stack.mem;
    for (int64_t expert = 0; run->ok && expert < host->shape[0]; expert++) {
        if (placement[expert] != run->ranks->world.rank)
            continue;
        const char *from = (char *)moe_address(host->mem) + expert * host->stride[0] * width;
        run->ok = succeeded(moe_upload(run->ranks->device, NULL, next, from, bytes));
        next.offset += (uint64_t)(stack.stride[0] * width);
    }
    return stack;
}

static bool run_forward(const race *run, contender *entry) {
    moe_pass_free(entry->pass);
    return cluster_succeeded(run->ranks,
                             moe_parallel_forward(run->ranks->cluster, &entry->args, NULL,
                                                  run->training ? &entry->pass : NULL));
}

static bool run_once(race *run, int which) {
    const team *ranks = run->ranks;
    contender *entry = &run->field[which];
    if (which == PLAIN)
        return succeeded(moe_run(
            ranks->device, run->backward ? &run->layer_grad.op : &run->layer.args.op, &run->exec));
    if (!run->backward)
        return run_forward(run, entry);
    return cluster_succeeded(ranks, moe_parallel_backward(ranks->cluster, &entry->args,
                                                          &entry->grad, NULL, entry->pass));
}

/* Takes over the placement, and runs once. */
static bool enter(race *run, const int32_t *placement) {
    const moe_layer_args *layer = &run->layer.args.layer;
    const int64_t experts = layer->router.shape[0];
    contender *entry = &run->field[run->count++];
    entry->args = (moe_parallel_args){
        .size = sizeof entry->args,
        .experts = experts,
        placement,
        layer->routing,
        layer->activation,
        layer->x,
        layer->router,
        layer->router_bias,
        layer->bias,
        .params = {local_stack(run, "w1", placement), local_stack(run, "b1", placement),
                   local_stack(run, "w2", placement), local_stack(run, "b2", placement)},
        .counts = output(run, moe_vector((moe_mem){0}, MOE_I32, experts)),
        .out = output(run, layer->x)};
    if (run->backward)
        entry->grad = (moe_parallel_grad_args){.size = sizeof entry->grad,
                                               .dout = layer->x,
                                               .dx = output(run, layer->x),
                                               .drouter = output(run, layer->router),
                                               .dparams = gradients(run, entry->args.params)};
    const bool ran = everyone(run->ranks, run->ok) && (!run->backward || run_forward(run, entry)) &&
                     run_once(run, run->count - 1);
    entry->traffic = moe_cluster_traffic(run->ranks->cluster);
    return ran;
}

/* ---- Verifying ---- */

static bool compare_token(const race *run, moe_tensor got, moe_tensor expected, int64_t token) {
    const double tolerance = got.dtype == MOE_F32 ? 1e-4 : got.dtype == MOE_F16 ? 4e-3 : 3e-2;
    moe_tensor rows[2] = {got, expected};
    bool ok = true;
    for (int i = 0; i < 2; i++)
        ok = download_tensor(run->ranks->device, part_of(rows[i], token, 1), &rows[i]) && ok;
    double error = 0;
    double norm = 0;
    for (int64_t column = 0; column < got.shape[1]; column++) {
        error = hypot(error, load_value(&rows[0], 0, column) - load_value(&rows[1], 0, column));
        norm = hypot(norm, load_value(&rows[1], 0, column));
    }
    free(rows[0].mem.handle);
    free(rows[1].mem.handle);
    return ok && (error <= tolerance * norm ||
                  fail("%s of token %lld differs from the plain layer's by %.3g",
                       run->backward ? "dx" : "out", (long long)token, error / norm));
}

static bool verify(const race *run, const contender *entry) {
    const moe_tensor got = run->backward ? entry->grad.dx : entry->args.out;
    const moe_tensor expected = run->backward ? run->layer_grad.dx : run->layer.args.layer.out;
    bool ok = true;
    for (int64_t i = 0; ok && i < VERIFIED_TOKENS; i++)
        ok = compare_token(run, got, expected, (got.shape[0] - 1) * i / (VERIFIED_TOKENS - 1));
    return everyone(run->ranks, ok);
}

/* ---- Timing ---- */

static double slowest(const team *ranks, double mine) {
    double *all = team_share(ranks, &mine, sizeof mine);
    for (int32_t rank = 0; rank < ranks->world.ranks; rank++)
        mine = fmax(mine, all[rank]);
    free(all);
    return mine;
}

static double time_repeats(race *run, int which, int64_t repeats) {
    const double started = seconds_now();
    for (int64_t i = 0; run->ok && i < repeats; i++)
        run->ok = run_once(run, which);
    run->ok = cluster_succeeded(run->ranks, moe_sync(run->ranks->device, NULL)) && run->ok;
    const double seconds = (seconds_now() - started) / (double)repeats;
    return which == PLAIN ? seconds : slowest(run->ranks, seconds);
}

/* Each rank times its own plain layer. The others count as finished when the last rank has. */
static bool time_round(race *run, int which, double window, double *seconds) {
    (void)time_repeats(run, which, 1);
    const double estimate = time_repeats(run, which, 1);
    const double repeats = fmax(ceil(window / ROUNDS / estimate), 1);
    *seconds = time_repeats(run, which,
                            (int64_t)(which == PLAIN ? repeats : slowest(run->ranks, repeats)));
    return everyone(run->ranks, run->ok);
}

static double median_seconds(const contender *entry) {
    const double *t = entry->seconds;
    _Static_assert(ROUNDS == 3, "the median of three");
    return fmax(fmin(t[0], t[1]), fmin(fmax(t[0], t[1]), t[2]));
}

static bool enter_computed(race *run, double plain_seconds) {
    const team *ranks = run->ranks;
    const moe_parallel_args *even = &run->field[EVEN].args;
    const size_t experts = (size_t)even->experts;
    const double speed = 1 / plain_seconds;
    moe_tensor counts;
    run->ok = download_tensor(ranks->device, even->counts, &counts);
    int32_t *all_counts = team_share(ranks, counts.mem.handle, experts * sizeof *all_counts);
    double *speeds = team_share(ranks, &speed, sizeof speed);
    double *loads = allocate(experts, sizeof *loads);
    int32_t *placement = allocate(experts, sizeof *placement);
    for (size_t i = 0; i < experts * ranks->world.ranks; i++)
        loads[i % experts] += all_counts[i];
    run->ok = run->ok && succeeded(moe_place(even->experts, loads, ranks->world.ranks, speeds, NULL,
                                             placement));
    free(counts.mem.handle);
    free(all_counts);
    free(speeds);
    free(loads);
    return enter(run, placement);
}

static enum bench_outcome run_race(race *run, const test_case *spec, const bench_options *options) {
    double plain_seconds = 0;
    if (!everyone(run->ranks, prepare_plain(run, spec)) ||
        !enter(run, even_placement(run->ranks, spec->experts)) ||
        !time_round(run, PLAIN, options->window, &plain_seconds) ||
        (run->ranks->world.ranks > 1 && !enter_computed(run, plain_seconds)))
        return BENCH_FAILED;
    const bool verifying = slowest(run->ranks, options->verify) > 0;
    for (int which = EVEN; verifying && which < run->count; which++)
        if (!verify(run, &run->field[which]))
            return BENCH_WRONG;
    for (int round = 0; round < ROUNDS; round++)
        for (int which = 0; which < run->count; which++)
            if (!time_round(run, which, options->window, &run->field[which].seconds[round]))
                return BENCH_FAILED;
    return BENCH_TIMED;
}

/* ---- Reporting ---- */

static json_t *report_plain(const race *run) {
    const double mine = median_seconds(&run->field[PLAIN]);
    double *all = team_share(run->ranks, &mine, sizeof mine);
    json_t *times = json_array();
    text line = {0};
    for (int32_t rank = 0; rank < run->ranks->world.ranks; rank++) {
        json_array_append_new(times, json_real(all[rank] * 1e6));
        append(&line, "%s%10.1f us", rank ? "," : "", all[rank] * 1e6);
    }
    if (!wants_json())
        printf("%s  the plain layer, on each rank\n", line.chars);
    free(all);
    return times;
}

static json_t *report_placement(const race *run, const contender *entry, const char *name) {
    const moe_tensor *x = &entry->args.x;
    contender *all = team_share(run->ranks, entry, sizeof *entry);
    json_t *experts = json_array();
    text split = {0};
    int64_t bytes = 0;
    int64_t slot_bytes = 0;
    for (int32_t rank = 0; rank < run->ranks->world.ranks; rank++) {
        const json_int_t local = all[rank].args.params.w1.shape[0];
        json_array_append_new(experts, json_integer(local));
        append(&split, "%s%lld", rank ? "+" : "", local);
        bytes += all[rank].traffic.bytes_sent;
        slot_bytes += 2 * all[rank].traffic.slots_sent * x->shape[1] * moe_dtype_bytes(x->dtype);
    }
    free(all);
    const double microseconds = median_seconds(entry) * 1e6;
    if (!wants_json())
        printf("%10.1f us  %s placement of %s experts; sent %.3f MB, where one row per slot is "
               "%.3f MB\n",
               microseconds, name, split.chars, (double)bytes / 1e6, (double)slot_bytes / 1e6);
    return json_pack("{s:f, s:o, s:I, s:I}", "microseconds", microseconds, "experts", experts,
                     "bytes_sent", (json_int_t)bytes, "bytes_at_one_row_per_slot",
                     (json_int_t)slot_bytes);
}

static bool check_case(const test_case *spec, const bench_options *options) {
    if (options->kernel || options->time_steps)
        return fail("--transport takes neither --kernel nor --steps");
    if ((spec->code != MOE_OP_LAYER && spec->code != MOE_OP_LAYER_GRAD) || spec->tokens == 0 ||
        spec->bad || spec->values || spec->routing.replay || spec->accumulate ||
        case_has(spec, "expert_map"))
        return fail("--transport times forward, backward and inference, without T=0, bad, values, "
                    "replay, accumulate or an expert_map");
    return true;
}

enum bench_outcome team_bench(team *ranks, const test_case *spec, const bench_options *options,
                              json_t *entry) {
    static const char *const names[CONTENDERS] = {"plain_microseconds", "even", "computed"};
    if (!everyone(ranks, check_case(spec, options)))
        return BENCH_FAILED;
    race *run = allocate(1, sizeof *run);
    run->ranks = ranks;
    run->training = case_has(spec, "h");
    run->backward = spec->code == MOE_OP_LAYER_GRAD;
    run->count = EVEN;
    const enum bench_outcome outcome = run_race(run, spec, options);
    for (int which = 0; which < run->count; which++) {
        contender *each = &run->field[which];
        if (outcome == BENCH_TIMED)
            json_object_set_new(entry, names[which],
                                which == PLAIN ? report_plain(run)
                                               : report_placement(run, each, names[which]));
        moe_pass_free(each->pass);
        free((void *)each->args.placement);
    }
    resident_destroy(&run->layer);
    team_release(ranks);
    free(run);
    return outcome;
}

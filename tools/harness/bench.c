#include "bench.h"

#include "sample.h"
#include "timing.h"

#include <math.h>
#include <stdlib.h>

/* A small case runs on several sets of data in turn, until together they are far larger than a
 * cache. */
#define COLD_BYTES 4e8
enum { MAX_VARIANTS = 32 };

typedef struct rig {
    moe_device *device;
    resident variants[MAX_VARIANTS];
    int count;
    moe_exec exec;
} rig;

static double bytes_of(const operand *which) {
    return (double)moe_elements(&which->tensor) * moe_dtype_bytes(which->tensor.dtype);
}

static double count_flops(const call *of) {
    const double rows = of->plan.offsets[of->spec.local_experts];
    const bool backward =
        of->spec.code == MOE_OP_EXPERTS_GRAD || of->spec.code == MOE_OP_LAYER_GRAD;
    double flops = 0;
    FOR_OPERANDS(each, of) {
        const moe_tensor *w = &each->tensor;
        const bool unused = backward && is_named(each, "params.w1") && !case_has(&of->spec, "dx");
        if (w->rank == 3 && !unused)
            flops += 2 * rows * (double)w->shape[1] * (double)w->shape[2];
    }
    return flops;
}

static double count_bytes(const call *of) {
    const int32_t experts = of->spec.local_experts;
    double used = 0;
    for (int32_t expert = 0; expert < experts; expert++)
        used += of->plan.counts[expert] > 0;
    double bytes = 0;
    FOR_OPERANDS(each, of) {
        double share = each->axes[0] == 'L' && !each->written ? used / experts : 1;
        if (each->axes[0] == 'R' && each->axes[1])
            share = of->plan.offsets[experts] / fmax((double)of->plan.rows, 1);
        bytes += share * bytes_of(each) * (each->read + each->written);
    }
    return bytes;
}

static double count_weight_bytes(const call *of) {
    double bytes = 0;
    FOR_OPERANDS(each, of)
        bytes += each->tensor.rank == 3 ? bytes_of(each) : 0;
    return bytes;
}

static double measure_skew(const call *of) {
    double most = 0;
    double all = 0;
    for (int32_t expert = 0; expert < of->spec.local_experts; expert++) {
        most = fmax(most, of->plan.counts[expert]);
        all += of->plan.counts[expert];
    }
    return most * of->spec.local_experts / fmax(all, 1);
}

/* The operands that the backward call shares with this one, other than the parameters. */
static int64_t count_kept(const call *of) {
    double bytes = 0;
    if ((of->spec.code == MOE_OP_LAYER || of->spec.code == MOE_OP_EXPERTS) &&
        case_has(&of->spec, "h"))
        FOR_OPERANDS(each, of)
            if (!strchr("LE", each->axes[0]) && !is_named(each, "out"))
                bytes += bytes_of(each);
    return (int64_t)bytes;
}

/* Also makes room for the layer with its ids given, which is how a routing is learnt. */
static enum bench_outcome prepare_exec(rig *bench, const test_case *spec, bench_result *result) {
    call *of = call_create(spec, NULL, NULL);
    moe_choice choice = {0};
    moe_choice learning = {0};
    const moe_status status =
        query_steps(bench->device, &of->args.op, bench->exec.kernel, &choice, &result->found);
    (void)succeeded(status);
    if (spec->code == MOE_OP_LAYER && status == MOE_OK) {
        of->args.layer.ids = moe_matrix((moe_mem){0}, MOE_I32, spec->tokens, spec->routing.top_k);
        (void)moe_query(bench->device, &of->args.op, &bench->exec, &learning);
    }
    call_destroy(of);
    if (status != MOE_OK)
        return status == MOE_UNSUPPORTED && bench->exec.kernel ? BENCH_DECLINED : BENCH_FAILED;
    result->workspace_bytes = (int64_t)choice.workspace_bytes;
    bench->exec.workspace_bytes =
        (uint64_t)larger(larger(result->workspace_bytes, 1), (int64_t)learning.workspace_bytes);
    return succeeded(moe_alloc(bench->device, bench->exec.workspace_bytes, &bench->exec.workspace))
               ? BENCH_TIMED
               : BENCH_FAILED;
}

/* Weights that overflow the cache alone are shared, and met by other routings. */
static bool add_variant(rig *bench, test_case spec) {
    const resident *first = bench->count > 0 ? bench->variants : NULL;
    spec.seed ^= bench->count;
    resident *next = &bench->variants[bench->count++];
    if (first && count_weight_bytes(first->of) <= COLD_BYTES / 2)
        return resident_copy(next, first);
    return resident_create(next, bench->device, &spec, first) &&
           resident_learn_routing(next, &bench->exec);
}

static bool run_afresh(const rig *bench) {
    return resident_reset(bench->variants) &&
           succeeded(moe_run(bench->device, &bench->variants->args.op, &bench->exec)) &&
           succeeded(moe_sync(bench->device, NULL));
}

static enum bench_outcome verify(const rig *bench) {
    uint64_t digests[2] = {0};
    if (!run_afresh(bench))
        return BENCH_FAILED;
    if (!verify_samples(bench->variants))
        return BENCH_WRONG;
    for (size_t i = 0; i < COUNT_OF(digests); i++)
        if (!run_afresh(bench) || !digest_outputs(bench->variants, &digests[i]))
            return BENCH_FAILED;
    return digests[0] == digests[1] || fail("two runs give different bits") ? BENCH_TIMED
                                                                            : BENCH_WRONG;
}

static enum bench_outcome measure(rig *bench, const test_case *spec, const bench_options *options,
                                  bench_result *result) {
    if (!add_variant(bench, *spec))
        return BENCH_FAILED;
    const enum bench_outcome verdict = options->verify ? verify(bench) : BENCH_TIMED;
    if (verdict != BENCH_TIMED)
        return verdict;

    const call *first = bench->variants->of;
    const bool on_host = same(moe_describe(bench->device).backend, "cpu");
    while (!on_host && bench->count < MAX_VARIANTS &&
           bench->count * count_bytes(first) < COLD_BYTES)
        if (!add_variant(bench, *spec))
            return BENCH_FAILED;
    for (int i = 0; i < bench->count; i++) {
        result->flops += count_flops(bench->variants[i].of) / bench->count;
        result->bytes += count_bytes(bench->variants[i].of) / bench->count;
    }
    result->skew = measure_skew(first);
    result->kept_bytes = count_kept(first);
    return time_calls(bench->variants, bench->count, &bench->exec, options->window,
                      &result->seconds, options->time_steps ? result->step_seconds : NULL)
               ? BENCH_TIMED
               : BENCH_FAILED;
}

enum bench_outcome bench_case(moe_device *device, const test_case *spec,
                              const bench_options *options, bench_result *result) {
    *result = (bench_result){0};
    const bool padded_sum = spec->code == MOE_OP_MATMUL_WGRAD && (spec->align || spec->capacity);
    if (spec->tokens == 0 || spec->bad || spec->values || spec->lead || spec->in_place ||
        padded_sum) {
        fail("T=0, bad, values, lead, in_place and a padded matmul_wgrad can be checked, but not "
             "timed");
        return BENCH_FAILED;
    }
    if (options->verify && case_has(spec, "row_count")) {
        fail("row_count can be checked, or timed with --no-verify");
        return BENCH_FAILED;
    }
    rig *bench = allocate(1, sizeof *bench);
    bench->device = device;
    bench->exec.kernel = options->kernel;
    enum bench_outcome outcome = prepare_exec(bench, spec, result);
    if (outcome == BENCH_TIMED) {
        outcome = measure(bench, spec, options, result);
        moe_free(device, bench->exec.workspace);
    }
    for (int i = bench->count - 1; i >= 0; i--)
        resident_destroy(&bench->variants[i]);
    free(bench);
    return outcome;
}

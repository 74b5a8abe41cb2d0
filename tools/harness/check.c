#include "check.h"

#include "inputs.h"
#include "judge.h"
#include "record.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* Outputs, guards and workspace hold the first on one run and the second on the next. Both are NaN
 * or huge as floats, and an element that no run wrote differs between the two. */
enum { FIRST_POISON = 0xff, SECOND_POISON = 0x7f };
enum { MAX_CHOICES = 32 };

typedef struct session {
    const check_options *options;
    check_totals *totals;
    target tested, reference;
    atomic_bool stopped;
    text mistake; /* why the library refuses a case, on any backend */
} session;

/* One way to run a case. */
typedef struct choice {
    char pin[64];
    steps found;
    text names;
} choice;

typedef struct trial {
    session *all;
    target *tested, *reference;
    const char *line;
    call *of;
    char *inputs, *expected, *before, *first, *second;
    moe_status expected_status;
    choice choices[MAX_CHOICES];
    int choice_count;
    int64_t skips;
} trial;

static const char *pin_of(const choice *way) { return way->pin[0] ? way->pin : NULL; }

static bool uses(const steps *found, const char *kernel) {
    for (int i = 0; i < found->count; i++)
        if (kernel_matches(found->list[i].kernel, kernel))
            return true;
    return false;
}

/* Keeps a pin if the call takes it and it leads to kernels that no earlier pin did. */
static moe_status consider(trial *job, const char *pin, size_t pin_length) {
    const char *wanted = job->all->options->kernel;
    if (job->choice_count == MAX_CHOICES)
        return MOE_OK;
    choice *next = &job->choices[job->choice_count];
    (void)snprintf(next->pin, sizeof next->pin, "%.*s", (int)pin_length, pin);
    moe_choice chosen;
    const moe_status status =
        query_steps(job->tested->device, &job->of->args.op, pin_of(next), &chosen, &next->found);
    if (status != MOE_OK || (wanted && !same(wanted, next->pin) && !uses(&next->found, wanted)))
        return status;
    next->names.chars[0] = '\0';
    append_steps(&next->names, &next->found);
    for (const choice *earlier = job->choices; earlier < next; earlier++)
        if (same(earlier->names.chars, next->names.chars))
            return MOE_OK;
    job->choice_count++;
    return MOE_OK;
}

/* No pin, each kernel of the operation and, for a recipe, each family that its steps can come from.
 */
static bool list_choices(trial *job) {
    const check_totals *totals = job->all->totals;
    const char *wanted = job->all->options->kernel;
    const uint32_t code = job->of->spec.code;
    const moe_status status = consider(job, "", 0);
    if (status == MOE_INVALID) {
#pragma omp critical(totals)
        if (!job->all->mistake.chars[0])
            append(&job->all->mistake, "case '%s': %s", job->line, moe_last_error());
        return true;
    }
    if (!succeeded(status))
        return false;
    const char *name = NULL;
    for (uint32_t i = 0; (name = moe_kernel_name(job->tested->device, code, i)); i++)
        if (!wanted || kernel_matches(name, wanted))
            job->skips += consider(job, name, strlen(name)) != MOE_OK;
    if (is_recipe(code) && wanted)
        (void)consider(job, wanted, strlen(wanted));
    for (int i = 0; is_recipe(code) && !wanted && i < totals->kernel_count; i++)
        (void)consider(job, totals->kernels[i].name, strcspn(totals->kernels[i].name, "."));
    return true;
}

static void prepare(const trial *job, char *image, int poison) {
    memset(image, poison, (size_t)job->of->image_bytes);
    FOR_OPERANDS(each, job->of) {
        const moe_tensor to = view(each, image);
        const moe_tensor from = view(each, job->inputs);
        if (each->read)
            copy_tensor(&to, &from);
    }
}

static bool ran(moe_status status) { return status == MOE_OK || status == MOE_INDEX_FAULT; }

static bool run_reference(trial *job) {
    char **const images[] = {&job->inputs, &job->expected, &job->before, &job->first, &job->second};
    for (size_t i = 0; i < COUNT_OF(images); i++)
        *images[i] = allocate((size_t)job->of->image_bytes, 1);
    if (!fill_inputs(job->of, job->inputs))
        return false;
    prepare(job, job->expected, FIRST_POISON);
    job->expected_status = target_run(job->reference, job->of, NULL, job->expected, FIRST_POISON);
    return ran(job->expected_status) || fail("the reference failed: %s", failure());
}

static _Atomic(const char *) in_flight = "";
const char *check_case_in_flight(void) { return in_flight; }

static bool run_once(trial *job, const choice *way, char *image, int poison) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    const bool shared = job->tested == &job->all->tested;
    prepare(job, image, poison);
    memcpy(job->before, image, (size_t)job->of->image_bytes);

    if (shared)
        pthread_mutex_lock(&turn);
    moe_status status = MOE_DEVICE_ERROR;
    fail("%s", "");
    if (!job->all->stopped) {
        in_flight = job->line;
        status = target_run(job->tested, job->of, pin_of(way), image, poison);
        if (status == MOE_DEVICE_ERROR && moe_sync(job->tested->device, NULL) == MOE_DEVICE_ERROR)
            job->all->stopped = true;
    }
    if (shared)
        pthread_mutex_unlock(&turn);

    if (!ran(status) || !judge_untouched(job->of, image, job->before))
        return false;
    return status == job->expected_status ||
           fail(status == MOE_OK ? "a bad index went unreported"
                                 : "an index fault was reported, but every index is good");
}

static bool run_choice(trial *job, const choice *way) {
    if (!run_once(job, way, job->first, FIRST_POISON))
        return false;
    return !has_defined_result(job->of) || (judge_outputs(job->of, job->first, job->expected) &&
                                            run_once(job, way, job->second, SECOND_POISON) &&
                                            judge_repeat(job->of, job->second, job->first));
}

static void count_run(const trial *job, const choice *way, bool passed) {
    const check_options *options = job->all->options;
    check_totals *totals = job->all->totals;
    if (!passed && !failure()[0])
        return; /* it never ran, because another case had stopped the device */
#pragma omp critical(totals)
    {
        totals->runs++;
        totals->failures += !passed;
        for (struct kernel_use *use = totals->kernels; use < totals->kernels + totals->kernel_count;
             use++) {
            bool used = false;
            for (int i = 0; i < way->found.count; i++)
                used |= same(way->found.list[i].operation, use->operation) &&
                        same(way->found.list[i].kernel, use->name);
            use->runs += used;
            use->failures += used && !passed;
        }
        const check_failure failed = {job->line, pin_of(way), way->names.chars, failure()};
        if (!passed && options->on_failure)
            options->on_failure(options->user, &failed);
    }
}

static void check_case(session *all, target *tested, target *reference, const char *line) {
    const check_options *options = all->options;
    trial *job = allocate(1, sizeof *job);
    job->all = all;
    job->tested = tested;
    job->reference = reference;
    job->line = line;
    test_case spec;
    (void)case_parse(line, &spec);
    job->of = call_create(&spec, NULL, NULL);

    if (!list_choices(job) || (job->choice_count && !run_reference(job)) ||
        (job->choice_count && options->record &&
         !record_case(options->record, line, job->of, job->inputs, reference))) {
        count_run(job, &(choice){0}, false);
        job->choice_count = 0;
    }
    for (const choice *way = job->choices; way < job->choices + job->choice_count; way++)
        count_run(job, way, run_choice(job, way));
#pragma omp critical(totals)
    {
        all->totals->cases++;
        all->totals->skips += job->skips;
        if (options->on_progress)
            options->on_progress(options->user, all->totals);
    }
    char *const images[] = {job->inputs, job->expected, job->before, job->first, job->second};
    for (size_t i = 0; i < COUNT_OF(images); i++)
        free(images[i]);
    call_destroy(job->of);
    free(job);
}

static bool list_kernels(const session *all) {
    check_totals *totals = all->totals;
    const char *wanted = all->options->kernel;
    bool known = !wanted || same(wanted, "recipe");
    for (uint32_t code = 1; code < MOE_OP_COUNT; code++) {
        const char *name = NULL;
        for (uint32_t i = 0; (name = moe_kernel_name(all->tested.device, code, i)); i++) {
            if (same(name, "recipe") || totals->kernel_count == (int)COUNT_OF(totals->kernels))
                continue;
            struct kernel_use *use = &totals->kernels[totals->kernel_count++];
            use->operation = moe_signature_of(code)->name;
            (void)snprintf(use->name, sizeof use->name, "%s", name);
            known = known || kernel_matches(name, wanted);
        }
    }
    return known || fail("%s has no kernel or family '%s'; `moe devices --kernels` lists them",
                         moe_describe(all->tested.device).backend, wanted);
}

/* The cpu backend works on the calling thread, so each thread opens its own. */
static target *for_this_thread(target *shared, target *own) {
    const bool on_host = same(moe_describe(shared->device).backend, "cpu");
    return on_host && target_open(own, "cpu", shared->exact) ? own : shared;
}

static void check_in_parallel(session *all, const case_list *cases) {
#pragma omp parallel if (cases->count > 1)
    {
        target own[2] = {0};
        target *tested = for_this_thread(&all->tested, &own[0]);
        target *reference = for_this_thread(&all->reference, &own[1]);
#pragma omp for schedule(dynamic)
        for (int64_t i = 0; i < cases->count; i++)
            if (!all->stopped)
                check_case(all, tested, reference, cases->lines[i]);
        target_close(&own[0]);
        target_close(&own[1]);
    }
}

bool check_cases(const check_options *options, const case_list *cases, check_totals *totals) {
    session all = {.options = options, .totals = totals};
    *totals = (check_totals){0};
    for (int64_t i = 0; i < cases->count; i++) {
        test_case spec;
        if (!case_parse(cases->lines[i], &spec))
            return fail("case '%s': %s", cases->lines[i], failure());
    }
    const bool ready =
        target_open(&all.tested, options->backend, options->exact) &&
        target_open(&all.reference, options->against ? options->against : "cpu", false) &&
        list_kernels(&all);
    if (ready && options->on_open)
        options->on_open(options->user, moe_describe(all.tested.device),
                         moe_describe(all.reference.device));
    if (ready)
        check_in_parallel(&all, cases);
    totals->stopped = all.stopped;
    in_flight = "";
    target_close(&all.tested);
    target_close(&all.reference);
    return ready && (!all.mistake.chars[0] || fail("%s", all.mistake.chars));
}

/* moe check */
#include "command.h"

#include "harness/check.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

static const char help[] =
    "usage: moe check [CASE...] [options]\n\n"
    "Runs the case table on every kernel of MOE_BACKEND that accepts each case, and compares with\n"
    "the cpu reference. A CASE, such as 'matmul dtype=f16 H=72 +bias', is run in place of the "
    "table.\n\n"
    "  --op NAME,...        only these operations\n"
    "  --kernel NAME        only this kernel or family of kernels\n"
    "  --small              only the small cases, each tensor allocated at its exact size\n"
    "  --random N           N random cases in place of the table\n"
    "  --seed S             their seed (default 1)\n"
    "  --against BACKEND    compare with this backend in place of cpu\n"
    "  --record DIR         also write case files there, with the reference's answers\n"
    "  --list               print the cases and run nothing\n"
    "  --verbose            count each kernel's runs, and show every failure\n";

/* Failures that are shown for one choice of kernels, so that one broken kernel does not bury the
 * rest. */
enum { SHOWN_FAILURES = 4, PROGRESS_SECONDS = 5 };

typedef struct request {
    check_options options;
    uint32_t operations;
    int64_t random, seed;
    bool list, verbose;
    bool whole_table;
    case_list cases;
    double started, last_progress;
    json_t *report, *failures_by_steps;
} request;

static void on_open(void *user, moe_description tested, moe_description reference) {
    const request *task = user;
    json_object_set_new(task->report, "device", json_device(tested));
    json_object_set_new(task->report, "reference", json_device(reference));
    if (!wants_json())
        printf("checking %s:%d (%s) against %s:%d on %" PRId64 " cases\n", tested.backend,
               tested.ordinal, tested.name, reference.backend, reference.ordinal,
               task->cases.count);
}

static void on_failure(void *user, const check_failure *failed) {
    const request *task = user;
    text repro = {0};
    append(&repro, "moe check '%s'", failed->line);
    if (failed->kernel)
        append(&repro, " --kernel %s", failed->kernel);
    if (task->options.against)
        append(&repro, " --against %s", task->options.against);
    json_array_append_new(json_object_get(task->report, "failures"),
                          json_pack("{s:o, s:o, s:o}", "repro", json_text(repro.chars), "steps",
                                    json_text(failed->steps), "message",
                                    json_text(failed->message)));

    const json_int_t earlier =
        json_integer_value(json_object_get(task->failures_by_steps, failed->steps));
    json_object_set_new(task->failures_by_steps, failed->steps, json_integer(earlier + 1));
    if (wants_json())
        return;
    printf("FAIL %s\n", repro.chars);
    if (task->verbose || earlier < SHOWN_FAILURES) {
        print_indented(failed->steps);
        print_indented(failed->message);
    }
}

static void on_progress(void *user, const check_totals *totals) {
    request *task = user;
    if (wants_json() || seconds_now() < task->last_progress + PROGRESS_SECONDS)
        return;
    task->last_progress = seconds_now();
    (void)fprintf(stderr, "%" PRId64 " of %" PRId64 " cases, %" PRId64 " failures\n", totals->cases,
                  task->cases.count, totals->failures);
}

/* Names the case that hung or crashed, and lets the signal take its course. */
static void on_signal(int number) {
    const char *const parts[] = {"moe: stopped at: moe check '", check_case_in_flight(), "'\n"};
    for (size_t i = 0; i < COUNT_OF(parts) && *parts[1]; i++)
        if (write(STDERR_FILENO, parts[i], strlen(parts[i])) < 0)
            break;
    (void)raise(number);
}

static void watch_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGABRT};
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = (int)SA_RESETHAND};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction old;
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(numbers[i], &action, NULL);
    }
}

static bool add_operations(request *task, char *names) {
    while (names) {
        const uint32_t code = operation_named(strsep(&names, ","));
        if (!code)
            return false;
        task->operations |= 1U << code;
    }
    return true;
}

static bool take_option(request *task, int letter) {
    switch (letter) {
    case 'o':
        return add_operations(task, optarg);
    case 'k':
        task->options.kernel = optarg;
        break;
    case 'a':
        task->options.against = optarg;
        break;
    case 'c':
        task->options.record = optarg;
        break;
    case 'r':
        task->random = integer_option("--random", 1, 10000000);
        break;
    case 'e':
        task->seed = integer_option("--seed", 0, INT64_MAX);
        break;
    case 's':
        task->options.exact = true;
        break;
    case 'l':
        task->list = true;
        break;
    default:
        task->verbose = true;
    }
    return true;
}

static bool parse_arguments(int argc, char **argv, request *task) {
    static const struct option options[] = {
        {"op", required_argument, NULL, 'o'},     {"kernel", required_argument, NULL, 'k'},
        {"small", no_argument, NULL, 's'},        {"random", required_argument, NULL, 'r'},
        {"seed", required_argument, NULL, 'e'},   {"against", required_argument, NULL, 'a'},
        {"record", required_argument, NULL, 'c'}, {"list", no_argument, NULL, 'l'},
        {"verbose", no_argument, NULL, 'v'},      COMMON_OPTIONS};
    for (int letter = 0; (letter = next_option(argc, argv, "", options, help)) != -1;)
        if (!take_option(task, letter))
            return false;
    if (optind < argc && (task->operations || task->random))
        return fail("--op and --random choose cases, so they do not go with the case '%s'",
                    argv[optind]);
    task->operations = task->operations ? task->operations : ~0U;
    task->whole_table = optind == argc && !task->random && !task->options.exact;

    for (int i = optind; i < argc; i++)
        list_add(&task->cases, argv[i]);
    list_random(&task->cases, task->random, (uint64_t)task->seed, task->operations);
    if (task->whole_table)
        list_families(&task->cases, large_families, task->operations);
    if (optind == argc && !task->random)
        list_families(&task->cases, small_families, task->operations);
    return true;
}

static bool family_ran(const check_totals *totals, const char *kernel) {
    text name = {0};
    append(&name, "%.*s", (int)strcspn(kernel, "."), kernel);
    for (int i = 0; i < totals->kernel_count; i++)
        if (totals->kernels[i].runs && kernel_matches(totals->kernels[i].name, name.chars))
            return true;
    return false;
}

/* Returns how many kernels the whole table has missed. A family that takes no case at all is one
 * for other hardware, and is not counted. */
static int report_kernels(const request *task, const check_totals *totals) {
    const char *wanted = task->options.kernel;
    int unreached = 0;
    int foreign = 0;
    for (const struct kernel_use *use = totals->kernels;
         use < totals->kernels + totals->kernel_count; use++) {
        const bool asked = (task->operations >> operation_named(use->operation) & 1) &&
                           (!wanted || kernel_matches(use->name, wanted));
        const bool missed = asked && !use->runs && task->whole_table && !totals->stopped;
        const bool failed = missed && family_ran(totals, use->name);
        unreached += failed;
        foreign += missed && !failed;
        if (!asked && !use->runs)
            continue;
        json_array_append_new(json_object_get(task->report, "kernels"),
                              json_pack("{s:s, s:s, s:I, s:I, s:b}", "operation", use->operation,
                                        "kernel", use->name, "runs", (json_int_t)use->runs,
                                        "failures", (json_int_t)use->failures, "unreached",
                                        failed));
        if (!wants_json() && failed)
            printf("FAIL no case reaches %s:%s\n", use->operation, use->name);
        else if (!wants_json() && (task->verbose || use->failures))
            printf("  %-16s %-28s in %4" PRId64 " runs, of which %" PRId64 " failed\n",
                   use->operation, use->name, use->runs, use->failures);
    }
    if (foreign && !wants_json())
        printf("%d kernels belong to families that take no case on this device\n", foreign);
    return unreached;
}

static int run_cases(request *task) {
    const char *folder = task->options.record;
    check_totals totals;
    if (folder && mkdir(folder, 0777) != 0 && errno != EEXIST) {
        fail("cannot create %s: %s", folder, strerror(errno));
        return trouble();
    }
    watch_signals();
    if (!check_cases(&task->options, &task->cases, &totals))
        return trouble();
    if (totals.runs == 0) {
        fail("%s accepts none of the cases on this device", task->options.kernel);
        return trouble();
    }
    const int64_t failures = totals.failures + report_kernels(task, &totals);
    const double seconds = seconds_now() - task->started;
    if (wants_json()) {
        json_object_update_new(task->report,
                               json_pack("{s:b, s:I, s:I, s:I, s:b, s:f}", "passed", failures == 0,
                                         "cases", (json_int_t)totals.cases, "runs",
                                         (json_int_t)totals.runs, "skips", (json_int_t)totals.skips,
                                         "stopped", totals.stopped, "seconds", seconds));
        print_json(json_incref(task->report));
    } else {
        if (totals.stopped)
            printf("the device has failed, so the remaining cases were not run\n");
        printf("%s: %" PRId64 " cases, %" PRId64 " runs, %" PRId64 " skips, %" PRId64
               " failures, %.1f s\n",
               failures ? "FAILED" : "passed", totals.cases, totals.runs, totals.skips, failures,
               seconds);
    }
    return failures ? EXIT_MISMATCH : EXIT_PASSED;
}

static int list_cases(const case_list *cases) {
    json_t *lines = json_array();
    for (int64_t i = 0; i < cases->count; i++)
        if (wants_json())
            json_array_append_new(lines, json_text(cases->lines[i]));
        else
            puts(cases->lines[i]);
    if (wants_json())
        print_json(json_incref(lines));
    json_decref(lines);
    return EXIT_PASSED;
}

int check_command(int argc, char **argv) {
    request task = {.options = {.on_open = on_open,
                                .on_failure = on_failure,
                                .on_progress = on_progress,
                                .user = &task},
                    .seed = 1,
                    .started = seconds_now(),
                    .last_progress = seconds_now(),
                    .report = json_pack("{s:[], s:[]}", "failures", "kernels"),
                    .failures_by_steps = json_object()};
    int status = EXIT_TROUBLE;
    if (parse_arguments(argc, argv, &task))
        status = task.list ? list_cases(&task.cases) : run_cases(&task);
    else
        (void)trouble();
    list_free(&task.cases);
    json_decref(task.report);
    json_decref(task.failures_by_steps);
    return status;
}

/* moe bench */
#include "models.h"
#include "team.h"

#include "harness/loads.h"
#include "harness/table.h"

#include <inttypes.h>
#include <stdlib.h>

static const char help[] =
    "usage: moe bench [CASE...] [options]\n\n"
    "Verifies and times each CASE on MOE_BACKEND, at every shape, token count and kernel given.\n"
    "A CASE is forward, backward or inference, which are the whole layer, or any operation. "
    "Options\n"
    "may follow in the same argument: 'matmul transposed=1 +bias'. The default is forward "
    "backward.\n\n"
    "  --model NAME,...     mixtral, qwen3, qwen3-next, granite, olmoe, deepseek-v2, deepseek-v3,\n"
    "                       deepseek-v4-flash, gpt-oss, nemotron-3-nano or gemma-4\n"
    "  --shape T,H,I,E,K    may be repeated; the default is qwen3 on a GPU, and small on a CPU\n"
    "  --tokens T,...       in place of each shape's T\n"
    "  --dtype TYPE         bf16 (default), f16 or f32\n"
    "  --routing PATTERN    uniform (default), skewed, or hot: every token on the same experts\n"
    "  --loads FILE         experts' loads: a list of counts, or JSON that holds such lists\n"
    "  --select TEXT        the first list in that JSON whose path holds TEXT, such as c4/1\n"
    "  --set 'WORDS'        options for every case: 'activation=gelu +b1 +b2 transposed=1'\n"
    "  --kernel NAME,...    pin each kernel or family in turn; 'best' pins none\n"
    "  --window MS          time for this long, and take the median (default 500)\n"
    "  --steps              also time each kernel of a recipe\n"
    "  --transport NAME     under mpirun, spread the experts over the ranks: mpi or nccl\n"
    "  --no-verify          only time\n";

typedef struct request {
    case_list cases, shapes, tokens, kernels; /* shapes and tokens as words of a case */
    text words;
    const char *loads, *selector, *transport;
    bench_options options;
    team ranks;
    bool on_gpus;
    json_t *results;
} request;

static bool add_shape(request *task, char *shape) {
    text given = {0};
    text words = {0};
    append(&given, "%s", shape);
    for (const char *letter = "THIEK"; *letter; letter++) {
        int64_t value = 0;
        if (!shape || !parse_integer("--shape", strsep(&shape, ","), 1, INT32_MAX, &value) ||
            (!letter[1] && shape))
            return fail("--shape: expected five positive numbers, T,H,I,E,K, got '%s'",
                        given.chars);
        append(&words, "%c=%" PRId64 " ", *letter, value);
    }
    append(&words, "renormalize=1");
    list_add(&task->shapes, words.chars);
    return true;
}

/* Adds one item of --model, --tokens or --kernel. */
static bool add_item(request *task, int letter, const char *item) {
    text words = {0};
    int64_t tokens = 0;
    if (letter == 'm' && model_words(item))
        list_add(&task->shapes, model_words(item));
    else if (letter == 'k')
        list_add(&task->kernels, item);
    else if (letter != 't' || !parse_integer("--tokens", item, 1, INT32_MAX, &tokens))
        return false;
    append(&words, "T=%" PRId64, tokens);
    if (tokens)
        list_add(&task->tokens, words.chars);
    return true;
}

static bool take_option(request *task, int letter) {
    bool ok = true;
    switch (letter) {
    case 's':
        return add_shape(task, optarg);
    case 'd':
    case 'r':
    case 'e':
        append(&task->words, " %s%s",
               letter == 'd'   ? "dtype="
               : letter == 'r' ? "routing="
                               : "",
               optarg);
        break;
    case 'l':
        task->loads = optarg;
        break;
    case 'c':
        task->selector = optarg;
        break;
    case 'x':
        task->transport = optarg;
        break;
    case 'w':
        task->options.window = (double)integer_option("--window", 0, 600000) / 1000;
        break;
    case 'p':
        task->options.time_steps = true;
        break;
    case 'n':
        task->options.verify = false;
        break;
    default:
        for (char *rest = optarg; ok && rest;)
            ok = add_item(task, letter, strsep(&rest, ","));
    }
    return ok;
}

static bool parse_arguments(int argc, char **argv, request *task) {
    static const struct option options[] = {
        {"model", required_argument, NULL, 'm'},     {"shape", required_argument, NULL, 's'},
        {"tokens", required_argument, NULL, 't'},    {"dtype", required_argument, NULL, 'd'},
        {"routing", required_argument, NULL, 'r'},   {"loads", required_argument, NULL, 'l'},
        {"select", required_argument, NULL, 'c'},    {"set", required_argument, NULL, 'e'},
        {"kernel", required_argument, NULL, 'k'},    {"window", required_argument, NULL, 'w'},
        {"transport", required_argument, NULL, 'x'}, {"steps", no_argument, NULL, 'p'},
        {"no-verify", no_argument, NULL, 'n'},       COMMON_OPTIONS};
    for (int letter = 0; (letter = next_option(argc, argv, "", options, help)) != -1;)
        if (!take_option(task, letter))
            return false;
    for (int i = optind; i < argc; i++)
        list_add(&task->cases, argv[i]);
    if (!task->cases.count) {
        list_add(&task->cases, "forward");
        list_add(&task->cases, "backward");
    }
    if (!task->tokens.count)
        list_add(&task->tokens, "");
    if (!task->kernels.count)
        list_add(&task->kernels, "best");
    return task->loads || !task->selector || fail("--select needs --loads");
}

/* OpenCL may be a CPU too, so only the two GPU backends get large defaults. */
static bool is_gpu(const moe_device *device) {
    return same(moe_describe(device).backend, "cuda") || same(moe_describe(device).backend, "hip");
}

static bool takes_operand(const char *operation, const char *name) {
    test_case spec;
    text line = {0};
    append(&line, "%s %s", operation, name);
    return case_parse(line.chars, &spec);
}

/* Later words win: the defaults, the shape, the command line, and then the case's own. A model's
 * operands are left out where the operation has none of the name, or means another by it. */
static bool compose(const request *task, const char *given, const char *shape, const char *tokens,
                    test_case *spec) {
    static const char *const passes[][2] = {{"forward", "layer"},
                                            {"backward", "layer_grad"},
                                            {"inference", "layer -h -maps -logits -ids -weights"}};
    text name = {0};
    text line = {0};
    text words = {0};
    append(&name, "%.*s", (int)strcspn(given, " "), given);
    const char *operation = name.chars;
    for (size_t i = 0; i < COUNT_OF(passes); i++)
        operation = same(name.chars, passes[i][0]) ? passes[i][1] : operation;
    append(&line, "%s T=%d", operation, task->on_gpus ? 16384 : 64);
    append(&words, "%s", shape);
    for (char *rest = words.chars; rest;) {
        const char *word = strsep(&rest, " ");
        if (*word != '+' ||
            (takes_operand(operation, word) && strncmp(operation, "matmul", 6) != 0))
            append(&line, " %s", word);
    }
    append(&line, " %s %s %s", tokens, task->words.chars, given + strlen(name.chars));
    return case_parse(line.chars, spec);
}

static void print_result(const test_case *spec, const bench_options *options,
                         const bench_result *result) {
    printf("%10.1f us", result->seconds * 1e6);
    const double rates[] = {result->flops / result->seconds, result->bytes / result->seconds};
    static const char *const units[] = {"FLOP/s", "B/s"};
    for (size_t i = 0; i < COUNT_OF(rates); i++)
        if (rates[i] > 0)
            printf("  %5.4g %s%s", rates[i] / (rates[i] < 1e11 ? 1e9 : 1e12),
                   rates[i] < 1e11 ? "G" : "T", units[i]);
    printf("  %s", options->verify ? "verified, repeats" : "not verified");
    if (spec->loads || spec->pattern)
        printf(", busiest expert %.1fx the mean", result->skew);
    if (result->kept_bytes)
        printf(", keeps %.1f MiB", (double)result->kept_bytes / (1 << 20));
    if (result->workspace_bytes >= 1 << 20)
        printf(", workspace %.1f MiB", (double)result->workspace_bytes / (1 << 20));
    putchar('\n');
    for (int i = 0; options->time_steps && i < result->found.count; i++)
        printf("%14.1f us  %s:%s\n", result->step_seconds[i] * 1e6, result->found.list[i].operation,
               result->found.list[i].kernel);
    text names = {0};
    append_steps(&names, &result->found);
    if (!options->time_steps)
        print_indented(names.chars);
}

static json_t *json_result(const bench_options *options, const bench_result *result) {
    json_t *list = json_array();
    for (int i = 0; i < result->found.count; i++)
        json_array_append_new(
            list, json_pack("{s:s, s:s, s:o*}", "operation", result->found.list[i].operation,
                            "kernel", result->found.list[i].kernel, "microseconds",
                            options->time_steps ? json_real(result->step_seconds[i] * 1e6) : NULL));
    return json_pack("{s:f, s:o?, s:o?, s:f, s:b, s:I, s:I, s:o}", "microseconds",
                     result->seconds * 1e6, "tflops",
                     json_real(result->flops / result->seconds / 1e12), "terabytes_per_second",
                     json_real(result->bytes / result->seconds / 1e12), "skew", result->skew,
                     "verified", options->verify, "kept_bytes", (json_int_t)result->kept_bytes,
                     "workspace_bytes", (json_int_t)result->workspace_bytes, "steps", list);
}

static enum bench_outcome run_one(request *task, const char *given, test_case spec,
                                  const char *kernel) {
    static const char *const statuses[] = {"timed", "wrong", "declined", "error"};
    bench_options options = task->options;
    options.kernel = same(kernel, "best") ? NULL : kernel;
    double *loads = allocate((size_t)spec.experts, sizeof *loads);
    text source = {0};
    bench_result result;
    spec.loads = task->loads ? loads : NULL;
    const bool ready =
        !task->loads || read_loads(task->loads, task->selector, spec.experts, loads, &source);
    if (!wants_json())
        printf("%s %s T,H,I,E,K=%d,%d,%d,%d,%d%s%s%s%s\n", given, moe_dtype_name(spec.dtype),
               spec.tokens, spec.hidden, spec.width, spec.experts, spec.routing.top_k,
               options.kernel ? " on " : "", options.kernel ? kernel : "",
               ready && source.chars[0] ? " with loads " : "", ready ? source.chars : "");
    json_t *across = task->transport ? json_object() : NULL;
    enum bench_outcome outcome = BENCH_FAILED;
    if (everyone(&task->ranks, ready))
        outcome = across ? team_bench(&task->ranks, &spec, &options, across)
                         : bench_case(task->ranks.device, &spec, &options, &result);

    json_t *entry =
        json_pack("{s:o, s:s, s:[iiiii], s:o, s:o*, s:s}", "case", json_text(given), "dtype",
                  moe_dtype_name(spec.dtype), "shape", spec.tokens, spec.hidden, spec.width,
                  spec.experts, spec.routing.top_k, "kernel", json_text(kernel), "loads",
                  task->loads ? json_text(source.chars) : NULL, "status", statuses[outcome]);
    json_object_update_new(entry,
                           outcome == BENCH_TIMED
                               ? (across ? json_incref(across) : json_result(&options, &result))
                               : json_pack("{s:o}", "message", json_text(failure())));
    json_array_append_new(task->results, entry);
    if (outcome == BENCH_FAILED)
        (void)fprintf(stderr, "moe: %s\n", failure());
    else if (outcome != BENCH_TIMED && !wants_json())
        printf("    %s: %s\n", outcome == BENCH_WRONG ? "FAIL" : "skipped", failure());
    else if (!wants_json() && !across)
        print_result(&spec, &options, &result);
    json_decref(across);
    free(loads);
    return outcome;
}

/* The first pass only parses, so that a mistake in the last case does not cost the time of the
 * rest. */
static int run_all(request *task) {
    const int64_t cases = task->cases.count;
    const int64_t total = task->shapes.count * task->tokens.count * cases;
    int outcomes[BENCH_FAILED + 1] = {0};
    for (int64_t i = 0; i < 2 * total; i++) {
        test_case spec;
        const char *given = task->cases.lines[i % cases];
        if (!compose(task, given, task->shapes.lines[i % total / cases / task->tokens.count],
                     task->tokens.lines[i / cases % task->tokens.count], &spec))
            return trouble();
        for (int64_t k = 0; i >= total && k < task->kernels.count; k++)
            outcomes[run_one(task, given, spec, task->kernels.lines[k])]++;
    }
    if (wants_json())
        print_json(json_pack("{s:o, s:O}", "device", json_device(moe_describe(task->ranks.device)),
                             "results", task->results));
    if (outcomes[BENCH_WRONG])
        return EXIT_MISMATCH;
    return outcomes[BENCH_FAILED] || !outcomes[BENCH_TIMED] ? EXIT_TROUBLE : EXIT_PASSED;
}

int bench_command(int argc, char **argv) {
    request task = {.options = {.window = 0.5, .verify = true}, .results = json_array()};
    int status = EXIT_TROUBLE;
    if (parse_arguments(argc, argv, &task) && team_open(&task.ranks, task.transport)) {
        task.on_gpus = everyone(&task.ranks, is_gpu(task.ranks.device));
        if (!wants_json())
            printf("timing %s\n", task.ranks.name.chars);
        if (!task.shapes.count)
            list_add(&task.shapes, task.on_gpus ? model_words("qwen3")
                                                : "T=256 H=256 I=128 E=8 K=2 renormalize=1");
        status = run_all(&task);
    } else {
        (void)trouble();
    }
    team_close(&task.ranks);
    list_free(&task.cases);
    list_free(&task.shapes);
    list_free(&task.tokens);
    list_free(&task.kernels);
    json_decref(task.results);
    return status;
}

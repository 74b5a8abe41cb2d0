/* moe run */
#include "team.h"

#include <math.h>
#include <sys/stat.h>

static const char help[] =
    "usage: moe run CASE... [options]\n\n"
    "Runs case files on MOE_BACKEND, and compares the results with their expect.* tensors.\n\n"
    "  -o, --output RESULT  also write the results of the one CASE to a safetensors file\n"
    "  --transport NAME     under mpirun, split tokens and experts over the ranks: mpi or nccl\n";

static int run_file(team *ranks, const char *path, const char *output, file_verdict *verdict) {
    case_file file;
    tensor_set results = {0};
    *verdict = (file_verdict){0};
    bool ran = ranks->cluster
                   ? team_run_file(ranks, path, &file, &results)
                   : case_file_load(path, &file) && case_file_run(&file, ranks->device, &results);
    if (ran && ranks->world.rank == 0)
        ran = case_file_judge(&file, &results, verdict) &&
              (!output || safetensors_save(output, &results));
    set_free(&results);
    case_file_free(&file);
    return !ran ? EXIT_TROUBLE : verdict->wrong ? EXIT_MISMATCH : EXIT_PASSED;
}

static void print_file(const char *path, int status, const file_verdict *verdict) {
    if (status == EXIT_TROUBLE) {
        (void)fprintf(stderr, "moe: %s: %s\n", path, failure());
    } else if (status == EXIT_MISMATCH) {
        printf("FAIL %s\n", path);
        print_indented(verdict->mismatches.chars);
    } else if (verdict->compared) {
        printf("ok   %s (%d compared, error up to %.2g)\n", path, verdict->compared,
               verdict->worst_error);
    } else {
        printf("ran  %s (no answers to compare with)\n", path);
    }
}

static json_t *json_file(const char *path, int status, const file_verdict *verdict) {
    static const char *const statuses[] = {"passed", "mismatch", "error"};
    const char *message = status == EXIT_TROUBLE ? failure() : verdict->mismatches.chars;
    return json_pack("{s:o, s:s, s:i, s:o?, s:o*}", "file", json_text(path), "status",
                     statuses[status], "compared", verdict->compared, "worst_error",
                     json_real(verdict->worst_error), "message",
                     status ? json_text(message) : NULL);
}

static bool check_paths(int count, char **paths, const char *output) {
    struct stat from;
    struct stat to;
    if (count == 0)
        return fail("run needs a case file; see `moe run --help`");
    if (output && count > 1)
        return fail("-o takes the results of one case, but %d were given", count);
    if (output && stat(paths[0], &from) == 0 && stat(output, &to) == 0 &&
        from.st_dev == to.st_dev && from.st_ino == to.st_ino)
        return fail("-o names the case file itself, which would be lost");
    return true;
}

int run_command(int argc, char **argv) {
    static const struct option options[] = {{"output", required_argument, NULL, 'o'},
                                            {"transport", required_argument, NULL, 'x'},
                                            COMMON_OPTIONS};
    const char *output = NULL;
    const char *transport = NULL;
    for (int letter = 0; (letter = next_option(argc, argv, "o:", options, help)) != -1;)
        *(letter == 'o' ? &output : &transport) = optarg;
    team ranks = {0};
    if (!check_paths(argc - optind, argv + optind, output) || !team_open(&ranks, transport)) {
        const int status = trouble();
        team_close(&ranks);
        return status;
    }

    json_t *files = json_array();
    int worst = EXIT_PASSED;
    int passed = 0;
    for (int i = optind; i < argc; i++) {
        file_verdict verdict;
        const int status = run_file(&ranks, argv[i], output, &verdict);
        json_array_append_new(files, json_file(argv[i], status, &verdict));
        if (!wants_json() || status == EXIT_TROUBLE)
            print_file(argv[i], status, &verdict);
        worst = (int)larger(worst, status);
        passed += status == EXIT_PASSED;
    }
    const moe_description about = moe_describe(ranks.device);
    if (wants_json())
        print_json(json_pack("{s:o, s:b, s:O}", "device", json_device(about), "passed",
                             worst == EXIT_PASSED, "files", files));
    else
        printf("%d of %d passed on %s\n", passed, argc - optind, ranks.name.chars);
    json_decref(files);
    team_close(&ranks);
    return worst;
}

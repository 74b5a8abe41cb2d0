/* The moe command: picks the subcommand. */
#include "command.h"

static const struct {
    const char *name, *purpose;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"devices", "list each backend's devices, or why it did not load", devices_command},
    {"run", "run case files and compare with their answers", run_command},
    {"check", "compare every kernel of a backend with the reference", check_command},
    {"bench", "verify and time the layer, or any operation", bench_command},
};

static void print_usage(FILE *to) {
    (void)fprintf(to, "usage: moe COMMAND [--help] [--json] ...\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        (void)fprintf(to, "  %-9s %s\n", commands[i].name, commands[i].purpose);
    (void)fprintf(
        to, "\nMOE_BACKEND picks the device, such as cuda:1 or opencl,cpu. The exit status is\n"
            "1 for a wrong result, and 2 for any other failure. --version prints the version.\n");
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_TROUBLE;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (same(argv[1], commands[i].name))
            return commands[i].run(argc - 1, argv + 1);
    if (same(argv[1], "--version")) {
        printf("moe %s\n", moe_version());
        return EXIT_PASSED;
    }
    if (same(argv[1], "--help") || same(argv[1], "-h") || same(argv[1], "help")) {
        print_usage(stdout);
        return EXIT_PASSED;
    }
    fail("unknown command '%s'; there are devices, run, check and bench", argv[1]);
    return trouble();
}

int main(int argc, char **argv) {
    (void)setvbuf(stdout, NULL, _IOLBF, 0); /* a run that is killed keeps what it has printed */
    const int status = dispatch(argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    (void)fprintf(stderr, "moe: cannot write the output\n");
    return EXIT_TROUBLE;
}

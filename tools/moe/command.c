#include "command.h"

#include <stdlib.h>

static bool json_wanted;

bool wants_json(void) { return json_wanted; }

int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help) {
    text all = {0};
    append(&all, ":h%s", letters);
    for (int i = 1; i < argc; i++)
        json_wanted |= same(argv[i], "--json"); /* an earlier option may be the one that fails */
    int letter = 0;
    while ((letter = getopt_long(argc, argv, all.chars, options, NULL)) == 'j')
        json_wanted = true;
    if (letter == 'h') {
        printf("%s  --json               print one JSON document\n"
               "  -h, --help           print this text\n",
               help);
        exit(EXIT_PASSED);
    }
    if (letter == ':')
        fail("%s needs a value", argv[optind - 1]);
    else if (letter == '?' && optopt && strncmp(argv[optind - 1], "--", 2) != 0)
        fail("unknown option '-%c'; see `moe %s --help`", optopt, argv[0]);
    else if (letter == '?')
        fail("unknown option '%s'; see `moe %s --help`", argv[optind - 1], argv[0]);
    else
        return letter;
    exit(trouble());
}

int64_t integer_option(const char *name, int64_t low, int64_t high) {
    int64_t value = 0;
    if (!parse_integer(name, optarg, low, high, &value))
        exit(trouble());
    return value;
}

void print_json(json_t *document) {
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(document);
}

json_t *json_text(const char *string) {
    json_t *valid = json_string(string);
    if (valid)
        return valid;
    text plain = {0};
    for (const unsigned char *at = (const unsigned char *)string; *at; at++)
        append(&plain, *at < 0x80 ? "%c" : "\\x%02x", *at);
    return json_string(plain.chars);
}

json_t *json_device(moe_description about) {
    return json_pack("{s:s, s:i, s:o, s:I}", "backend", about.backend, "ordinal", about.ordinal,
                     "name", json_text(about.name), "memory_bytes", (json_int_t)about.memory_bytes);
}

void print_indented(const char *message) {
    while (*message) {
        const size_t length = strcspn(message, "\n");
        printf("    %.*s\n", (int)length, message);
        message += length + (message[length] != '\0');
    }
}

int trouble(void) {
    if (json_wanted)
        print_json(json_pack("{s:o}", "error", json_text(failure())));
    (void)fflush(stdout);
    (void)fprintf(stderr, "moe: %s\n", failure());
    return EXIT_TROUBLE;
}

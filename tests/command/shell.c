#include "shell.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

const char *shell(int status, const char *format, ...) {
    static char output[1 << 18];
    text command = {"exec 2>&1; "};
    const size_t used = strlen(command.chars);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(command.chars + used, sizeof command.chars - used, format, arguments);
    va_end(arguments);

    FILE *pipe = popen(command.chars, "r");
    ck_assert_ptr_nonnull(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    const int ended = pclose(pipe);
    ck_assert_msg(WIFEXITED(ended) && WEXITSTATUS(ended) == status,
                  "%.500s: expected status %d, got %d:\n%.2000s", command.chars + used, status,
                  WIFEXITED(ended) ? WEXITSTATUS(ended) : -1, output);
    return output;
}

json_t *shell_json(int status, const char *command) {
    json_error_t error;
    json_t *document = json_loads(shell(status, "%s --json 2>/dev/null", command), 0, &error);
    ck_assert_msg(document, "%s: %s", command, error.text);
    return document;
}

json_t *member(json_t *document, const char *path) {
    text keys = {0};
    append(&keys, "%s", path);
    for (char *rest = keys.chars; rest;) {
        const char *key = strsep(&rest, "/");
        document = json_is_array(document) ? json_array_get(document, strtoul(key, NULL, 10))
                                           : json_object_get(document, key);
    }
    return document;
}

void expect_text(const char *output, const char *part) {
    ck_assert_msg(strstr(output, part), "expected '%s' in:\n%.2000s", part, output);
}

void write_text(const char *path, const char *contents) {
    FILE *file = fopen(path, "w");
    ck_assert(file && fputs(contents, file) >= 0 && fclose(file) == 0);
}

static void enter_folder(void) {
    ck_assert_int_eq(chdir(SCRATCH), 0);
    (void)shell(0, "rm -rf work && mkdir work");
    ck_assert_int_eq(chdir("work"), 0);
}

void add_in_folder(Suite *suite, const TTest *test, size_t count) {
    TCase *tests = tcase_create(test->name);
    tcase_add_checked_fixture(tests, enter_folder, NULL);
    tcase_add_loop_test(tests, test, 0, (int)count);
    suite_add_tcase(suite, tests);
}

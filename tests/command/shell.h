/* Runs the moe command as a user would, in a folder that each test gets afresh. */
#ifndef MOE_TEST_SHELL_H
#define MOE_TEST_SHELL_H

#include "harness/tensor_set.h"

#include <check.h>
#include <jansson.h>

/* Runs a shell command, checks its exit status, and returns both of its streams. The text holds
 * until the next command. */
const char *shell(int status, const char *format, ...) PRINTF_LIKE(2);

/* Likewise, for a command that prints JSON. The caller frees the document. */
json_t *shell_json(int status, const char *command);

/* The value at a path such as "results/0/status"; NULL if there is none. */
json_t *member(json_t *document, const char *path);

void expect_text(const char *output, const char *part);
void write_text(const char *path, const char *contents);

/* Every tensor of a safetensors file. This one is in safetensors.c. */
tensor_set load_tensors(const char *path);

/* Adds a test that runs `count` times, with _i counting. */
void add_in_folder(Suite *suite, const TTest *test, size_t count);

#endif

/* What the subcommands of `moe` share. */
#ifndef MOE_COMMAND_H
#define MOE_COMMAND_H

#include "harness/support.h"

#include <getopt.h>
#include <jansson.h>
#include <stdio.h>

enum { EXIT_PASSED, EXIT_MISMATCH, EXIT_TROUBLE };

/* Each takes the arguments from its own name on, and returns the exit status. */
int devices_command(int argc, char **argv);
int run_command(int argc, char **argv);
int check_command(int argc, char **argv);
int bench_command(int argc, char **argv);

/* Every table of options ends with these, which next_option handles itself. */
#define COMMON_OPTIONS                                                                             \
    {"help", no_argument, NULL, 'h'}, {"json", no_argument, NULL, 'j'}, { NULL, 0, NULL, 0 }

/* getopt_long. It ends the program on --help and on an option that it does not know. */
int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help);

/* The current option's value. It ends the program if that is no number in the range. */
int64_t integer_option(const char *name, int64_t low, int64_t high);

bool wants_json(void);

/* Prints the document and frees it. */
void print_json(json_t *document);

/* A JSON string, whatever the bytes: a path, for one, need not be UTF-8. */
json_t *json_text(const char *string);
json_t *json_device(moe_description about);

/* Prints each line of a message with an indent. */
void print_indented(const char *message);

/* Reports failure(), as JSON too if that is wanted, and returns EXIT_TROUBLE. */
int trouble(void);

#endif

/* Runs cases on every kernel that accepts them, and compares with a reference. */
#ifndef HARNESS_CHECK_H
#define HARNESS_CHECK_H

#include "table.h"
#include "target.h"

typedef struct check_failure {
    const char *line;
    const char *kernel; /* the pin, or NULL */
    const char *steps;
    const char *message;
} check_failure;

typedef struct check_totals {
    int64_t cases;    /* finished */
    int64_t runs;     /* a case on one choice of kernels */
    int64_t skips;    /* a kernel declined a case */
    int64_t failures; /* runs that went wrong */
    bool stopped;     /* the device failed for good */
    int kernel_count;
    struct kernel_use {
        const char *operation;
        char name[64];
        int64_t runs, failures;
    } kernels[256]; /* all that the device has */
} check_totals;

/* The callbacks may be NULL, and are called by one thread at a time. */
typedef struct check_options {
    const char *backend; /* as for moe_open */
    const char *against; /* likewise; NULL means cpu */
    const char *kernel;  /* only this kernel or family */
    const char *record;  /* a folder for case files */
    bool exact;          /* see target.h */
    void (*on_open)(void *user, moe_description tested, moe_description reference);
    void (*on_failure)(void *user, const check_failure *failed);
    void (*on_progress)(void *user, const check_totals *totals);
    void *user;
} check_options;

/* False, with a message, if the cases could not be run. Mismatches are only counted. */
bool check_cases(const check_options *options, const case_list *cases, check_totals *totals);

/* The case that last went to the device, for a program that is dying; safe in a signal handler. */
const char *check_case_in_flight(void);

#endif

/* Case files: inputs, options and right answers in one safetensors file (docs/case-files.md). */
#ifndef HARNESS_CASE_FILE_H
#define HARNESS_CASE_FILE_H

#include "case.h"
#include "safetensors.h"

enum kind { KIND_ROUTE, KIND_PERMUTE, KIND_CHUNKS, KIND_EXPERTS, KIND_LAYER, KIND_COUNT };

/* Names, with a space before and after each. */
typedef struct kind_rules {
    const char *name;
    const char *needed_options, *other_options;
    const char *needed_inputs, *other_inputs;
    const char *results;
} kind_rules;
extern const kind_rules case_kinds[KIND_COUNT];

typedef struct case_file {
    tensor_set tensors; /* the inputs, and the answers as "expect.NAME" */
    enum kind kind;
    double tolerance;
    test_case options; /* routing, activation, transposed, experts, align and capacity */
} case_file;

/* The options and the names are checked before any tensor is read. */
bool case_file_load(const char *path, case_file *file);
bool case_file_read(FILE *stream, uint64_t size, case_file *file);

/* For a case that is made in memory: reads the options from file->tensors. */
bool case_file_parse(case_file *file);

void case_file_free(case_file *file);

/* The result that a tensor of this name is the answer to, or NULL for an input. */
const char *answer_name(const char *name);

/* An input as the library takes it, on the host: weights are transposed if the options say so. */
moe_tensor case_file_input(const case_file *file, const char *name);

/* Runs the case, and adds every result to `results`. */
bool case_file_run(const case_file *file, moe_device *device, tensor_set *results);

typedef struct file_verdict {
    int compared, wrong;
    double worst_error; /* the largest norm(got - expect) / norm(expect) */
    text mismatches;    /* a line for each wrong tensor */
} file_verdict;

/* False if an answer has no result to compare with; mismatches are only counted. */
bool case_file_judge(const case_file *file, const tensor_set *results, file_verdict *verdict);

#endif

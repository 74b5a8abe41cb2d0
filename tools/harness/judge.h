/* Whether a result is right. Each function fails with a message that says where it is not. */
#ifndef HARNESS_JUDGE_H
#define HARNESS_JUDGE_H

#include "call.h"

/* Indices and copies must be equal. Floats are judged row by row, relative to their size. */
bool judge_operand(const call *of, const operand *which, const char *got, const char *expected);
bool judge_outputs(const call *of, const char *got, const char *expected);

/* Two runs must give the same bits wherever the result is defined. */
bool judge_repeat(const call *of, const char *got, const char *earlier);

/* Only outputs may have changed. Overwrites the outputs in `before`. */
bool judge_untouched(const call *of, const char *got, char *before);

/* False for a case whose offsets, ends or tokens are out of order: it must only stay in bounds. */
bool has_defined_result(const call *of);

#endif

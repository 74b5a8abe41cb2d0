/* The case table. A family is a line of text with choices in it, "{a|b}", "{1..9}" or "{8..64/8}"
 * (a step of 8), and a number of cases to make from it. */
#ifndef HARNESS_TABLE_H
#define HARNESS_TABLE_H

#include "support.h"

typedef struct family {
    int cases;
    const char *pattern;
} family;

/* Each ends with a family of no cases. */
extern const family small_families[], large_families[], random_families[];

typedef struct case_list {
    char **lines;
    int64_t count;
} case_list;

void list_add(case_list *list, const char *line);
void list_free(case_list *list);

/* Adds every family's cases. `operations` has a bit for each moe_op_code that is wanted. */
void list_families(case_list *list, const family *families, uint32_t operations);

/* Adds `count` cases from random_families. */
void list_random(case_list *list, int64_t count, uint64_t seed, uint32_t operations);

#endif

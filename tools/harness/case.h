/* A case is one line of text that describes a call and its data:
 *
 *     matmul dtype=bf16 T=70 H=264 I=136 E=5 K=2 transposed=1 +bias -index
 *
 * "+name" and "-name" give and withhold optional operands. docs/command.md lists the options. */
#ifndef HARNESS_CASE_H
#define HARNESS_CASE_H

#include "support.h"

enum pattern { PATTERN_UNIFORM, PATTERN_SKEWED, PATTERN_HOT };
enum values { VALUES_NORMAL, VALUES_TIES, VALUES_WILD, VALUES_NAN };
enum bad { BAD_NONE, BAD_INDEX, BAD_OFFSETS, BAD_ORDER };
enum { MAX_COUNTS = 64, MAX_OPERANDS = 64 };

typedef struct test_case {
    uint32_t code;
    uint64_t operands; /* a bit for each operand of the signature that is given */
    int32_t tokens, hidden, width, experts, local_experts;
    int32_t dtype, int_dtype;
    int32_t wide;       /* outputs that may be f32 are */
    int32_t transposed; /* weights and their gradients */
    int32_t pad;        /* elements between rows */
    int32_t shift;      /* elements by which each tensor is out of alignment */
    int32_t in_place;   /* combine's add is its out */
    moe_routing routing;
    moe_activation activation;
    int32_t align, capacity, accumulate, skip_unowned, keep_unrouted;

    int32_t pattern;
    const double *loads;        /* [E] or NULL: relative loads, in place of the pattern */
    int32_t counts[MAX_COUNTS]; /* or the exact slots of each expert, if count_count > 0 */
    int32_t count_count;
    int32_t unrouted; /* percent of the slots */
    int32_t repeats;  /* a token may name an expert twice */
    int32_t ragged;   /* a token has any number of slots */
    int32_t grouped;  /* x is already in expert order */
    int32_t lead;     /* unowned rows before the first expert's */
    int32_t values, bad, seed;
} test_case;

static inline bool is_recipe(uint32_t code) {
    return code >= MOE_OP_MATMUL_ACT && code <= MOE_OP_LAYER_GRAD;
}

/* 0, with a message, if there is no such operation. */
uint32_t operation_named(const char *name);

/* Later words override earlier ones. */
bool case_parse(const char *line, test_case *spec);

/* Sets one option, as "name=value" would. */
bool case_set(test_case *spec, const char *name, const char *value);

/* Appends an option's value, if it is a number or a choice. */
void case_get(const test_case *spec, const char *name, text *value);

/* Whether `name` is the operand's whole name, or its part before or after the dot. */
bool operand_is(const moe_operand *operand, const char *name);

bool case_has(const test_case *spec, const char *operand);
void case_give(test_case *spec, const char *operand, bool given);

#endif

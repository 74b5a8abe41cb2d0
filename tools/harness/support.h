/* What every part of the harness uses: errors, memory, text and random numbers. */
#ifndef HARNESS_SUPPORT_H
#define HARNESS_SUPPORT_H

#include <moe/inspect.h>

#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

/* Sets this thread's message, which may be among the arguments, and returns false. */
bool fail(const char *format, ...) PRINTF_LIKE(1);
const char *failure(void);
/* True for MOE_OK. Anything else fails with the library's message. */
bool succeeded(moe_status status);

/* Zeroed memory. Both end the program with a message if there is none. */
void *allocate(size_t count, size_t size);
char *duplicate(const char *string);

/* A string that is cut short when it is full. Start with {0}. */
typedef struct text {
    char chars[2048];
} text;
void append(text *to, const char *format, ...) PRINTF_LIKE(2);

/* The whole string must be a number in the range. `what` names it in the message. */
bool parse_integer(const char *what, const char *string, int64_t low, int64_t high, int64_t *value);

static inline bool same(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

/* A generator that gives the same numbers on every machine. */
typedef struct rng {
    uint64_t state;
} rng;
rng rng_for(uint64_t seed, const char *purpose);
uint64_t rng_bits(rng *random);
int64_t rng_below(rng *random, int64_t limit);
double rng_uniform(rng *random);
float rng_normal(rng *random);
/* Puts 0..count-1 into `order`, shuffled. */
void rng_permutation(rng *random, int32_t *order, int64_t count);

double seconds_now(void);

#endif

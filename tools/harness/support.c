#include "support.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static _Thread_local text message;

bool fail(const char *format, ...) {
    text next;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(next.chars, sizeof next.chars, format, arguments);
    va_end(arguments);
    message = next;
    return false;
}

const char *failure(void) { return message.chars; }

bool succeeded(moe_status status) { return status == MOE_OK || fail("%s", moe_last_error()); }

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory) {
        (void)fprintf(stderr, "moe: no host memory for %.0f bytes\n", (double)count * (double)size);
        exit(2);
    }
    return memory;
}

char *duplicate(const char *string) {
    const size_t size = strlen(string) + 1;
    return memcpy(allocate(size, 1), string, size);
}

void append(text *to, const char *format, ...) {
    const size_t used = strlen(to->chars);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(to->chars + used, sizeof to->chars - used, format, arguments);
    va_end(arguments);
}

bool parse_integer(const char *what, const char *string, int64_t low, int64_t high,
                   int64_t *value) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(string, &end, 10);
    if (end == string || *end || errno || *value < low || *value > high)
        return fail("%s: expected a whole number from %" PRId64 " to %" PRId64 ", got '%s'", what,
                    low, high, string);
    return true;
}

rng rng_for(uint64_t seed, const char *purpose) {
    rng random = {seed};
    do
        random.state = rng_bits(&random) + (unsigned char)*purpose;
    while (*purpose++);
    return random;
}

/* SplitMix64. */
uint64_t rng_bits(rng *random) {
    uint64_t bits = random->state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

int64_t rng_below(rng *random, int64_t limit) {
    return limit > 0 ? (int64_t)(rng_bits(random) % (uint64_t)limit) : 0;
}

double rng_uniform(rng *random) { return (double)(rng_bits(random) >> 11) * 0x1p-53; }

/* The sum of eight uniform numbers: close to normal, and with no libm to differ between hosts. */
float rng_normal(rng *random) {
    int32_t sum = 0;
    for (int half = 0; half < 2; half++)
        for (uint64_t bits = rng_bits(random); bits; bits >>= 16)
            sum += (int32_t)(bits & 0xffff);
    return (float)(sum - 4 * 0xffff) * (1.2247449F / 65536);
}

void rng_permutation(rng *random, int32_t *order, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t j = rng_below(random, i + 1);
        order[i] = order[j];
        order[j] = (int32_t)i;
    }
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

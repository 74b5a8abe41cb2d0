#ifndef MOE_TEST_REFUSAL_H
#define MOE_TEST_REFUSAL_H

#include "suite.h"

#include <string.h>

static inline void expect_refusal(place where, moe_status got, moe_status want,
                                  const char *const *parts) {
    if (got != want)
        fail_at(where, "status %d, not %d: %s", got, want, got ? moe_last_error() : "");
    for (; *parts; parts++)
        if (!strstr(moe_last_error(), *parts))
            fail_at(where, "\"%s\" is not in: %s", *parts, moe_last_error());
}

/* The call fails with this status, and its message holds each of the strings. */
#define EXPECT_REFUSAL(call, status, ...)                                                          \
    expect_refusal(HERE(call), call, status, (const char *const[]){__VA_ARGS__, NULL})

#endif

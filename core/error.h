/* The thread's error message. */
#ifndef MOE_CORE_ERROR_H
#define MOE_CORE_ERROR_H

#include <moe/backend.h>

/* The buffer behind moe_last_error, for plugins to write to. */
moe_error *thread_error(void);

/* Sets the message and returns `status`. The arguments may include moe_last_error(). */
__attribute__((format(printf, 2, 3))) moe_status fail(moe_status status, const char *format, ...);

/* Appends to a string in a buffer of `size` bytes, cutting what does not fit. */
__attribute__((format(printf, 3, 4))) void append(char *text, size_t size, const char *format, ...);

/* Early returns: with the status of a call that fails, or with MOE_INVALID and a message. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const moe_status tried = (call);                                                           \
        if (tried != MOE_OK)                                                                       \
            return tried;                                                                          \
    } while (0)

#define EXPECT(condition, ...)                                                                     \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return fail(MOE_INVALID, __VA_ARGS__), MOE_INVALID;                                    \
    } while (0)

#endif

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

#endif

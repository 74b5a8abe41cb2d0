#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local moe_error last_error;

moe_error *thread_error(void) { return &last_error; }

const char *moe_last_error(void) { return last_error.message; }

moe_status fail(moe_status status, const char *format, ...) {
    moe_error error;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    last_error = error;
    return status;
}

void append(char *text, size_t size, const char *format, ...) {
    const size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text + length, size - length, format, arguments);
    va_end(arguments);
}

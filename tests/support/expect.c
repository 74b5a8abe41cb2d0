#include "expect.h"

#include "kernels.h"

#include <check.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void fail_at(place where, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    _ck_assert_failed(where.file, where.line, where.subject, "%s: %s\n    kernels:%s",
                      where.subject, message, current_kernels());
    abort();
}

void expect_values(place where, moe_tensor tensor, double tolerance, const double *values,
                   int64_t count) {
    const int64_t elements = moe_elements(&tensor);
    if (!moe_present(&tensor) || (elements > 0 && elements % count != 0))
        fail_at(where, "%ld values for %ld elements", count, elements);
    for (int64_t at = 0; at < elements; at++) {
        const double got = get(tensor, at);
        const double want = values[at / (elements / count)];
        const bool close = isfinite(want) && fabs(got - want) <= tolerance * fabs(want);
        if (got != want && !close && !(isnan(got) && isnan(want)))
            fail_at(where, "element %ld is %.9g, not %.9g", at, got, want);
    }
}

void expect_near(place where, const double *got, const double *want, int64_t count, int64_t length,
                 double tolerance) {
    for (int64_t begin = 0; begin < count; begin += length) {
        double error = 0;
        double norm = 0;
        for (int64_t at = begin; at < begin + length; at++) {
            error += (got[at] - want[at]) * (got[at] - want[at]);
            norm += want[at] * want[at];
        }
        if (!(sqrt(error) <= tolerance * sqrt(norm)))
            fail_at(where, "the %ld elements from %ld are off by %.3g, with a norm of %.3g", length,
                    begin, sqrt(error), sqrt(norm));
    }
}

double rounding_error(int32_t dtype) {
    if (dtype == MOE_F32)
        return 0x1p-17;
    return dtype == MOE_F16 ? 0x1p-10 : 0x1p-7;
}

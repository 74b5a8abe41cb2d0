/* Assertions. A failure names the line, the tensor, the element and the kernels that ran. */
#ifndef MOE_TEST_EXPECT_H
#define MOE_TEST_EXPECT_H

#include "tensors.h"

#include <math.h>

typedef struct place {
    const char *file;
    int line;
    const char *subject;
} place;

#define HERE(subject) ((place){__FILE__, __LINE__, #subject})

_Noreturn void fail_at(place where, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Unlike Check's own assertions these cost nothing when they hold, so they suit loops. */
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail_at(HERE(condition), __VA_ARGS__))
#define REQUIRE_OK(call) REQUIRE((call) == MOE_OK, "%s", moe_last_error())

/* Each element is within `tolerance` of its value, relative to that value. The values share the
 * elements as in fill. NaN matches NaN. */
void expect_values(place where, moe_tensor tensor, double tolerance, const double *values,
                   int64_t count);
#define EXPECT(tensor, ...) expect_values(HERE(tensor), tensor, 0, LIST(__VA_ARGS__))
#define EXPECT_ROUNDED(tensor, ...)                                                                \
    expect_values(HERE(tensor), tensor, rounding_error((tensor).dtype), LIST(__VA_ARGS__))
#define EXPECT_ARRAY(tensor, values)                                                               \
    expect_values(HERE(tensor), tensor, 0, values, moe_elements(&(tensor)))

/* norm(got - want) <= tolerance * norm(want), for each run of `length` out of `count`. */
void expect_near(place where, const double *got, const double *want, int64_t count, int64_t length,
                 double tolerance);
#define EXPECT_ROWS_NEAR(tensor, want, tolerance)                                                  \
    expect_near(HERE(tensor), values_of(tensor), want, moe_elements(&(tensor)),                    \
                (tensor).shape[(tensor).rank - 1], tolerance)

/* What one operation may be off by: a step of a 16-bit type, or f32 sums and functions. */
double rounding_error(int32_t dtype);

#endif

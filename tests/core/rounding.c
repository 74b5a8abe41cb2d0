/* The reference's 16-bit floats, which the other tests rely on too. */
#include "elements.h"
#include "suite.h"

#include <float.h>

static double decode(int32_t dtype, int bits) {
    uint16_t element = (uint16_t)bits;
    const moe_tensor tensor = moe_vector(moe_pointer(&element), dtype, 1);
    return load(&tensor, 0);
}

static int encode(int32_t dtype, double value) {
    uint16_t element = 0;
    const moe_tensor tensor = moe_vector(moe_pointer(&element), dtype, 1);
    store(&tensor, 0, value);
    return element;
}

static const struct {
    int32_t dtype;
    int bits;
    double value;
} known[] = {
    {MOE_F16, 0x3c00, 1},           {MOE_F16, 0xc100, -2.5},      {MOE_F16, 0x0001, 0x1p-24},
    {MOE_F16, 0x0400, 0x1p-14},     {MOE_F16, 0x7bff, 65504},     {MOE_F16, 0xfc00, -INFINITY},
    {MOE_BF16, 0x3f80, 1},          {MOE_BF16, 0xc020, -2.5},     {MOE_BF16, 0x0001, 0x1p-133},
    {MOE_BF16, 0x7f7f, 0x1.fep127}, {MOE_BF16, 0x7f80, INFINITY},
};

START_TEST(known_bits_have_known_values) {
    ck_assert(decode(known[_i].dtype, known[_i].bits) == known[_i].value);
    ck_assert_int_eq(encode(known[_i].dtype, known[_i].value), known[_i].bits);
}
END_TEST

/* The doubles beside a midpoint would land on it if they went through f32 first. */
START_TEST(every_value_rounds_once_to_nearest_even) {
    const int32_t dtype = _i ? MOE_F16 : MOE_BF16;
    const int infinity = _i ? 0x7c00 : 0x7f80;
    for (int bits = 0; bits < infinity; bits++) {
        const double low = decode(dtype, bits);
        const double high =
            bits + 1 < infinity ? decode(dtype, bits + 1) : 2 * low - decode(dtype, bits - 1);
        const double middle = (low + high) / 2;
        REQUIRE(encode(dtype, low) == bits, "0x%04x", bits);
        REQUIRE(encode(dtype, -low) == (bits | 0x8000), "0x%04x", bits);
        REQUIRE(encode(dtype, decode(dtype, bits | 0x8000)) == (bits | 0x8000), "0x%04x", bits);
        REQUIRE(encode(dtype, nextafter(middle, low)) == bits, "0x%04x", bits);
        REQUIRE(encode(dtype, middle) == bits + bits % 2, "0x%04x", bits);
        REQUIRE(encode(dtype, nextafter(middle, high)) == bits + 1, "0x%04x", bits);
    }
    ck_assert_int_eq(encode(dtype, DBL_MAX), infinity);
    ck_assert_int_eq(encode(dtype, -DBL_TRUE_MIN), 0x8000);
    ck_assert(isnan(decode(dtype, encode(dtype, NAN))));
}
END_TEST

Suite *rounding_suite(void) {
    Suite *suite = suite_create("rounding");
    add_loop(suite, known_bits_have_known_values, COUNT(known));
    add_loop(suite, every_value_rounds_once_to_nearest_even, 2);
    return suite;
}

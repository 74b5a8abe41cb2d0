/* Division by a number that is known before the launch, as one multiplication. */
#ifndef MOE_PORTABLE_DIVISOR_CUH
#define MOE_PORTABLE_DIVISOR_CUH

#include "launch.cuh"

struct Divisor {
    uint32_t value, factor;
    int shift;

    explicit Divisor(int64_t number) : value(uint32_t(most(number, 1))), shift(0) {
        while (uint64_t(1) << shift < value)
            shift++;
        factor = uint32_t(ceil_div(uint64_t(1) << (31 + shift), value));
    }

    /* Exact below 2^31. */
    DEVICE uint32_t quotient(uint32_t dividend) const {
        return uint32_t(uint64_t(2 * dividend) * factor >> 32) >> shift;
    }
};

#endif

/* The names of backends/cuda/ptx/ampere.cuh, on the models. */
#ifndef MOE_PTX_AMPERE_CUH
#define MOE_PTX_AMPERE_CUH

#include "models.h"

template <bool TRANSPOSE>
void load_matrices(uint32_t (&words)[4], uint32_t address) {
    const nvidia::Elements *rows = standin::exchange(nvidia::in_shared<nvidia::Elements>(address));
    const int line = int(threadIdx.x % 32 / 4), column = int(threadIdx.x % 4 * 2);
    for (uint32_t &word : words) {
        word = TRANSPOSE ? rows[column][line] | uint32_t(rows[column + 1][line]) << 16
                         : rows[line][column] | uint32_t(rows[line][column + 1]) << 16;
        rows += 8;
    }
}

template <bool TRANSPOSE>
void load_matrices(uint32_t (&words)[4], const void *row) {
    load_matrices<TRANSPOSE>(words, standin::shared_address(row));
}

template <class T>
void multiply_16_by_8(float *d, const uint32_t *a, const uint32_t *b) {
    nvidia::multiply_16_by_8(nvidia::floats_of<T>(), d, a, b);
}

inline void multiply_add(float &to, float left, float right) { to += left * right; }

inline uint32_t truncate_pair(float low, float high) {
    const auto truncated = [](float x) { return x != x ? 0x7fff : __float_as_uint(x) >> 16; };
    return truncated(low) | truncated(high) << 16;
}

inline uint32_t add_squares(uint32_t sums, uint32_t pair) {
    const auto half = [&](int shift) {
        const float x = __uint_as_float(pair >> shift << 16);
        return fmaf(x, x, __uint_as_float(sums >> shift << 16));
    };
    return pack_pair<bf16>(half(0), half(16));
}

struct Copy {
    void start(void *to, const char *first, uint32_t row, uint32_t row_bytes, bool valid) {
        start(to, first + uint64_t(row) * row_bytes, valid);
    }
    void start(void *to, const char *from, bool valid) {
        nvidia::start_copy(standin::shared_address(to), from, 16, valid ? 16 : 0);
    }
    void finish(void *) const {}
};

inline const char *settled(const char *address) { return address; }
inline uint32_t settled(uint32_t value) { return value; }

inline void copy_word(void *to, const void *from, bool valid) {
    nvidia::start_copy(standin::shared_address(to), from, 4, valid ? 4 : 0);
}

using nvidia::commit_copies;

template <int PENDING>
void await_copies() {
    nvidia::await_copies(PENDING);
}

inline void store_streaming(void *to, uint4 words) { *static_cast<uint4 *>(to) = words; }
inline void prefetch(const void *) {}

#endif

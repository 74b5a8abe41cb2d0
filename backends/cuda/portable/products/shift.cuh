/* Moving between aligned vectors and rows that start anywhere. */
#ifndef MOE_PORTABLE_PRODUCTS_SHIFT_CUH
#define MOE_PORTABLE_PRODUCTS_SHIFT_CUH

#include "../elements.cuh"

/* How many elements into a vector an address lies. */
template <class T>
DEVICE int shift_of(const T *address) {
    return int(reinterpret_cast<uintptr_t>(address) % VECTOR_BYTES / sizeof(T));
}

/* The vector that starts `shift` elements into these two. */
template <class T>
DEVICE uint4 shifted(uint4 low, uint4 high, int shift) {
    constexpr int WORDS = VECTOR_BYTES / sizeof(uint32_t);
    uint32_t words[2 * WORDS] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const int bytes = shift * sizeof(T);
#pragma unroll
    for (int by = WORDS / 2; by > 0; by /= 2)
#pragma unroll
        for (int i = 0; i < WORDS + by; i++)
            words[i] = bytes & 4 * by ? words[i + by] : words[i];
    if constexpr (sizeof(T) == 2)
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            words[i] = uint32_t((uint64_t(words[i + 1]) << 32 | words[i]) >> (bytes & 2) * 8);
    return make_uint4(words[0], words[1], words[2], words[3]);
}

#endif

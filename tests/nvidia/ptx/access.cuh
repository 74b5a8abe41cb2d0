/* The names of backends/cuda/ptx/access.cuh, on the models. */
#ifndef MOE_PTX_ACCESS_CUH
#define MOE_PTX_ACCESS_CUH

#include "models.h"

using standin::shared_address;

template <class T>
T *aligned_shared() {
    return reinterpret_cast<T *>(dynamic_shared());
}

template <int = 0>
inline void copy_16(uint32_t to, const void *from, uint32_t zeros, bool wanted = true) {
    if (wanted)
        nvidia::start_copy(to, from, 16, zeros ? 0 : 16);
}

inline void copy_part_of_16(uint32_t to, const void *from, int bytes, bool wanted) {
    if (wanted)
        nvidia::start_copy(to, from, 16, bytes);
}

inline void load_if(bool condition, uint4 &words, const void *from) {
    if (condition)
        words = *static_cast<const uint4 *>(from);
}

inline void store_if(bool condition, void *to, uint4 words) {
    if (condition)
        *static_cast<uint4 *>(to) = words;
}

inline uint4 load_or_zeros(bool condition, const void *from) {
    return condition ? *static_cast<const uint4 *>(from) : uint4{};
}

inline uint32_t take_ticket(uint32_t *counter) {
    const uint32_t ticket = (*counter)++;
    standin::pause();
    return ticket;
}

inline void release_count(uint32_t *counter, uint32_t amount = 1) {
    *counter += amount;
    standin::yield();
}

inline uint32_t counted(const uint32_t *counter) {
    standin::pause();
    return *counter;
}

inline void await_count(const uint32_t *counter, uint32_t count) {
    while (*counter < count)
        standin::pause();
}

inline int opaque(int value) { return value; }
inline void pin(const char *) {}

template <int BYTES>
void advance_alone(const char *&address) {
    address += BYTES;
}

inline uint4 load_shared(uint32_t from) { return nvidia::in_shared<uint4>(from); }
inline uint32_t load_shared_element(uint32_t from) { return nvidia::in_shared<uint16_t>(from); }

template <int BYTES>
void copy_out_if(bool condition, void *to, uint32_t from) {
    struct alignas(BYTES) Bytes {
        char each[BYTES];
    };
    standin::require(!condition || uintptr_t(to) % BYTES == 0, "a store is aligned to its size");
    const Bytes loaded = nvidia::in_shared<Bytes>(from);
    if (condition)
        *static_cast<Bytes *>(to) = loaded;
}

template <class Words>
void store_shared(uint32_t to, Words words) {
    nvidia::in_shared<Words>(to) = words;
}

template <bool TRANSPOSE>
void store_matrices(uint32_t row, uint4 words) {
    const nvidia::Elements *lanes = standin::exchange(__builtin_bit_cast(nvidia::Elements, words));
    const int matrix = int(threadIdx.x % 32 / 8), own = int(threadIdx.x % 8);
    nvidia::Elements &to = nvidia::in_shared<nvidia::Elements>(row);
    for (int i = 0; i < 8; i++) {
        const int line = TRANSPOSE ? i : own, column = TRANSPOSE ? own : i;
        to[i] = lanes[4 * line + column / 2][2 * matrix + column % 2];
    }
    sync_warp();
}

#endif

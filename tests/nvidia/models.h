/* Models of the parts of Hopper that work in the background, after the PTX manual.
 *
 * Each is as unkind as the manual allows. A copy reads its source at once, leaves NaN where it is
 * going, and lands late. A wgmma gives its sums only when awaited, and reads NaN for whatever has
 * changed in the meantime. Fences are not modelled: every write is seen by all at once. */
#ifndef MOE_NVIDIA_MODELS_H
#define MOE_NVIDIA_MODELS_H

#include <array>
#include <optional>
#include <vector>

#include <cuda.h>

#include "platform.h"

namespace nvidia {

/* A T that each block starts with anew. */
template <class T>
T &of_block() {
    thread_local std::optional<T> state;
    thread_local uint64_t owner;
    if (owner != standin::block_serial()) {
        owner = standin::block_serial();
        state.emplace();
    }
    return *state;
}

template <class T>
T &in_shared(uint32_t address) {
    standin::require(address % alignof(T) == 0, "an access to shared memory is aligned");
    return *static_cast<T *>(standin::shared_pointer(address, sizeof(T)));
}

/* 16 bytes of a matrix. */
struct alignas(16) Elements : std::array<uint16_t, 8> {};

/* Where an address really lies, if rows of this many bytes are swizzled. */
inline uint32_t swizzled(uint32_t address, uint32_t row_bytes) {
    return address ^ (address >> 3 & (row_bytes - 16));
}

/* ---- mbarrier ---- */

struct alignas(8) Mbarrier {
    uint8_t parity; /* of the phase that has not ended */
    uint32_t arrivals : 12, pending : 12;
    int32_t bytes;

    /* Copies that land count as negative bytes. */
    void count(int arriving, int expected_bytes) {
        standin::require(arriving <= pending, "no more threads arrive than a barrier expects");
        pending -= arriving;
        bytes += expected_bytes;
        if (pending == 0 && bytes == 0)
            parity ^= 1, pending = arrivals;
    }
};

/* ---- thread_copies.cpp: cp.async ---- */

/* Of `bytes`, the first `read` come from memory and the rest are zeros. */
void start_copy(uint32_t to, const void *from, int bytes, int read);
void commit_copies();
void await_copies(size_t pending_groups);
void arrive_after_copies(Mbarrier &barrier);

/* ---- copy_engine.cpp: TMA ---- */

void start_load(uint32_t to, const CUtensorMap &map, int4 at, Mbarrier &landed);
void start_store(const CUtensorMap &map, int4 at, uint32_t from, bool adds);
void await_box_reads();

/* ---- tensor_cores.cpp ---- */

/* Every 16-bit pattern of the type, as a float. */
template <class T>
const float *floats_of() {
    static const std::vector<float> floats = [] {
        std::vector<float> all(1 << 16);
        for (size_t bits = 0; bits < all.size(); bits++)
            all[bits] = to_float(T{uint16_t(bits)});
        return all;
    }();
    return floats.data();
}

struct Operand {
    uint64_t descriptor;
    bool k_major;
};

void multiply_16_by_8(const float *floats, float *d, const uint32_t *a, const uint32_t *b);
void start_wgmma(const float *floats, int n, float *d, Operand a, Operand b, bool adds);
void start_wgmma(const float *floats, int n, float *d, const uint32_t *a, Operand b, bool adds);
void commit_wgmmas();
void await_wgmmas(size_t pending_groups);

} // namespace nvidia
#endif

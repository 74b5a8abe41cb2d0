/* AMD's matrix instructions, under the names of cuda/matrix.h: MFMA on CDNA 2 to 4, and WMMA on
 * RDNA 3 and 4. All multiply blocks of 16 by 16, and lane % 16 is a lane's position in either
 * operand and its column in the product. They differ in this:
 *
 *               lanes   a lane's share of the depth   the rows of its sums, with q = lane / 16
 *     CDNA       64      4 elements                   4q + i
 *     RDNA 3     32     16 elements                   2i + q
 *     RDNA 4     32      8 elements                   8q + i
 *
 * RDNA 4 numbers a lane's elements as two runs of four. It does so in both operands, so eight
 * consecutive ones give the same sum. */
#ifndef MOE_HIP_MATRIX_H
#define MOE_HIP_MATRIX_H

#ifdef __HIP_PLATFORM_NVIDIA__
#include "../cuda/matrix.h"
#else

#include <type_traits>

#include <platform.h> /* by the include path, so that the tests' stand-in can supply its own */

/* ---- Multiplying blocks of 16 by 16 ---- */

#if defined(__GFX12__)
constexpr int MATRIX_LANES = 32, FRAGMENT_LENGTH = 8;
#define MULTIPLY_ADD_F16(...) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(__VA_ARGS__)
#define MULTIPLY_ADD_BF16(...) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(__VA_ARGS__)
#elif defined(__GFX11__)
constexpr int MATRIX_LANES = 32, FRAGMENT_LENGTH = 16;
#define MULTIPLY_ADD_F16(...) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(__VA_ARGS__)
#define MULTIPLY_ADD_BF16(...) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(__VA_ARGS__)
#elif defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
constexpr int MATRIX_LANES = 64, FRAGMENT_LENGTH = 4;
#define MULTIPLY_ADD_F16(...) __builtin_amdgcn_mfma_f32_16x16x16f16(__VA_ARGS__, 0, 0, 0)
#define MULTIPLY_ADD_BF16(...) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__VA_ARGS__, 0, 0, 0)
#else
#error "libmoe needs an AMD GPU with matrix instructions: CDNA 2, RDNA 3 or later"
#endif

/* The same on every architecture, as the host launches them all alike. A lane keeps 64 sums. */
constexpr int MATRIX_THREADS = 256, MATRIX_BLOCKS = 1;
constexpr int LANE_SUMS = 16 * 16 / MATRIX_LANES;

typedef short FragmentBits __attribute__((vector_size(2 * FRAGMENT_LENGTH)));
typedef _Float16 FragmentHalves __attribute__((vector_size(2 * FRAGMENT_LENGTH)));
typedef float LaneSums __attribute__((vector_size(4 * LANE_SUMS)));

struct Fragment {
    FragmentBits bits;
};
struct Accumulator {
    LaneSums sums;
};

template <bool ACROSS, bool RIGHT, class At>
DEVICE Fragment load_fragment(int lane, At at) {
    const int position = lane % 16, first = lane / 16 * FRAGMENT_LENGTH % 16;
    Fragment fragment;
    if constexpr (ACROSS) {
#pragma unroll
        for (int i = 0; i < FRAGMENT_LENGTH; i++) {
            short element;
            __builtin_memcpy(&element, at(first + i, position / 8) + position % 8 * 2, 2);
            fragment.bits[i] = element;
        }
    } else {
        constexpr int TOGETHER = FRAGMENT_LENGTH < 8 ? FRAGMENT_LENGTH : 8;
#pragma unroll
        for (int i = 0; i < FRAGMENT_LENGTH; i += TOGETHER) {
            const void *const from = at(position, (first + i) / 8) + first % 8 * 2;
            __builtin_memcpy(reinterpret_cast<char *>(&fragment) + 2 * i,
                             __builtin_assume_aligned(from, 2 * TOGETHER), 2 * TOGETHER);
        }
    }
    return fragment;
}

template <class T>
DEVICE void multiply_add(Accumulator &to, const Fragment &left, const Fragment &right) {
    if constexpr (std::is_same_v<T, bf16>)
        to.sums = MULTIPLY_ADD_BF16(left.bits, right.bits, to.sums);
    else
        to.sums = MULTIPLY_ADD_F16((FragmentHalves)left.bits, (FragmentHalves)right.bits, to.sums);
#ifdef __AMDGCN__
    /* Or the compiler sinks every product to the end of the loop, and spills their fragments. */
    asm volatile("" : "+v"(to.sums));
#endif
}

DEVICE void multiply_add(float &to, float left, float right) { to = fmaf(left, right, to); }

DEVICE int sum_row(int lane, int i) {
    return FRAGMENT_LENGTH == 16 ? 2 * i + lane / 16 : lane / 16 * LANE_SUMS + i;
}
DEVICE int sum_column(int lane, int) { return lane % 16; }

/* ---- Copying from global to shared memory, by way of registers ---- */

/* Two buffers fill a block's 64 KB; the registers are the third. One burst gives every load a whole
 * slice of time. */
constexpr int COPY_STAGES = 2, MOST_COPY_STAGES = 2, COPY_BURSTS = 1;

struct Copy {
    typedef uint32_t Words __attribute__((vector_size(16), may_alias));
    Words words;

    DEVICE void start(void *to, const char *first, uint32_t row, uint32_t row_bytes, bool valid) {
        start(to, first + uint64_t(row) * row_bytes, valid);
    }
    DEVICE void start(void *, const char *from, bool valid) {
        words = Words{};
        if (valid)
            words = *reinterpret_cast<const Words *>(from);
    }
    DEVICE void finish(void *to) const { *static_cast<Words *>(to) = words; }
};

template <class T>
DEVICE T settled(T value) {
    return value;
}

DEVICE void copy_word(void *to, const void *from, bool valid) {
    *static_cast<float *>(to) = valid ? *static_cast<const float *>(from) : 0.0f;
}

/* The compiler waits for a load where finish uses it. */
DEVICE void commit_copies() {}
template <int PENDING>
DEVICE void await_copies() {}

/* ---- Hints to the cache: none ---- */

DEVICE void store_streaming(void *to, uint4 words) { *static_cast<uint4 *>(to) = words; }
DEVICE void prefetch(const void *) {}

#endif
#endif

/* The warpgroup matrix multiply: 64 x 16 of A times 16 x N of B, both in shared memory. */
#ifndef MOE_SM90_WGMMA_CUH
#define MOE_SM90_WGMMA_CUH

#include <type_traits>

#include "platform.h"

/* Operands lie in boxes of 64 rows of 64 elements, with the 128-byte swizzle: the 16-byte chunk c
 * of row r is at place c ^ (r % 8). */
constexpr int BOX = 64;
constexpr int BOX_ROW_BYTES = 128;
constexpr int BOX_BYTES = BOX * BOX_ROW_BYTES;
constexpr int CHUNK = 8; /* elements */
constexpr int BOX_CHUNKS = BOX / CHUNK;
constexpr int SLICES = BOX / 16; /* of K: one wgmma each */

DEVICE uint32_t box_offset(int row, int chunk) {
    return row * BOX_ROW_BYTES + ((chunk ^ (row & 7)) << 4);
}

/* Which axis of an operand runs along a box's rows. */
enum Major { K_MAJOR, MN_MAJOR };

/* The low word of the descriptor of consecutive boxes. It counts their address in units of 16
 * bytes. */
DEVICE uint32_t descriptor_of(const void *boxes) {
    return (uint32_t(__cvta_generic_to_shared(boxes)) & 0x3ffff) >> 4 | BOX_BYTES >> 4 << 16;
}

/* The whole descriptor of their `slice`th run of 16 along K. */
template <Major MAJOR>
DEVICE uint64_t slice_of(uint32_t descriptor, int slice) {
    constexpr uint32_t SLICE_BYTES = MAJOR == K_MAJOR ? 32 : 16 * BOX_ROW_BYTES;
    constexpr uint64_t SWIZZLE_128 = 1, EIGHT_ROWS = 8 * BOX_ROW_BYTES;
    return SWIZZLE_128 << 62 | EIGHT_ROWS >> 4 << 32 | (descriptor + slice * (SLICE_BYTES >> 4));
}

/* A thread's share of a 64 x 256 result. In warp w, lane l holds, of each chunk j of 8 columns,
 * sums[4j] and [4j+1] at row 16w + l/4 and columns 2(l%4) and next, and [4j+2], [4j+3] 8 rows down.
 */
constexpr int BOX_SUMS = 32;
template <int BOXES>
using Sums = float[BOXES * BOX_SUMS];

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from reading the sums before an earlier wgmma_wait. */
template <int COUNT>
DEVICE void pin_sums(float (&sums)[COUNT]) {
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

#define WGMMA_NAMES_1                                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "   \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_2                                                                              \
    WGMMA_NAMES_1                                                                                  \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, "      \
    "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_3                                                                              \
    WGMMA_NAMES_2                                                                                  \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "      \
    "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

#define WGMMA_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define WGMMA_16(i) WGMMA_4(i), WGMMA_4((i) + 4), WGMMA_4((i) + 8), WGMMA_4((i) + 12)
#define WGMMA_SUMS_1 WGMMA_16(0), WGMMA_16(16)
#define WGMMA_SUMS_2 WGMMA_SUMS_1, WGMMA_16(32), WGMMA_16(48)
#define WGMMA_SUMS_3 WGMMA_SUMS_2, WGMMA_16(64), WGMMA_16(80)

#define WGMMA_AS(type, boxes, n, flag, operands)                                                   \
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.b32 p, " flag ", 0;\n\t"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " {" WGMMA_NAMES_##boxes "}, " operands ";\n\t}"                                  \
                 : WGMMA_SUMS_##boxes                                                              \
                 : "r"(int(add)), "l"(a), "l"(b), "n"(int(A)), "n"(int(B)))

#define WGMMA(boxes, ...)                                                                          \
    if constexpr (BOXES == (boxes) && std::is_same_v<T, bf16>)                                     \
        WGMMA_AS("bf16", boxes, __VA_ARGS__);                                                      \
    else if constexpr (BOXES == (boxes))                                                           \
    WGMMA_AS("f16", boxes, __VA_ARGS__)

/* Starts d = a b, or d += a b, over N = 64 * BOXES columns. */
template <class T, int BOXES, Major A, Major B>
DEVICE void wgmma(float *d, uint64_t a, uint64_t b, bool add) {
    WGMMA(1, 64, "%32", "%33, %34, p, 1, 1, %35, %36");
    WGMMA(2, 128, "%64", "%65, %66, p, 1, 1, %67, %68");
    WGMMA(3, 192, "%96", "%97, %98, p, 1, 1, %99, %100");
}

#endif

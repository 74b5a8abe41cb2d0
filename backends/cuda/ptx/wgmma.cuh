/* The warpgroup matrix multiply: 64 x 16 of A times 16 x N of B, which is in shared memory. */
#ifndef MOE_PTX_WGMMA_CUH
#define MOE_PTX_WGMMA_CUH

#include <type_traits>

#include "platform.h"

/* Which axis of an operand is contiguous. */
enum Major { K_MAJOR, MN_MAJOR };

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

#define WGMMA_NAMES_8 "%0, %1, %2, %3"
#define WGMMA_NAMES_16 WGMMA_NAMES_8 ", %4, %5, %6, %7"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_48 WGMMA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_NAMES_56 WGMMA_NAMES_48 ", %24, %25, %26, %27"
#define WGMMA_NAMES_64 WGMMA_NAMES_56 ", %28, %29, %30, %31"
#define WGMMA_NAMES_72 WGMMA_NAMES_64 ", %32, %33, %34, %35"
#define WGMMA_NAMES_96 WGMMA_NAMES_72 ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_NAMES_120                                                                            \
    WGMMA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59"
#define WGMMA_NAMES_128 WGMMA_NAMES_120 ", %60, %61, %62, %63"
#define WGMMA_NAMES_144 WGMMA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define WGMMA_NAMES_192                                                                            \
    WGMMA_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, "     \
                    "%86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

#define WGMMA_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define WGMMA_8(i) WGMMA_4(i), WGMMA_4((i) + 4)
#define WGMMA_16(i) WGMMA_8(i), WGMMA_8((i) + 8)
#define WGMMA_SUMS_8 WGMMA_4(0)
#define WGMMA_SUMS_16 WGMMA_SUMS_8, WGMMA_4(4)
#define WGMMA_SUMS_32 WGMMA_SUMS_16, WGMMA_8(8)
#define WGMMA_SUMS_48 WGMMA_SUMS_32, WGMMA_8(16)
#define WGMMA_SUMS_56 WGMMA_SUMS_48, WGMMA_4(24)
#define WGMMA_SUMS_64 WGMMA_SUMS_56, WGMMA_4(28)
#define WGMMA_SUMS_72 WGMMA_SUMS_64, WGMMA_4(32)
#define WGMMA_SUMS_96 WGMMA_SUMS_72, WGMMA_8(36), WGMMA_4(44)
#define WGMMA_SUMS_120 WGMMA_SUMS_96, WGMMA_8(48), WGMMA_4(56)
#define WGMMA_SUMS_128 WGMMA_SUMS_120, WGMMA_4(60)
#define WGMMA_SUMS_144 WGMMA_SUMS_128, WGMMA_8(64)
#define WGMMA_SUMS_192 WGMMA_SUMS_144, WGMMA_16(72), WGMMA_8(88)

#define WGMMA_FROM_SHARED "l"(a), "l"(b), "n"(int(A)), "n"(int(B))
#define WGMMA_FROM_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B))

#define WGMMA_AS(type, n, from, flag, operands)                                                    \
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.b32 p, " flag ", 0;\n\t"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " {" WGMMA_NAMES_##n "}, " operands ";\n\t}"                                      \
                 : WGMMA_SUMS_##n                                                                  \
                 : "r"(int(add)), WGMMA_FROM_##from)

#define WGMMA(n, ...)                                                                              \
    if constexpr (N == (n) && std::is_same_v<T, bf16>)                                             \
        WGMMA_AS("bf16", n, __VA_ARGS__);                                                          \
    else if constexpr (N == (n))                                                                   \
    WGMMA_AS("f16", n, __VA_ARGS__)

/* Starts d = a b, or d += a b. In warp w, lane l holds, of each run j of 8 columns, d[4j] and
 * [4j+1] at row 16w + l/4 and columns 2(l%4) and next, and [4j+2], [4j+3] 8 rows down. */
template <class T, int N, Major A, Major B>
DEVICE void wgmma(float *d, uint64_t a, uint64_t b, bool add) {
    WGMMA(8, SHARED, "%4", "%5, %6, p, 1, 1, %7, %8");
    WGMMA(16, SHARED, "%8", "%9, %10, p, 1, 1, %11, %12");
    WGMMA(32, SHARED, "%16", "%17, %18, p, 1, 1, %19, %20");
    WGMMA(64, SHARED, "%32", "%33, %34, p, 1, 1, %35, %36");
    WGMMA(128, SHARED, "%64", "%65, %66, p, 1, 1, %67, %68");
    WGMMA(192, SHARED, "%96", "%97, %98, p, 1, 1, %99, %100");
}

/* Likewise with A in registers, where a warp holds its 16 rows as for multiply_16_by_8. They must
 * stay as they are until it has ended. */
template <class T, int N, Major B>
DEVICE void wgmma(float *d, const uint32_t (&a)[4], uint64_t b, bool add) {
    WGMMA(32, REGISTERS, "%16", "{%17, %18, %19, %20}, %21, p, 1, 1, %22");
    WGMMA(48, REGISTERS, "%24", "{%25, %26, %27, %28}, %29, p, 1, 1, %30");
    WGMMA(56, REGISTERS, "%28", "{%29, %30, %31, %32}, %33, p, 1, 1, %34");
    WGMMA(72, REGISTERS, "%36", "{%37, %38, %39, %40}, %41, p, 1, 1, %42");
    WGMMA(96, REGISTERS, "%48", "{%49, %50, %51, %52}, %53, p, 1, 1, %54");
    WGMMA(120, REGISTERS, "%60", "{%61, %62, %63, %64}, %65, p, 1, 1, %66");
    WGMMA(144, REGISTERS, "%72", "{%73, %74, %75, %76}, %77, p, 1, 1, %78");
}

#endif

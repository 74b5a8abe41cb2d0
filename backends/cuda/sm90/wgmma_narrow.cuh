/* wgmma with an N of less than a box. */
#ifndef MOE_SM90_WGMMA_NARROW_CUH
#define MOE_SM90_WGMMA_NARROW_CUH

#include "wgmma.cuh"

#define WGMMA_NAMES_N8 "%0, %1, %2, %3"
#define WGMMA_NAMES_N16 WGMMA_NAMES_N8 ", %4, %5, %6, %7"
#define WGMMA_NAMES_N32 WGMMA_NAMES_N16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_SUMS_N8 WGMMA_4(0)
#define WGMMA_SUMS_N16 WGMMA_4(0), WGMMA_4(4)
#define WGMMA_SUMS_N32 WGMMA_16(0)

#define WGMMA_NARROW(n, ...)                                                                       \
    if constexpr (N == (n) && std::is_same_v<T, bf16>)                                             \
        WGMMA_AS("bf16", N##n, n, __VA_ARGS__);                                                    \
    else if constexpr (N == (n))                                                                   \
    WGMMA_AS("f16", N##n, n, __VA_ARGS__)

/* As wgmma, for an N of 8, 16, 32 or 64. */
template <class T, int N, Major A, Major B>
DEVICE void wgmma_narrow(float *d, uint64_t a, uint64_t b, bool add) {
    WGMMA_NARROW(8, "%4", "%5, %6, p, 1, 1, %7, %8");
    WGMMA_NARROW(16, "%8", "%9, %10, p, 1, 1, %11, %12");
    WGMMA_NARROW(32, "%16", "%17, %18, p, 1, 1, %19, %20");
    if constexpr (N == BOX)
        wgmma<T, 1, A, B>(d, a, b, add);
}

#endif

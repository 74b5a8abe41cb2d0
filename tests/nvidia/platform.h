/* The stand-in's platform, and what sm90/ uses of CUDA besides. */
#ifndef MOE_NVIDIA_PLATFORM_H
#define MOE_NVIDIA_PLATFORM_H

#include "../standin/platform.h"

#ifdef __cplusplus
#include <ctime> /* before clock is redefined */

/* ---- The language ---- */

#define __grid_constant__
#define __maxnreg__(count)
#define __cluster_dims__(blocks)

struct Chain;
template <>
inline constexpr unsigned fixed_cluster<Chain> = 2;

struct alignas(8) int2 {
    int x, y;
};
struct alignas(16) int4 {
    int x, y, z, w;
};

inline int2 make_int2(int x, int y) { return {x, y}; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint32_t(uint64_t(a) * b >> 32); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t word = 0;
    for (int byte = 0; byte < 4; byte++)
        word |= uint8_t((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * byte & 7)) << 8 * byte;
    return word;
}

inline int __reduce_add_sync(uint32_t, int value) {
    const int *values = standin::exchange(value);
    int sum = 0;
    for (int lane = 0; lane < standin::warp_lanes; lane++)
        sum += values[lane];
    return sum;
}

/* Cycles pass only when they are asked for. */
inline uint32_t cycles() {
    static uint32_t passed;
    return passed += 100;
}
#define clock cycles

/* ---- The runtime: only the way to cuTensorMapEncodeTiled, in copy_engine.cpp ---- */

constexpr gpuError_t cudaSuccess = gpuSuccess;
constexpr gpuError_t cudaErrorInvalidValue = gpuErrorInvalidConfiguration;
constexpr gpuError_t cudaErrorSymbolNotFound = gpuErrorInvalidConfiguration;
constexpr int cudaEnableDefault = 0;

void cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, int flags);

#endif
#endif

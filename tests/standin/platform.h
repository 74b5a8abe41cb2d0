/* The names of backends/cuda/platform.h, on the CPU. */
#ifndef MOE_PLATFORM_H
#define MOE_PLATFORM_H

#include "driver.h"

#ifdef __cplusplus
#include <algorithm>

#include "language.h"
#include "portable/device.h"

#define DEVICE inline

/* ---- Launching, within the tighter of NVIDIA's and AMD's limits ---- */

template <class... Params>
gpuError_t gpu_launch(const gpu_device &device, gpuStream_t, void (*kernel)(Params...), dim3 grid,
                      dim3 block, size_t shared_bytes, Params... params) {
    if (block.x > standin::max_threads || block.y * block.z != 1 ||
        uint64_t(grid.x) * block.x > UINT32_MAX || std::max(grid.y, grid.z) > UINT16_MAX ||
        shared_bytes > size_t(device.shared_bytes))
        return gpuErrorInvalidConfiguration;
    const bool finished =
        standin::run_grid(grid, block.x, shared_bytes, [&] { kernel(params...); });
    return finished ? gpuSuccess : gpuErrorDeadlock;
}

inline void await_earlier_kernels() {}
inline unsigned char *dynamic_shared() { return standin::shared_memory(); }

/* ---- Warps: each half of a wavefront goes its own way ---- */

template <class T>
T shuffle(T value, int lane) {
    return standin::exchange(value, 32)[lane & 31];
}

template <class T>
T shuffle_xor(T value, int mask) {
    return shuffle(value, int(threadIdx.x) ^ mask);
}

inline uint32_t warp_ballot(bool condition) {
    const bool *conditions = standin::exchange(condition, 32);
    uint32_t bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= uint32_t(conditions[lane]) << lane;
    return bits;
}

inline uint32_t warp_max(uint32_t value) {
    const uint32_t *values = standin::exchange(value, 32);
    return *std::max_element(values, values + 32);
}

inline void sync_warp() { standin::exchange(false, 32); }

/* ---- 16-bit floats ---- */

struct f16 {
    uint16_t bits;
};
struct bf16 {
    uint16_t bits;
};

inline float to_float(bf16 value) { return __uint_as_float(uint32_t(value.bits) << 16); }
inline float to_float(f16 value) { return float(__builtin_bit_cast(_Float16, value.bits)); }

inline uint32_t rounded_bits(f16, float value) {
    return __builtin_bit_cast(uint16_t, _Float16(value));
}

inline uint32_t rounded_bits(bf16, float value) {
    const uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
uint32_t pack_pair(float low, float high) {
    return rounded_bits(T(), low) | rounded_bits(T(), high) << 16;
}

/* ---- Arithmetic ---- */

inline float min_or_nan(float a, float b) { return isnan(a) || a < b ? a : b; }
inline float max_or_nan(float a, float b) { return isnan(a) || a > b ? a : b; }
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_exp2(float x) { return exp2f(x); }

#endif
#endif

/* The names of backends/cuda/platform.h, on the CPU. */
#ifndef MOE_PLATFORM_H
#define MOE_PLATFORM_H

#include "driver.h"

#ifdef __cplusplus
#include <algorithm>

#include "language.h"
#include "portable/device.h"

#define DEVICE inline

#include "portable/lone_block.cuh"

/* ---- Launching, within the tighter of NVIDIA's and AMD's limits ---- */

inline int gpu_cluster_limit(const gpu_device &) { return 1; }

template <class... Params>
gpuError_t gpu_launch(const gpu_device &device, gpuStream_t, void (*kernel)(Params...), dim3 grid,
                      unsigned /* cluster */, dim3 block, size_t shared_bytes, Params... params) {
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
inline void store_streaming(uint4 *to, uint4 value) { *to = value; }
inline uint4 load_streaming(const uint4 *from) { return *from; }
inline void prefetch_bytes(const void *, int) {}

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

/* ---- Conversions and arithmetic: the HIP backend's own, over three of AMD's instructions ---- */

#define __builtin_amdgcn_exp2f exp2f
#define __builtin_amdgcn_sqrtf sqrtf
#define __builtin_amdgcn_rcpf(x) (1.0f / (x))
#include "../../backends/hip/numbers.cuh"

#endif
#endif

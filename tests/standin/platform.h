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

inline int gpu_cluster_limit(const gpu_device &device) {
    return device.capability >= 90 ? GPU_MAX_CLUSTER : 1;
}

/* What __cluster_dims__ says of the kernels with these parameters. */
template <class... Params>
constexpr unsigned fixed_cluster = 1;

template <class... Params>
gpuError_t gpu_launch(const gpu_device &device, gpuStream_t, void (*kernel)(Params...), dim3 grid,
                      unsigned cluster, dim3 block, size_t shared_bytes, Params... params) {
    cluster = std::max(cluster, fixed_cluster<Params...>);
    if (block.x > standin::max_threads || block.y * block.z != 1 ||
        uint64_t(grid.x) * block.x > UINT32_MAX || std::max(grid.y, grid.z) > UINT16_MAX ||
        int(cluster) > gpu_cluster_limit(device) || grid.x % cluster != 0 ||
        shared_bytes > size_t(device.shared_bytes))
        return gpuErrorInvalidConfiguration;
    /* Blocks side by side are slow. Only those that fill a Hopper processor take tickets. */
    const unsigned resident = shared_bytes > 128 << 10 ? std::min(device.processors, 8) : 1;
    const bool finished = standin::run_grid(
        {grid, cluster, block.x, shared_bytes, resident, [&] { kernel(params...); }});
    return finished ? gpuSuccess : gpuErrorDeadlock;
}

using standin::await_earlier_kernels;
inline unsigned char *dynamic_shared() { return standin::shared_memory(); }
inline void store_streaming(uint4 *to, uint4 value) { *to = value; }
inline uint4 load_streaming(const uint4 *from) { return *from; }
inline void prefetch_bytes(const void *, int) {}

/* ---- Warps: each half of a wavefront goes its own way ---- */

template <class T>
T shuffle(T value, int lane) {
    return standin::exchange(value)[lane & 31];
}

template <class T>
T shuffle_xor(T value, int mask) {
    return shuffle(value, int(threadIdx.x) ^ mask);
}

inline uint32_t warp_ballot(bool condition) {
    const bool *conditions = standin::exchange(condition);
    uint32_t bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= uint32_t(conditions[lane]) << lane;
    return bits;
}

inline uint32_t warp_max(uint32_t value) {
    const uint32_t *values = standin::exchange(value);
    return *std::max_element(values, values + 32);
}

inline void sync_warp() { standin::exchange(false); }

/* ---- Clusters ---- */

inline void signal_cluster_start() { standin::arrive_in_cluster(); }
inline void await_cluster_start() { standin::await_cluster(); }

inline void sync_cluster() {
    standin::arrive_in_cluster();
    standin::await_cluster();
}

inline int *shared_of_block(int *own, int block) {
    const uint32_t address = standin::in_block(standin::shared_address(own), block);
    return static_cast<int *>(standin::shared_pointer(address, 0));
}

/* ---- Conversions and arithmetic: the HIP backend's own, over three of AMD's instructions ---- */

#define __builtin_amdgcn_exp2f exp2f
#define __builtin_amdgcn_sqrtf sqrtf
#define __builtin_amdgcn_rcpf(x) (1.0f / (x))
#include "../../backends/hip/numbers.cuh"

#endif
#endif

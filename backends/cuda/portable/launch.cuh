/* What a kernel's `accepts` and `run` are made from. */
#ifndef MOE_PORTABLE_LAUNCH_CUH
#define MOE_PORTABLE_LAUNCH_CUH

#include "runtime.h"

/* __launch_bounds__(FILLING_THREADS, 1) leaves registers for this many threads on a processor, in
 * blocks of any size. Bounds that count several blocks mean other things on other platforms. */
constexpr int FILLING_THREADS = 1024;

template <class T>
struct Tag {
    using type = T;
};

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
    return (a + b - 1) / b;
}

template <class T>
__host__ __device__ constexpr T least(T a, typename Tag<T>::type b) {
    return b < a ? b : a;
}

template <class T>
__host__ __device__ constexpr T most(T a, typename Tag<T>::type b) {
    return a < b ? b : a;
}

/* Of a power of two. */
__host__ __device__ constexpr int log2_of(int power) {
    return power > 1 ? 1 + log2_of(power / 2) : 0;
}

inline const gpu_device &device_of(const void *device) {
    return *static_cast<const gpu_device *>(device);
}

inline const gpu_device &device_of(const moe_launch *launch) { return device_of(launch->device); }

/* The argument struct that `op` begins. */
template <class Args>
const Args &args_of(const moe_op *op) {
    return *reinterpret_cast<const Args *>(op);
}

/* A tensor's first element, or null if it is absent. */
template <class T = void>
T *data_of(const moe_tensor &tensor) {
    return moe_present(&tensor) ? static_cast<T *>(moe_address(tensor.mem)) : nullptr;
}

/* A weight or its gradient with contiguous rows, and whether that took a transposition. */
inline bool is_transposed(const moe_tensor &weight) { return weight.stride[2] != 1; }
inline moe_tensor as_stored(const moe_tensor &weight) {
    return is_transposed(weight) ? moe_transposed(weight) : weight;
}

/* The rows that a product reads from x, through `index` if there is one. */
inline int64_t row_count(const moe_tensor &x, const moe_tensor &index) {
    return (moe_present(&index) ? index : x).shape[0];
}

/* Whether every row starts on a multiple of `bytes`. An absent tensor's do. */
inline bool rows_aligned(const moe_tensor &tensor, int bytes) {
    uint64_t bits = reinterpret_cast<uintptr_t>(data_of(tensor));
    for (int axis = 0; axis + 1 < tensor.rank; axis++)
        bits |= uint64_t(tensor.stride[axis]) * moe_dtype_bytes(tensor.dtype);
    return bits % bytes == 0;
}

/* Calls body(Tag<T>()) with the type T of a float dtype. */
template <class Body>
auto with_float_type(int32_t dtype, Body body) {
    if (dtype == MOE_BF16)
        return body(Tag<bf16>());
    if (dtype == MOE_F16)
        return body(Tag<f16>());
    return body(Tag<float>());
}

/* The `accepts` of a kernel that takes any call and needs no scratch. */
inline int64_t accepts_all(void *, const moe_op *) { return 0; }

/* A launch's blocks. Each run of `cluster` along x, at most gpu_cluster_limit, is on the device at
 * the same time, so its blocks may wait for each other. */
struct Grid {
    dim3 blocks;
    unsigned cluster;

    Grid(dim3 size, unsigned together = 1) : blocks(size), cluster(together) {}
    Grid(unsigned count) : Grid(dim3(count)) {}
};

/* Enqueues a kernel on the call's device and stream. An empty grid does nothing. */
template <class... Params>
moe_status enqueue(const moe_launch *launch, void (*kernel)(Params...), Grid grid, dim3 block,
                   size_t shared_bytes, typename Tag<Params>::type... params) {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0)
        return MOE_OK;
    const gpu_device &device = device_of(launch);
    gpu_call call = gpu_enter(&device);
    if (call.status == gpuSuccess)
        call.status =
            gpu_launch<Params...>(device, static_cast<gpuStream_t>(launch->stream), kernel,
                                  grid.blocks, grid.cluster, block, shared_bytes, params...);
    return gpu_leave(call, "launch a kernel", launch->error);
}

#endif

/* Runs a kernel on the CPU: one block at a time, with a fiber for each thread. */
#ifndef MOE_STANDIN_FIBERS_H
#define MOE_STANDIN_FIBERS_H

#include <cstddef>
#include <functional>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
        : x(width), y(height), z(depth) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

constexpr int wavefront_lanes = 64;
constexpr int max_threads = 1024;
constexpr int max_exchange_bytes = 256;

/* False if threads were left waiting at a barrier or an exchange that others never reached. */
bool run_grid(dim3 grid, unsigned threads, size_t shared_bytes,
              const std::function<void()> &kernel);

/* Exactly the bytes that the launch asked for, which hold NaN when a block starts. */
unsigned char *shared_memory();

/* Waits for the threads of the block that have not returned. */
void sync_block();

const void *exchange_bytes(const void *mine, size_t bytes, int width);

/* Each thread in an aligned run of `width`, 32 or 64, gives a value and gets those of them all.
 * They last until its next exchange of that width. */
template <class T>
const T *exchange(const T &mine, int width) {
    static_assert(sizeof(T) <= max_exchange_bytes);
    return static_cast<const T *>(exchange_bytes(&mine, sizeof mine, width));
}

} // namespace standin
#endif

/* Runs a kernel on the CPU, with a fiber for each thread. One fiber runs at a time. */
#ifndef MOE_STANDIN_FIBERS_H
#define MOE_STANDIN_FIBERS_H

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
        : x(width), y(height), z(depth) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

constexpr int warp_lanes = 32, wavefront_lanes = 64;
constexpr int max_threads = 1024;
constexpr int max_exchange_bytes = 256;

struct Launch {
    dim3 grid;
    unsigned cluster, threads;
    size_t shared_bytes;
    unsigned most_resident; /* blocks at once; a whole cluster always is */
    std::function<void()> kernel;
};

/* False if threads were left waiting for something that never came. */
bool run_grid(const Launch &launch);

/* Ends the program if a kernel does what a GPU forbids. */
void require(bool condition, const char *rule);

/* ---- Shared memory ---- */

/* Exactly the bytes that the launch asked for, which hold NaN when a block starts. */
unsigned char *shared_memory();

/* A 32-bit name for a place in this block's shared memory, static or not. */
uint32_t shared_address(const void *own);

/* The same place in a block of the cluster. */
uint32_t in_block(uint32_t address, int rank);

/* Where these bytes are. Their block must have started and not ended. */
void *shared_pointer(uint32_t address, size_t bytes);

/* Another for each block that has ever run. */
uint64_t block_serial();

/* ---- Barriers ---- */

/* They have ended already, but no thread may leave this out. */
void await_earlier_kernels();

/* Waits for the threads of the block that have not returned. */
void sync_block();

/* Counts this thread as one of `threads` at a numbered barrier, and waits for the rest or not. */
void meet(int barrier, unsigned threads, bool waits);

/* The two halves of a barrier for the threads of the cluster that have not returned. */
void arrive_in_cluster();
void await_cluster();

void *exchanged_values(int width);
void await_values(int width);

/* Each thread in an aligned run of `width`, 32 or 64, gives a value and gets those of them all.
 * They last until its next exchange of that width. */
template <class T>
const T *exchange(const T &mine, int width = warp_lanes) {
    static_assert(sizeof(T) <= max_exchange_bytes);
    T *values = static_cast<T *>(exchanged_values(width));
    values[threadIdx.x & (width - 1)] = mine;
    await_values(width);
    return values;
}

/* ---- Waiting for memory ---- */

/* Sleeps until the byte is seen to differ from what it is now. */
void await_change(const uint8_t &byte);

/* Lets warps of higher precedence run. */
void yield();

/* Lets any others run, as between the turns of a loop that polls. */
void pause();

/* Work that is done at any later time before the kernel ends, in no order. */
void in_background(std::function<void()> work);

} // namespace standin
#endif

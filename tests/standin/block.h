/* What fibers.cpp, which runs one block, shares with grid.cpp, which decides whose turn it is. */
#ifndef MOE_STANDIN_BLOCK_H
#define MOE_STANDIN_BLOCK_H

#include <memory>
#include <vector>

#include "fibers.h"

namespace standin {

/* swapcontext makes a system call, so it only starts a fiber; the compiler's own jumps switch. */
struct Context {
    void *registers[5];
};

struct Fiber {
    Context context;
    std::unique_ptr<char[]> stack;
    bool awaited_earlier;
    uint8_t cluster_phase; /* in which it last arrived */
};

using Threads = std::vector<unsigned>;

struct Barrier {
    Threads waiters;
    unsigned arrived = 0;
};

/* Turns alternate, as a lane may give its next value while others still read the last. */
struct Meeting : Barrier {
    int turn = 0;
    alignas(16) unsigned char values[2][wavefront_lanes * max_exchange_bytes];
};

struct Sleeper {
    unsigned thread;
    const uint8_t *byte; /* or null, if it has only paused */
    uint8_t value;
};

struct Cluster {
    unsigned live, arrived;
    uint8_t phase;
};

struct Block {
    dim3 index;
    const Launch *launch;
    Cluster *cluster;
    unsigned live = 0;
    Threads ready;
    std::vector<Sleeper> sleepers[max_threads / warp_lanes];

    Fiber fibers[max_threads];
    Meeting warps[max_threads / warp_lanes], wavefronts[max_threads / wavefront_lanes];
    Barrier barriers[16]; /* the first is for the whole block */

    /* Makes every thread ready at the start of the kernel. */
    void start();

    /* Runs threads until none is ready. */
    void run();
};

} // namespace standin
#endif

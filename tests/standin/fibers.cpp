/* A fiber runs until it must wait. The fibers that a barrier releases run next, so a warp gets as
 * far ahead of the others as it can, and a missing barrier shows. */
#include "fibers.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {
namespace {

constexpr size_t STACK_BYTES = 64 << 10;
constexpr int WARP_LANES = 32;

/* swapcontext makes a system call, so it only starts a fiber; the compiler's own jumps switch. */
struct Context {
    void *registers[5];
};

struct Fiber {
    Context context;
    std::unique_ptr<char[]> stack;
};

using Waiters = std::vector<unsigned>;

/* Turns alternate, as a lane may give its next value while others still read the last. */
struct Meeting {
    Waiters waiters;
    int turn = 0;
    alignas(16) unsigned char values[2][wavefront_lanes * max_exchange_bytes];
};

std::mutex one_grid_at_a_time;
Context host;
Fiber fibers[max_threads];
Meeting warps[max_threads / WARP_LANES], wavefronts[max_threads / wavefront_lanes];
Waiters ready, block_waiters;
unsigned live_threads;
const std::function<void()> *running_kernel;
unsigned char *block_memory;

[[gnu::noinline]] void resume(Context &context) { __builtin_longjmp(context.registers, 1); }

/* Passes on to a fiber that is ready, or else to the host. */
[[gnu::noinline]] void suspend(Context &context) {
    if (__builtin_setjmp(context.registers))
        return;
    if (ready.empty())
        resume(host);
    threadIdx.x = ready.back();
    ready.pop_back();
    resume(fibers[threadIdx.x].context);
}

/* The next round runs in the opposite order, so that no order of lanes can be relied on. */
void release(Waiters &waiters) {
    ready.insert(ready.end(), waiters.begin(), waiters.end());
    waiters.clear();
}

void wait_for(Waiters &waiters, size_t count) {
    waiters.push_back(threadIdx.x);
    if (waiters.size() == count)
        release(waiters);
    suspend(fibers[threadIdx.x].context);
}

void fiber_main() {
    for (;;) {
        suspend(fibers[threadIdx.x].context);
        (*running_kernel)();
        if (--live_threads == block_waiters.size())
            release(block_waiters);
    }
}

[[gnu::noinline]] void start_fiber(unsigned thread) {
    fibers[thread].stack.reset(new char[STACK_BYTES]);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fibers[thread].stack.get();
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, fiber_main, 0);
    threadIdx.x = thread;
    if (!__builtin_setjmp(host.registers))
        setcontext(&start);
}

void abandon_block() {
    for (Fiber &fiber : fibers)
        fiber.stack.reset();
    for (Meeting &warp : warps)
        warp.waiters.clear();
    for (Meeting &wavefront : wavefronts)
        wavefront.waiters.clear();
    block_waiters.clear();
}

bool run_block() {
    live_threads = blockDim.x;
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        ready.push_back(thread);
    suspend(host);
    if (live_threads > 0)
        abandon_block();
    return live_threads == 0;
}

} // namespace

bool run_grid(dim3 grid, unsigned threads, size_t shared_bytes,
              const std::function<void()> &kernel) {
    const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
    for (unsigned thread = 0; thread < threads; thread++)
        if (!fibers[thread].stack)
            start_fiber(thread);
    std::vector<unsigned char> memory(shared_bytes);
    block_memory = memory.data();
    running_kernel = &kernel;
    gridDim = grid;
    blockDim = threads;
    threadIdx = {0, 0, 0};
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                std::fill(memory.begin(), memory.end(), 0xff);
                if (!run_block())
                    return false;
            }
    return true;
}

unsigned char *shared_memory() { return block_memory; }

void sync_block() { wait_for(block_waiters, live_threads); }

const void *exchange_bytes(const void *mine, size_t bytes, int width) {
    Meeting &meeting = (width == WARP_LANES ? warps : wavefronts)[threadIdx.x / width];
    unsigned char *values = meeting.values[meeting.turn];
    std::memcpy(values + threadIdx.x % width * bytes, mine, bytes);
    if (meeting.waiters.size() + 1 == size_t(width))
        meeting.turn ^= 1;
    wait_for(meeting.waiters, width);
    return values;
}

} // namespace standin

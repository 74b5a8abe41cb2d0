/* The threads of a block. A fiber runs until it must wait. The fibers that a barrier releases run
 * next, so a warp gets as far ahead of the others as it can, and a missing barrier shows. */
#include <ucontext.h>

#include "block.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {
namespace {

constexpr size_t STACK_BYTES = 64 << 10;

Context host;
Block *block; /* the one that runs */

Fiber &own_fiber() { return block->fibers[threadIdx.x]; }

[[gnu::noinline]] void resume(Context &context) { __builtin_longjmp(context.registers, 1); }

/* Passes on to a fiber that is ready, or else to the host. */
[[gnu::noinline]] void suspend(Context &context) {
    if (__builtin_setjmp(context.registers))
        return;
    if (block->ready.empty())
        resume(host);
    threadIdx.x = block->ready.back();
    block->ready.pop_back();
    resume(own_fiber().context);
}

/* The next round runs in the opposite order, so that no order of lanes can be relied on. */
void release_if_full(Barrier &barrier, unsigned count) {
    if (barrier.arrived != count)
        return;
    block->ready.insert(block->ready.end(), barrier.waiters.begin(), barrier.waiters.end());
    barrier.waiters.clear();
    barrier.arrived = 0;
}

void arrive_at(Barrier &barrier, unsigned count, bool waits) {
    barrier.arrived++;
    if (waits)
        barrier.waiters.push_back(threadIdx.x);
    release_if_full(barrier, count);
    if (waits)
        suspend(own_fiber().context);
}

Meeting &meeting_of(int width) {
    return width == warp_lanes ? block->warps[threadIdx.x / warp_lanes]
                               : block->wavefronts[threadIdx.x / wavefront_lanes];
}

void release_if_full(Cluster &cluster) {
    if (cluster.arrived == cluster.live)
        cluster.arrived = 0, cluster.phase++;
}

void sleep(const uint8_t *byte, uint8_t value) {
    block->sleepers[threadIdx.x / warp_lanes].push_back({threadIdx.x, byte, value});
    suspend(own_fiber().context);
}

void fiber_main() {
    for (;;) {
        suspend(own_fiber().context);
        own_fiber().awaited_earlier = false;
        block->launch->kernel();
        require(own_fiber().awaited_earlier, "every thread awaits the earlier kernels");
        release_if_full(block->barriers[0], --block->live);
        block->cluster->live--;
        release_if_full(*block->cluster);
    }
}

[[gnu::noinline]] void start_fiber(unsigned thread) {
    threadIdx.x = thread;
    own_fiber().stack.reset(new char[STACK_BYTES]);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = own_fiber().stack.get();
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, fiber_main, 0);
    if (!__builtin_setjmp(host.registers))
        setcontext(&start);
}

} // namespace

void Block::start() {
    block = this;
    live = launch->threads;
    for (Barrier &barrier : barriers)
        barrier = {};
    for (unsigned thread = 0; thread < live; thread++)
        if (!fibers[thread].stack)
            start_fiber(thread);
    for (unsigned thread = 0; thread < live; thread++)
        ready.push_back(thread);
}

void Block::run() {
    block = this;
    blockIdx = index;
    suspend(host);
}

void await_earlier_kernels() { own_fiber().awaited_earlier = true; }

void sync_block() { arrive_at(block->barriers[0], block->live, true); }

void meet(int barrier, unsigned threads, bool waits) {
    arrive_at(block->barriers[barrier], threads, waits);
}

void arrive_in_cluster() {
    own_fiber().cluster_phase = block->cluster->phase;
    block->cluster->arrived++;
    release_if_full(*block->cluster);
}

void await_cluster() {
    if (block->cluster->phase == own_fiber().cluster_phase)
        await_change(block->cluster->phase);
}

void *exchanged_values(int width) {
    Meeting &meeting = meeting_of(width);
    return meeting.values[meeting.turn];
}

void await_values(int width) {
    Meeting &meeting = meeting_of(width);
    if (meeting.arrived + 1 == unsigned(width))
        meeting.turn ^= 1;
    arrive_at(meeting, width, true);
}

void await_change(const uint8_t &byte) { sleep(&byte, byte); }

void yield() {
    static constexpr uint8_t CHANGED = 1;
    sleep(&CHANGED, 0);
}

void pause() { sleep(nullptr, 0); }

} // namespace standin

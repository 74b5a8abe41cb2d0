/* The blocks of a launch go in waves. Those of a wave are resident together, each on a thread of
 * the host, whose thread_local variables are its static shared memory. One of them runs at a time.
 *
 * Warps and background work have an order of precedence, which is drawn anew now and then. The
 * first that can go on does, so some get as far ahead as their waits let them, and a missing wait
 * shows. The draws repeat from run to run. */
#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <thread>

#include "block.h"

namespace standin {
namespace {

/* A shared address has the block's rank above these bits. Dynamic memory starts after the bytes
 * that a GPU reserves, and static memory lies around the middle of the upper half. */
constexpr uint32_t WINDOW_BITS = 24, WINDOW = 1 << WINDOW_BITS;
constexpr uint32_t FIRST_DYNAMIC = 1024, FIRST_STATIC = WINDOW / 2, ANCHOR = WINDOW / 4 * 3;

constexpr int MEAN_TURNS_OF_AN_ORDER = 64;
constexpr int MOST_IDLE_POLLS = 100000; /* in a row, before the wave counts as hung */

thread_local unsigned char anchor;

constexpr std::align_val_t DYNAMIC_ALIGNMENT{FIRST_DYNAMIC};

struct Release {
    void operator()(void *memory) const { operator delete(memory, DYNAMIC_ALIGNMENT); }
};

struct Resident : Block {
    std::unique_ptr<unsigned char, Release> dynamic;
    unsigned char *statics; /* its thread's anchor, once it has started */
    uint64_t serial;
    std::condition_variable turn;
};

std::mutex one_grid_at_a_time;
std::deque<Resident> residents; /* kept, with their fibers */
std::vector<std::function<void()>> background;
std::minstd_rand draw;
size_t running; /* the number of the resident */
uint64_t blocks_run;

class Wave {
  public:
    Wave(const Launch &launch, uint64_t first, size_t count)
        : launch(launch), count(count), clusters(count / launch.cluster) {
        while (residents.size() < count)
            residents.emplace_back();
        order.push_back({count, 0});
        for (size_t number = 0; number < count; number++) {
            place(residents[number], first + number, clusters[number / launch.cluster]);
            for (unsigned warp = 0; warp * warp_lanes < launch.threads; warp++)
                order.push_back({number, warp});
        }
        std::shuffle(order.begin(), order.end(), draw);
    }

    bool run() {
        running = choose();
        std::vector<std::thread> threads;
        for (size_t number = 1; number < count; number++)
            threads.emplace_back(&Wave::serve, this, number);
        serve(0);
        for (std::thread &thread : threads)
            thread.join();
        return std::none_of(clusters.begin(), clusters.end(),
                            [](const Cluster &cluster) { return cluster.live > 0; });
    }

  private:
    /* A warp of a resident or, with a number past them all, the background. */
    struct Runner {
        size_t resident;
        unsigned warp;
    };

    const Launch &launch;
    const size_t count;
    std::vector<Cluster> clusters;
    std::vector<Runner> order;
    std::mutex baton;
    int idle_polls = 0;

    void place(Resident &block, uint64_t number, Cluster &cluster) const {
        const uint64_t row = number / launch.grid.x;
        block.index = dim3(number % launch.grid.x, row % launch.grid.y, row / launch.grid.y);
        block.launch = &launch;
        block.cluster = &cluster;
        block.statics = nullptr;
        block.serial = ++blocks_run;
        cluster.live += launch.threads;
    }

    void start(Resident &block) const {
        void *memory = operator new(launch.shared_bytes, DYNAMIC_ALIGNMENT);
        block.dynamic.reset(static_cast<unsigned char *>(memory));
        std::fill_n(block.dynamic.get(), launch.shared_bytes, 0xff);
        block.statics = &anchor;
        block.start();
    }

    void serve(size_t number) {
        Resident &block = residents[number];
        std::unique_lock<std::mutex> lock(baton);
        for (;;) {
            block.turn.wait(lock, [&] { return running == number || running == count; });
            if (running == count)
                return;
            if (!block.statics)
                start(block);
            block.run();
            running = choose();
            for (size_t other = 0; other < count; other++)
                if (running == other || running == count)
                    residents[other].turn.notify_one();
        }
    }

    /* Makes the warp's threads ready if they can go on. */
    bool wake(Resident &block, unsigned warp, bool polls) {
        if (!block.statics)
            return true;
        std::vector<Sleeper> &sleepers = block.sleepers[warp];
        const auto sleeps_on = [&](const Sleeper &sleeper) {
            return sleeper.byte ? *sleeper.byte == sleeper.value : !polls;
        };
        const auto woken = std::partition(sleepers.begin(), sleepers.end(), sleeps_on);
        for (auto sleeper = woken; sleeper != sleepers.end(); ++sleeper) {
            block.ready.push_back(sleeper->thread);
            idle_polls = sleeper->byte ? 0 : idle_polls + 1;
        }
        sleepers.erase(woken, sleepers.end());
        return !block.ready.empty();
    }

    static bool finish_some_work() {
        if (background.empty())
            return false;
        std::swap(background[draw() % background.size()], background.back());
        background.back()();
        background.pop_back();
        return true;
    }

    /* The resident that runs next, or `count` if none can. */
    size_t choose() {
        bool polls = draw() % 4 == 0;
        while (idle_polls < MOST_IDLE_POLLS) {
            if (draw() % MEAN_TURNS_OF_AN_ORDER == 0)
                std::shuffle(order.begin(), order.end(), draw);
            const auto first = std::find_if(order.begin(), order.end(), [&](const Runner &runner) {
                return runner.resident == count
                           ? finish_some_work()
                           : wake(residents[runner.resident], runner.warp, polls);
            });
            if (first == order.end() && polls)
                break;
            if (first == order.end())
                polls = true;
            else if (first->resident < count)
                return first->resident;
        }
        return count;
    }
};

} // namespace

bool run_grid(const Launch &launch) {
    const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
    gridDim = launch.grid;
    blockDim = launch.threads;
    threadIdx = {0, 0, 0};
    /* Another stream may hold any part of the device. */
    const uint64_t clusters = 1 + draw() % std::max(launch.most_resident / launch.cluster, 1u);
    const uint64_t wave = clusters * launch.cluster;
    const uint64_t blocks = uint64_t(launch.grid.x) * launch.grid.y * launch.grid.z;
    for (uint64_t first = 0; first < blocks; first += wave) {
        if (!Wave(launch, first, std::min(wave, blocks - first)).run()) {
            residents.clear();
            background.clear();
            return false;
        }
    }
    return true;
}

void require(bool condition, const char *rule) {
    if (condition)
        return;
    std::fprintf(stderr, "Thread %u of block %u broke a rule: %s\n", threadIdx.x, blockIdx.x, rule);
    std::abort();
}

unsigned char *shared_memory() { return residents[running].dynamic.get(); }

uint32_t shared_address(const void *own) {
    const Resident &block = residents[running];
    const uintptr_t dynamic = uintptr_t(own) - uintptr_t(block.dynamic.get());
    const uintptr_t address = dynamic <= block.launch->shared_bytes
                                  ? FIRST_DYNAMIC + dynamic
                                  : ANCHOR + uintptr_t(own) - uintptr_t(block.statics);
    require(address < WINDOW, "a shared address is of shared memory");
    return in_block(uint32_t(address), int(running % block.launch->cluster));
}

uint32_t in_block(uint32_t address, int rank) { return address % WINDOW | rank << WINDOW_BITS; }

void *shared_pointer(uint32_t address, size_t bytes) {
    const Launch &launch = *residents[running].launch;
    const uint32_t rank = address / WINDOW, place = address % WINDOW;
    require(rank < launch.cluster, "a shared address is within the cluster");
    const Resident &block = residents[running - running % launch.cluster + rank];
    require(block.statics && block.live > 0, "shared memory is used only while its block runs");
    if (place >= FIRST_STATIC)
        return block.statics + int32_t(place - ANCHOR);
    require(place >= FIRST_DYNAMIC && place - FIRST_DYNAMIC + bytes <= launch.shared_bytes,
            "an access is within the shared memory of the launch");
    return block.dynamic.get() + (place - FIRST_DYNAMIC);
}

uint64_t block_serial() { return residents[running].serial; }

void in_background(std::function<void()> work) { background.push_back(std::move(work)); }

} // namespace standin

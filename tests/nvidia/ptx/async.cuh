/* The names of backends/cuda/ptx/async.cuh, on the models. */
#ifndef MOE_PTX_ASYNC_CUH
#define MOE_PTX_ASYNC_CUH

#include "access.cuh"

/* ---- Clusters and warpgroups ---- */

inline int cluster_rank() { return int(blockIdx.x % fixed_cluster<Chain>); }
using standin::in_block;

inline bool elect_one() {
    sync_warp();
    return threadIdx.x % 32 == 0;
}

template <int>
void grow_registers() {}
template <int>
void shrink_registers() {}

/* ---- Barriers ---- */

struct Barrier : nvidia::Mbarrier {
    uint32_t address() const { return shared_address(this); }
    Mbarrier &in(int rank) const { return nvidia::in_shared<Mbarrier>(in_block(address(), rank)); }

    void init(uint32_t threads) { *this = {{0, threads, threads, 0}}; }
    void arrive_expecting(int expected) { count(1, expected); }
    void arrive_for(int threads) { count(threads, 0); }
    void arrive_after_copies() { nvidia::arrive_after_copies(*this); }
    void arrive_with_copies() { arrive_after_copies(); }

    void arrive(bool condition = true) {
        if (condition)
            count(1, 0);
        standin::yield();
    }

    void send(int rank, void *to, int4 value) {
        Mbarrier &theirs = in(rank);
        int4 &place = nvidia::in_shared<int4>(in_block(shared_address(to), rank));
        theirs.count(1, sizeof value);
        place = {-1, -1, -1, -1};
        standin::in_background([&theirs, &place, value] {
            place = value;
            theirs.count(0, -int(sizeof value));
        });
    }

    bool ended(uint32_t number) const { return parity != number % 2; }

    void wait(uint32_t number) const {
        if (!ended(number))
            standin::await_change(parity);
    }
};

inline void arrive_in_cluster_if(bool condition, uint32_t barrier) {
    if (condition)
        nvidia::in_shared<Barrier>(barrier).arrive();
}

template <int THREADS>
void sync_threads(int barrier) {
    standin::meet(barrier, THREADS, true);
}

inline void await_turn(int mine) { standin::meet(1 + mine, 256, true); }
inline void pass_turn(int theirs) { standin::meet(1 + theirs, 256, false); }

inline void fence_barrier_init() {}
inline void fence_async_proxy() {}
inline void fence_async_global() {}

/* ---- The copy engine ---- */

inline void prefetch_map(const CUtensorMap &) {}
inline void prefetch_box(const CUtensorMap &, int4) {}
inline uint64_t cache_policy(bool) { return 0; }

inline void load_box(uint32_t to, const CUtensorMap &map, int4 at, Barrier &landed, uint64_t = 0) {
    nvidia::start_load(to, map, at, landed);
}

inline void load_box_for_pair(uint32_t to, const CUtensorMap &map, int4 at, Barrier &landed) {
    for (int rank = 0; rank < 2; rank++)
        nvidia::start_load(in_block(to, rank), map, at, landed.in(rank));
}

inline void store_box(const CUtensorMap &map, int4 at, uint32_t from) {
    nvidia::start_store(map, at, from, false);
}

inline void add_box(const CUtensorMap &map, int4 at, uint32_t from) {
    nvidia::start_store(map, at, from, true);
}

using nvidia::await_box_reads;

#endif

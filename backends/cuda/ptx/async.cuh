/* Hopper's instructions for asynchronous work, each wrapped once. */
#ifndef MOE_PTX_ASYNC_CUH
#define MOE_PTX_ASYNC_CUH

#include <cuda.h>

#include "access.cuh"

/* ---- Clusters and warpgroups ---- */

DEVICE int cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

/* The same place in the shared memory of another block of the cluster. */
DEVICE uint32_t in_block(uint32_t address, int rank) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

/* True for one lane of the warp. */
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{\n\t.reg .pred p;\n\telect.sync _|p, 0xffffffff;\n\tselp.u32 %0, 1, 0, p;\n\t}"
                 : "=r"(elected));
    return elected;
}

template <int COUNT>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* ---- Barriers in shared memory ---- */

struct Barrier {
    uint64_t state;

    DEVICE uint32_t address() const { return shared_address(this); }

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }

    DEVICE void arrive(bool condition = true) {
        asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %1, 0;\n\t"
                     "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n\t}" ::"r"(address()),
                     "r"(uint32_t(condition))
                     : "memory");
    }

    /* Arrives, and makes the phase wait for this many bytes of copies too. */
    DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                     "r"(bytes)
                     : "memory");
    }

    /* Counts as this many arrivals. */
    DEVICE void arrive_for(int threads) {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(threads)
                     : "memory");
    }

    /* Arrives once this thread's copy_16 calls so far have landed. */
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                     : "memory");
    }

    /* Likewise, and also shows this thread's stores to those who wait. */
    DEVICE void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
        arrive();
    }

    /* Stores 16 bytes to a block of the cluster, and arrives on this barrier there. */
    DEVICE void send(int rank, void *to, int4 value) {
        const uint32_t barrier = in_block(address(), rank);
        asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 16;\n\t"
                     "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], "
                     "{%2, %3, %4, %5}, [%0];" ::"r"(barrier),
                     "r"(in_block(shared_address(to), rank)), "r"(value.x), "r"(value.y),
                     "r"(value.z), "r"(value.w)
                     : "memory");
    }

    DEVICE bool ended(uint32_t phase) const {
        uint32_t done;
        asm volatile(
            "{\n\t.reg .pred p;\n\tmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n\t"
            "selp.u32 %0, 1, 0, p;\n\t}"
            : "=r"(done)
            : "r"(address()), "r"(phase & 1));
        return done;
    }

    /* Waits for the end of a phase. Phases count from 0, and phase -1 has ended at the start. The
     * warp sleeps meanwhile: polling would take power from the tensor cores. */
    DEVICE void wait(uint32_t phase) const {
        asm volatile("{\n\t.reg .pred p;\nAGAIN:\n\t"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000000;\n\t"
                     "@!p bra AGAIN;\n\t}" ::"r"(address()),
                     "r"(phase & 1)
                     : "memory");
    }
};

/* Arrives on a barrier of any block of the cluster, given by in_block. */
DEVICE void arrive_in_cluster_if(bool condition, uint32_t barrier) {
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %1, 0;\n\t"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n\t}" ::"r"(barrier),
                 "r"(uint32_t(condition))
                 : "memory");
}

/* For some warps of the block. Barrier 0 is that of __syncthreads. */
template <int THREADS>
DEVICE void sync_threads(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

/* Two warpgroups, 0 and 1, take turns: each waits for its own turn, and passes the other's. */
DEVICE void await_turn(int mine) { asm volatile("bar.sync %0, 256;" ::"r"(1 + mine)); }
DEVICE void pass_turn(int theirs) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + theirs)); }

/* Shows this thread's barrier initialisations to the cluster and the copy engine. */
DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Shows the copy engine and wgmma the shared memory that this thread has written or seen. */
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* The same for global memory. */
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/* ---- The copy engine (TMA): boxes of a tensor with four axes, the contiguous one first ---- */

DEVICE void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void load_box(uint32_t to, const CUtensorMap &map, int4 at, Barrier &landed) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address())
                 : "memory");
}

/* Whether L2 should give up what is loaded before anything else. */
DEVICE uint64_t cache_policy(bool last_use) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return last_use ? first : normal;
}

DEVICE void load_box(uint32_t to, const CUtensorMap &map, int4 at, Barrier &landed,
                     uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address()),
                 "l"(policy)
                 : "memory");
}

/* As load_box, to the same place and barrier in both blocks of the cluster. */
DEVICE void load_box_for_pair(uint32_t to, const CUtensorMap &map, int4 at, Barrier &landed) {
    constexpr uint16_t BOTH = 3;
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address()),
                 "h"(BOTH)
                 : "memory");
}

DEVICE void store_box(const CUtensorMap &map, int4 at, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
            &map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
        : "memory");
}

/* Adds f32 to what is there. */
DEVICE void add_box(const CUtensorMap &map, int4 at, uint32_t from) {
    asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group "
                 "[%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
                 : "memory");
}

/* Waits until this thread's store_box and add_box calls have read their shared memory. */
DEVICE void await_box_reads() {
    asm volatile("cp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Into L2. */
DEVICE void prefetch_box(const CUtensorMap &map, int4 at) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

#endif

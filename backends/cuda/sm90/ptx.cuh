/* Hopper's instructions for asynchronous work, each wrapped once. Shared memory is named by its
 * 32-bit address. */
#ifndef MOE_SM90_PTX_CUH
#define MOE_SM90_PTX_CUH

#include <cuda.h>

#include "platform.h"

DEVICE uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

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

DEVICE void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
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

    /* Arrives once this thread's copy_16 calls so far have landed. */
    DEVICE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                     : "memory");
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

/* Two warpgroups, 0 and 1, take turns: each waits for its own turn, and passes the other's. */
DEVICE void await_turn(int mine) { asm volatile("bar.sync %0, 256;" ::"r"(1 + mine)); }
DEVICE void pass_turn(int theirs) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + theirs)); }

/* Shows this thread's barrier initialisations to the cluster and the copy engine. */
DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Shows the writes to shared memory that this thread has made or seen to the copy engine and wgmma.
 */
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

/* The same, to the same place and barrier in both blocks of the cluster. */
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

/* Waits until this thread's store_box calls have read their shared memory. */
DEVICE void await_box_reads() {
    asm volatile("cp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Waits until they have written global memory too. */
DEVICE void await_box_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/* The address and the size are multiples of 16. */
DEVICE void prefetch_bytes(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/* ---- Copies by threads ---- */

/* Starts a copy of 16 bytes, or writes zeros and reads nothing. */
DEVICE void copy_16(uint32_t to, const void *from, uint32_t zeros) {
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %2, 0;\n\t"
                 "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;\n\t}" ::"r"(to),
                 "l"(from), "r"(zeros)
                 : "memory");
}

/* Accesses of 16 bytes under a predicate, which the compiler cannot turn into a branch. */
DEVICE void load_if(bool condition, uint4 &words, const void *from) {
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %5, 0;\n\t"
                 "@p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];\n\t}"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(from), "r"(uint32_t(condition)));
}

DEVICE void store_if(bool condition, void *to, uint4 words) {
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %5, 0;\n\t"
                 "@p st.global.v4.b32 [%4], {%0, %1, %2, %3};\n\t}" ::"r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w), "l"(to), "r"(uint32_t(condition)));
}

DEVICE uint4 load_or_zeros(bool condition, const void *from) {
    uint4 words = {};
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %5, 0;\n\t"
                 "@p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n\t}"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(from), "r"(uint32_t(condition)));
    return words;
}

/* Zeros, or 16 bytes that nobody will read again soon. */
DEVICE uint4 load_once(bool condition, const void *from) {
    uint4 words = {};
    asm volatile("{\n\t.reg .pred p;\n\t.reg .b64 policy;\n\tsetp.ne.u32 p, %5, 0;\n\t"
                 "createpolicy.fractional.L2::evict_first.b64 policy;\n\t"
                 "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, "
                 "[%4], policy;\n\t}"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(from), "r"(uint32_t(condition)));
    return words;
}

/* Adds one to a counter, after the writes that this thread has made or seen. */
DEVICE void release_count(uint32_t *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

/* Waits until the counter has been released this often, and sees the writes before that. */
DEVICE void await_count(const uint32_t *counter, uint32_t count) {
    for (uint32_t seen = 0; seen < count;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

DEVICE uint4 load_shared(uint32_t from) {
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(from));
    return words;
}

DEVICE void add_to_global(float *to, float value) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value));
}

/* A warp stores four 8x8 matrices of 16-bit elements. Each lane names one row of 16 bytes. */
template <bool TRANSPOSE>
DEVICE void store_matrices(uint32_t row, uint4 words) {
    if constexpr (TRANSPOSE)
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
            "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                     "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

#endif

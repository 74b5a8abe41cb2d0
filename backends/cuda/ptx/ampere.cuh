/* The instructions of a product that every GPU has from Ampere on, each wrapped once. */
#ifndef MOE_PTX_AMPERE_CUH
#define MOE_PTX_AMPERE_CUH

#include <type_traits>

#include "access.cuh"
#include "platform.h"

/* ---- Multiplying ---- */

/* A warp loads four 8x8 matrices of 16-bit elements. Each lane names one row of 16 bytes. */
template <bool TRANSPOSE>
DEVICE void load_matrices(uint32_t (&words)[4], uint32_t address) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address));
}

template <bool TRANSPOSE>
DEVICE void load_matrices(uint32_t (&words)[4], const void *row) {
    load_matrices<TRANSPOSE>(words, shared_address(row));
}

#define MMA_AS(type)                                                                               \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                           \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* A warp's d += a b, over a depth of 16. A lane has four sums, four words of a and two of b. */
template <class T>
DEVICE void multiply_16_by_8(float *d, const uint32_t *a, const uint32_t *b) {
    if constexpr (std::is_same_v<T, bf16>)
        MMA_AS("bf16");
    else
        MMA_AS("f16");
}

/* For single elements, in the order of the calls. */
DEVICE void multiply_add(float &to, float left, float right) {
    asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(to) : "f"(left), "f"(right));
}

/* As pack_pair to bf16, but towards zero. A NaN stays one, whichever bits make it so. */
DEVICE uint32_t truncate_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rz.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

/* sums + pair * pair, for both of two bf16. */
DEVICE uint32_t add_squares(uint32_t sums, uint32_t pair) {
    asm("fma.rn.bf16x2 %0, %1, %1, %0;" : "+r"(sums) : "r"(pair));
    return sums;
}

/* ---- Copying from global to shared memory, in the background ---- */

/* 16 bytes on their way. They have arrived after commit_copies, await_copies and finish. */
struct Copy {
    /* Copies from `first + row * row_bytes` if `valid`, or else zeros, reading nothing. Left to the
     * compiler, that product would be hoisted, at a cost of two registers for each row. */
    DEVICE void start(void *to, const char *first, uint32_t row, uint32_t row_bytes, bool valid) {
        asm volatile("{\n\t.reg .u64 from;\n\tmad.wide.u32 from, %2, %3, %1;\n\t"
                     "cp.async.cg.shared.global.L2::128B [%0], [from], 16, %4;\n\t}"
                     :
                     : "r"(uint32_t(__cvta_generic_to_shared(to))), "l"(first), "r"(row),
                       "r"(row_bytes), "r"(valid ? 16 : 0));
    }
    DEVICE void start(void *to, const char *from, bool valid) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "r"(valid ? 16 : 0));
    }
    DEVICE void finish(void *) const {}
};

/* The same value, whose terms the compiler will not take apart and add again at each use. */
DEVICE const char *settled(const char *address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}
DEVICE uint32_t settled(uint32_t value) {
    asm("" : "+r"(value));
    return value;
}

/* Likewise 4 bytes, which need no finish. */
DEVICE void copy_word(void *to, const void *from, bool valid) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
                 :
                 : "r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "r"(valid ? 4 : 0));
}

/* Closes a group of copies. */
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

/* Waits for all groups but the PENDING latest. */
template <int PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

/* ---- Hints to the cache ---- */

/* Stores a result, which should leave the cache before the operands do. */
DEVICE void store_streaming(void *to, uint4 words) { __stcs(static_cast<uint4 *>(to), words); }

/* This address is read soon. */
DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

#endif

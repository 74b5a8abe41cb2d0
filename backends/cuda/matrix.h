/* NVIDIA's matrix instructions from Ampere on, under the names that portable/products/ uses.
 * Another platform supplies the same names in its own matrix.h. */
#ifndef MOE_MATRIX_H
#define MOE_MATRIX_H

#include <type_traits>

#include <platform.h> /* by the include path, as HIP on NVIDIA supplies its own */

/* ---- Multiplying blocks of 16 by 16 ---- */

/* The threads that multiply together, and those of a block. Four warps with 64 by 64 sums each
 * read the least shared memory, and leave registers for a second block on the multiprocessor. */
constexpr int MATRIX_LANES = 32, MATRIX_THREADS = 128, MATRIX_BLOCKS = 2;

/* A lane's share of an operand, and of the product. */
struct Fragment {
    uint32_t words[4];
};
struct Accumulator {
    float sums[8];
};

/* Reads the left or RIGHT operand from 16 lines of shared memory. A line runs along the depth, or
 * ACROSS it, and at(line, half) is the address of its first or second 8 elements. */
template <bool ACROSS, bool RIGHT, class At>
DEVICE Fragment load_fragment(int lane, At at) {
    const int low = lane / 8 % 2, high = lane / 16;
    const void *from =
        ACROSS == RIGHT ? at(8 * low + lane % 8, high) : at(8 * high + lane % 8, low);
    const auto address = uint32_t(__cvta_generic_to_shared(from));
    Fragment f;
    if constexpr (ACROSS)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
                     : "r"(address));
    return f;
}

#define MMA_16_BY_8(type, d, a, b)                                                                 \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                           \
                 : "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])                          \
                 : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))

/* to += left right^T */
template <class T>
DEVICE void multiply_add(Accumulator &to, const Fragment &left, const Fragment &right) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if constexpr (std::is_same_v<T, bf16>)
            MMA_16_BY_8("bf16", to.sums + 4 * half, left.words, right.words + 2 * half);
        else
            MMA_16_BY_8("f16", to.sums + 4 * half, left.words, right.words + 2 * half);
    }
}

/* Likewise for single elements, in the order of the calls. */
DEVICE void multiply_add(float &to, float left, float right) {
    asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(to) : "f"(left), "f"(right));
}

/* Where sums[i] of a lane lies in the product. */
DEVICE int sum_row(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
DEVICE int sum_column(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }

/* ---- Copying from global to shared memory, in the background ---- */

/* The buffers of the pipeline, and the bursts in which a buffer's copies start. Three buffers hide
 * the latency of memory, and short bursts do not hold up the loads of fragments. */
constexpr int COPY_STAGES = 3, COPY_BURSTS = 4;
constexpr int MOST_COPY_STAGES = 6; /* where the buffers are small */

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

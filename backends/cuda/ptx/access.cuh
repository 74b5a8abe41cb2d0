/* Loads and stores by threads that plain C++ cannot ask for. */
#ifndef MOE_PTX_ACCESS_CUH
#define MOE_PTX_ACCESS_CUH

#include "platform.h"

/* Instructions name shared memory by a 32-bit address. */
DEVICE uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* As dynamic_shared, aligned to the period of the widest swizzle. */
template <class T>
DEVICE T *aligned_shared() {
    extern __shared__ __align__(1024) unsigned char aligned_shared_bytes[];
    return reinterpret_cast<T *>(aligned_shared_bytes);
}

/* Starts a copy of 16 bytes, or writes zeros and reads nothing, or if not `wanted` does neither.
 * L2 fetches the aligned FETCHED bytes around them. More than 128 slows the copies that hit it. */
template <int FETCHED = 128>
DEVICE void copy_16(uint32_t to, const void *from, uint32_t zeros, bool wanted = true) {
    asm volatile("{\n\t.reg .pred p, q;\n\tsetp.ne.u32 p, %2, 0;\n\tsetp.ne.u32 q, %3, 0;\n\t"
                 "@q cp.async.cg.shared.global.L2::%4B [%0], [%1], 16, p;\n\t}" ::"r"(to),
                 "l"(from), "r"(zeros), "r"(uint32_t(wanted)), "n"(FETCHED)
                 : "memory");
}

/* Likewise, but reads only the first `bytes`, and writes zeros for the rest. */
DEVICE void copy_part_of_16(uint32_t to, const void *from, int bytes, bool wanted) {
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %3, 0;\n\t"
                 "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;\n\t}" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(uint32_t(wanted))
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

/* The same, for words that hold nothing yet. */
DEVICE uint4 load_or_zeros(bool condition, const void *from) {
    uint4 words = {};
    asm volatile("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %5, 0;\n\t"
                 "@p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n\t}"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(from), "r"(uint32_t(condition)));
    return words;
}

/* Counts from 0. The thread goes on until it uses the answer, whereas atomicAdd waits for it, in
 * order to serve the whole warp with one access. */
DEVICE uint32_t take_ticket(uint32_t *counter) { return atomicInc(counter, 3u << 30); }

/* Adds to a counter, after the writes that this thread has made or seen. */
DEVICE void release_count(uint32_t *counter, uint32_t amount = 1) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

/* Reads a counter, and sees the writes before its releases. */
DEVICE uint32_t counted(const uint32_t *counter) {
    uint32_t count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

/* Waits until the counter has reached `count`, and sees the writes before that. */
DEVICE void await_count(const uint32_t *counter, uint32_t count) {
    while (counted(counter) < count) {
    }
}

/* The same value. What is worked out from it stays here, and is not moved out of a loop. */
DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

/* Likewise an address, which is worked out by this point. */
DEVICE void pin(const char *&address) { asm volatile("" : "+l"(address)); }

/* Adds to an address. The compiler does not merge this with the same step of other addresses. */
template <int BYTES>
DEVICE void advance_alone(const char *&address) {
    asm("add.u64 %0, %0, %1;" : "+l"(address) : "n"(BYTES));
}

DEVICE uint4 load_shared(uint32_t from) {
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(from));
    return words;
}

/* 16 bits, with zeros above them. */
DEVICE uint32_t load_shared_element(uint32_t from) {
    uint32_t element;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(element) : "r"(from));
    return element;
}

DEVICE void store_shared(uint32_t to, uint16_t element) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(element) : "memory");
}

DEVICE void store_shared(uint32_t to, uint4 words) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
}

DEVICE void store_shared(uint32_t to, uint32_t word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

DEVICE void store_shared(uint32_t to, float2 pair) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(pair.x), "f"(pair.y) : "memory");
}

/* From shared to global memory. Only the store is under the predicate. */
#define COPY_OUT_IF(declaration, type, words)                                                      \
    asm volatile("{\n\t.reg .pred p;\n\t.reg " declaration ";\n\tsetp.ne.u32 p, %2, 0;\n\t"        \
                 "ld.shared" type " " words ", [%1];\n\t@p st.global" type " [%0], " words         \
                 ";\n\t}" ::"l"(to),                                                               \
                 "r"(from), "r"(uint32_t(condition))                                               \
                 : "memory")

template <int BYTES>
DEVICE void copy_out_if(bool condition, void *to, uint32_t from) {
    static_assert(BYTES == 16 || BYTES == 8 || BYTES == 2);
    if constexpr (BYTES == 16)
        COPY_OUT_IF(".b32 a, b, c, d", ".v4.b32", "{a, b, c, d}");
    else if constexpr (BYTES == 8)
        COPY_OUT_IF(".b32 a, b", ".v2.b32", "{a, b}");
    else
        COPY_OUT_IF(".b16 a", ".b16", "a");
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

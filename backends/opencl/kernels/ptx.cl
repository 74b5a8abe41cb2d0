/* NVIDIA's instructions, for compute capability 8.0 and later, through inline PTX. */

INLINE uint shared_address(const local void *pointer) { return (uint)(uintptr_t)pointer; }

/* Starts a copy of 16 bytes, or of zeros. Going through L1 (.ca) is a quarter faster here than
 * bypassing it. */
INLINE void copy_async(uint to, const global void *from, bool real) {
    __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"((ulong)from),
                     "r"(real ? 16 : 0)
                     : "memory");
}

INLINE void store_shared(uint to, uint4 bits) {
    __asm__ volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(bits.x), "r"(bits.y),
                     "r"(bits.z), "r"(bits.w)
                     : "memory");
}

INLINE void commit_copies(void) { __asm__ volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits until no more than `pending` committed groups of copies are under way. */
#define await_copies(pending) __asm__ volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")

#define LOAD_MATRICES(instruction)                                                                 \
    __asm__ volatile(instruction " {%0, %1, %2, %3}, [%4];"                                        \
                     : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])  \
                     : "r"(row)                                                                    \
                     : "memory")

/* Loads four matrices of 8 by 8. Lane l gives the address of row l % 8 of matrix l / 8. */
INLINE void load_matrices(uint fragment[4], uint row, bool transposed) {
    if (transposed)
        LOAD_MATRICES("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16");
    else
        LOAD_MATRICES("ldmatrix.sync.aligned.m8n8.x4.shared.b16");
}

#define MULTIPLY_ADD(types)                                                                        \
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 "                        \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* Adds a product of 16 by 16 by 8 to a warp's sums. Lane l holds columns 2 (l % 4) and the next,
 * of rows l / 4 and l / 4 + 8. */
INLINE void multiply_add(int type, float sums[4], const uint a[4], const uint b[2]) {
    if (type == BF16)
        MULTIPLY_ADD("bf16.bf16");
    else
        MULTIPLY_ADD("f16.f16");
}

/* NVIDIA's matrix instructions from Ampere on, under the names that portable/products/ uses.
 * Another platform supplies the same names, with those of ptx/ampere.cuh that are not used here, in
 * its own matrix.h. */
#ifndef MOE_MATRIX_H
#define MOE_MATRIX_H

#include <ptx/ampere.cuh> /* by the include path, so that the tests can supply a model */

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
    Fragment fragment;
    load_matrices<ACROSS>(fragment.words, from);
    return fragment;
}

/* to += left right^T */
template <class T>
DEVICE void multiply_add(Accumulator &to, const Fragment &left, const Fragment &right) {
#pragma unroll
    for (int half = 0; half < 2; half++)
        multiply_16_by_8<T>(to.sums + 4 * half, left.words, right.words + 2 * half);
}

/* Where sums[i] of a lane lies in the product. */
DEVICE int sum_row(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
DEVICE int sum_column(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }

/* ---- Copying from global to shared memory, in the background ---- */

/* The buffers of the pipeline, and the bursts in which a buffer's copies start. Three buffers hide
 * the latency of memory, and short bursts do not hold up the loads of fragments. */
constexpr int COPY_STAGES = 3, COPY_BURSTS = 4;
constexpr int MOST_COPY_STAGES = 6; /* where the buffers are small */

#endif

/* The main loop for any dtype, width and alignment, in plain f32 arithmetic.
 *
 * Each thread keeps 8 by 8 sums. A slice of the depth lies in shared memory as f32, while the next
 * one is on its way to registers, element by element. */
#ifndef MOE_PORTABLE_PRODUCTS_SCALAR_LOOP_CUH
#define MOE_PORTABLE_PRODUCTS_SCALAR_LOOP_CUH

#include "tile.cuh"

namespace scalar {

constexpr int SIDE = 16, THREADS = SIDE * SIDE; /* the threads form a square */
constexpr int SLICE = SIDE, EACH = TILE / SIDE;
constexpr int PITCH = TILE + 4; /* of a slice's steps; the padding keeps banks apart */

/* Moves one operand's slices. Neighbouring threads read neighbouring elements. */
template <bool ACROSS>
class Loader {
    const Operand &operand;
    int step, position; /* this thread's, in a slice; it also takes every SIDEth position after */
    int places[EACH];   /* stored columns if ACROSS, or else stored rows; -1 for zeros */
    uint32_t bits[EACH];

    template <class Bits>
    DEVICE void read(int deep) {
        const int64_t stride = operand.matrix.stride;
        const Bits *const from =
            static_cast<const Bits *>(operand.matrix.data) + deep * (ACROSS ? stride : 1);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (places[i] >= 0)
                bits[i] = from[uint32_t(places[i]) * (ACROSS ? 1 : stride)];
    }

  public:
    DEVICE explicit Loader(const Operand &operand)
        : operand(operand), step(ACROSS ? threadIdx.x / SIDE : threadIdx.x % SIDE),
          position(ACROSS ? threadIdx.x % SIDE : threadIdx.x / SIDE) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int place = operand.edge[position + i * SIDE];
            places[i] = ACROSS ? place : operand.checked(operand.look_up(place));
        }
    }

    /* Starts to read the slice at the beginning of `rest`. */
    DEVICE void fetch(Span rest) {
        int deep = step < rest.count ? rest.begin + step : -1;
        if (ACROSS)
            deep = operand.checked(operand.look_up(deep));
#pragma unroll
        for (int i = 0; i < EACH; i++)
            bits[i] = 0;
        if (deep >= 0 && operand.matrix.dtype == MOE_F32)
            read<uint32_t>(deep);
        else if (deep >= 0)
            read<uint16_t>(deep);
    }

    DEVICE void land(float *slice) const {
        float *const to = slice + step * PITCH + position;
        if (operand.matrix.dtype == MOE_F16) {
#pragma unroll
            for (int i = 0; i < EACH; i++)
                to[i * SIDE] = to_float(f16{uint16_t(bits[i])});
        } else {
            const int shift = operand.matrix.dtype == MOE_BF16 ? 16 : 0;
#pragma unroll
            for (int i = 0; i < EACH; i++)
                to[i * SIDE] = __uint_as_float(bits[i] << shift);
        }
    }
};

/* A thread's sums are the rows from `row` on, by four columns from `column` on in each half. */
DEVICE void multiply_slices(const float *left, const float *right, int row, int column,
                            float (&sums)[EACH][EACH]) {
    using Four = Vector<float, 4>;
#pragma unroll 4
    for (int step = 0; step < SLICE; step++, left += PITCH, right += PITCH) {
        const Four a[2] = {Four::load(left + row), Four::load(left + row + 4)};
        const Four b[2] = {Four::load(right + column), Four::load(right + column + HALF_TILE)};
#pragma unroll
        for (int i = 0; i < EACH; i++)
#pragma unroll
            for (int j = 0; j < EACH; j++)
                sums[i][j] = fmaf(a[i / 4][i % 4], b[j / 4][j % 4], sums[i][j]);
    }
}

} // namespace scalar

template <bool LEFT_ACROSS, bool RIGHT_ACROSS>
struct ScalarLoop {
    using Element = float; /* the outputs that an epilogue stores in vectors */
    static constexpr int THREADS = scalar::THREADS, BLOCKS = 2, SHARED_BYTES = SUMS_BYTES;

    DEVICE static void multiply(const Operand &left, const Operand &right, Span depth) {
        using namespace scalar;
        float *const left_slice = reinterpret_cast<float *>(dynamic_shared());
        float *const right_slice = left_slice + SLICE * PITCH;
        const int row = threadIdx.x / SIDE * EACH, column = threadIdx.x % SIDE * 4;
        const bool needed = left.edge[row] >= 0 && right.edge[column] >= 0;

        Loader<LEFT_ACROSS> left_loader(left);
        Loader<RIGHT_ACROSS> right_loader(right);
        left_loader.fetch(depth);
        right_loader.fetch(depth);
        float sums[EACH][EACH] = {};
        while (depth.count > 0) {
            left_loader.land(left_slice);
            right_loader.land(right_slice);
            __syncthreads();
            depth = after(depth, SLICE);
            left_loader.fetch(depth);
            right_loader.fetch(depth);
            if (needed)
                multiply_slices(left_slice, right_slice, row, column, sums);
            __syncthreads();
        }

#pragma unroll
        for (int i = 0; i < EACH; i++)
#pragma unroll
            for (int j = 0; j < EACH; j += 4)
                Vector<float, 4>::of({sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]})
                    .store(sum_at(row + i, column + j / 4 * HALF_TILE));
        __syncthreads();
    }
};

#endif

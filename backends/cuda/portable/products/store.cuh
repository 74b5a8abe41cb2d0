/* The plain epilogue: out = sums + bias, or out += sums. */
#ifndef MOE_PORTABLE_PRODUCTS_STORE_CUH
#define MOE_PORTABLE_PRODUCTS_STORE_CUH

#include "matrix.h"
#include "tile.cuh"

/* The OCTET biases from `column` on, as far as `end`. Zeros if there is no bias or no expert. */
DEVICE void read_bias(const AnyFloats &bias, int expert, int column, int end,
                      float (&values)[OCTET]) {
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        values[i] = 0.0f;
    if (!bias.data || expert < 0)
        return;
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        values[i] = bias.get(expert, column + least(i, end - column - 1));
}

struct Store {
    AnyFloats out;
    bool vectors; /* whether `out` is in_vectors */
    Range rows, columns;
    bool accumulate;
    AnyFloats bias; /* ? */
    int expert;

    template <class Loop>
    DEVICE void run() const {
        using T = typename Loop::Element;
        if (vectors && out.dtype == MOE_F32)
            by_vectors<float, Loop::THREADS>();
        else if (vectors && sizeof(T) == 2)
            by_vectors<T, Loop::THREADS>();
        else
            by_elements<Loop::THREADS>();
    }

  private:
    template <class T, int THREADS>
    DEVICE void by_vectors() const {
        constexpr int N = VECTOR_LENGTH<T>;
        const Spread<THREADS> spread(columns.count);
        const int column = spread.column;
        if (column >= columns.count)
            return;
        const Rows<T> to = {static_cast<T *>(out.data) + rows.begin * out.stride + columns.begin +
                                column,
                            out.stride};
        if (accumulate)
#pragma unroll 1
            for (int row = spread.top; row < rows.count; row += spread.step)
                prefetch(to[row]);
        float biases[OCTET];
        read_bias(bias, expert, columns.begin + column, columns.begin + columns.count, biases);

#pragma unroll 2
        for (int row = spread.top; row < rows.count; row += spread.step) {
            float sums[OCTET];
            read_sums(row, column, sums);
#pragma unroll
            for (int first = 0; first < OCTET; first += N) {
                if (first > 0 && column + first >= columns.count)
                    break;
                float values[N];
                const auto old = accumulate ? Vector<T, N>::load(to[row] + first) : Vector<T, N>{};
#pragma unroll
                for (int i = 0; i < N; i++)
                    values[i] = sums[first + i] + (accumulate ? old[i] : biases[first + i]);
                store_streaming(to[row] + first, Vector<T, N>::of(values).words);
            }
        }
    }

    template <int THREADS>
    DEVICE void by_elements() const {
        const Spread<THREADS, 1> spread(columns.count);
        const int column = spread.column, step = spread.step;
        if (column >= columns.count)
            return;
        const int at = columns.begin + column;
        const float added = bias.data && expert >= 0 ? bias.get(expert, at) : 0.0f;
        out.with_row(rows.begin, [&](auto *top) {
            using T = std::remove_pointer_t<decltype(top)>;
            constexpr int BATCH = 16; /* accesses in flight */
            T *to = top + spread.top * out.stride + at;
#pragma unroll 1
            for (int row = spread.top; row < rows.count; row += BATCH * step) {
                float values[BATCH];
                T *places[BATCH];
#pragma unroll
                for (int i = 0; i < BATCH; i++, to += step * out.stride) {
                    values[i] = *sum_at((row + i * step) & (TILE - 1), column) + added;
                    places[i] = to;
                }
                if (accumulate) {
                    T old[BATCH];
#pragma unroll
                    for (int i = 0; i < BATCH; i++)
                        old[i] = *(row + i * step < rows.count ? places[i] : places[0]);
#pragma unroll
                    for (int i = 0; i < BATCH; i++)
                        values[i] += to_float(old[i]);
                }
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    const T value = from_float<T>(values[i]);
                    if (row + i * step < rows.count)
                        *places[i] = value;
                }
            }
        });
    }
};

#endif

/* Writes a tile's sums to rows of any alignment. */
#ifndef MOE_PORTABLE_PRODUCTS_WRITE_SUMS_CUH
#define MOE_PORTABLE_PRODUCTS_WRITE_SUMS_CUH

#include "matrix.h"
#include "tile.cuh"

/* out = the sums, or out += them, N at a time. A thread keeps to COUNT places in a row, and so has
 * little to work out for each. */
template <int THREADS, int N, int COUNT, bool ACCUMULATE, class T>
DEVICE void write_columns(Rows<T> out, int rows, int columns, RowLanes lanes) {
    const int column = lanes.own * N, step = lanes.step<THREADS>();
    T *to = out[lanes.top] + column;
    SumsColumn<N> sums[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sums[i] = {lanes.top, column + i * WARP};
#pragma unroll 2
    for (int turn = 0; turn < lanes.turns<THREADS>(rows); turn++, to += step * out.stride) {
        float values[COUNT][N];
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[i].read(turn * step, values[i]);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (column + i * WARP >= columns)
                continue;
            if constexpr (ACCUMULATE) {
                const auto old = Vector<T, N>::load(to + i * WARP);
#pragma unroll
                for (int j = 0; j < N; j++)
                    values[i][j] += old[j];
            }
            Vector<T, N>::of(values[i]).stream(to + i * WARP);
        }
    }
}

/* `out` is the tile's corner. Unaligned rows go by single elements, which was measured to be
 * faster than shifting them into vectors. */
template <int THREADS, bool ACCUMULATE, class T>
DEVICE void write_sums(Rows<T> out, int rows, int columns) {
    constexpr int N = VECTOR_LENGTH<T>;
    if constexpr (ACCUMULATE) {
        constexpr int LINE = 64 / sizeof(T), LINES = TILE / LINE;
#pragma unroll 1
        for (int at = threadIdx.x; at < rows * LINES; at += THREADS)
            prefetch(out[at / LINES] + least(at % LINES * LINE, columns - 1));
    }
    const auto corner = uint32_t(reinterpret_cast<uintptr_t>(out.data) / sizeof(T));
    if ((corner | uint32_t(out.stride) | columns) % N == 0)
        return write_columns<THREADS, N, 1, ACCUMULATE>(out, rows, columns, RowLanes(columns / N));
    if (columns > HALF_TILE)
        return write_columns<THREADS, 1, TILE / WARP, ACCUMULATE>(out, rows, columns,
                                                                  RowLanes(WARP));
    write_columns<THREADS, 1, HALF_TILE / WARP, ACCUMULATE>(out, rows, columns,
                                                            RowLanes(least(columns, WARP)));
}

/* Likewise to a matrix of T or of f32. */
template <int THREADS, class T, bool ACCUMULATE = false>
DEVICE void write_sums_as(const AnyFloats &out, Range rows, Range columns) {
    const auto write = [&](auto *data) {
        using Out = std::remove_pointer_t<decltype(data)>;
        const Rows<Out> corner = {data + rows.begin * out.stride + columns.begin, out.stride};
        write_sums<THREADS, ACCUMULATE>(corner, rows.count, columns.count);
    };
    if (sizeof(T) == sizeof(float) || out.dtype != MOE_F32)
        write(static_cast<T *>(out.data));
    else
        write(static_cast<float *>(out.data));
}

/* Zeroes one of `shares` equal parts of a matrix's rows, as one row if they have no gaps. */
template <int THREADS>
DEVICE void write_zeros(const AnyFloats &out, int rows, int columns, int share, int shares) {
    constexpr int N = VECTOR_LENGTH<uint16_t>;
    const int halves = out.dtype == MOE_F32 ? 2 : 1;
    const Range own = piece_of(rows, int(ceil_div(unsigned(rows), unsigned(shares))), share);
    const bool joined = out.stride == columns;
    const int64_t length = int64_t(joined ? own.count : 1) * columns * halves;
    const int lanes = joined ? THREADS : WARP, lane = int(threadIdx.x) % lanes;
    const int lines = joined ? least(own.count, 1) : own.count;
    for (int line = int(threadIdx.x) / lanes; line < lines; line += THREADS / lanes) {
        uint16_t *const to =
            static_cast<uint16_t *>(out.data) + (own.begin + line) * out.stride * halves;
        const int64_t head =
            least<int64_t>(-(reinterpret_cast<uintptr_t>(to) / 2) % (SECTOR_BYTES / 2), length);
        const int64_t tail = head + (length - head) / N * N;
        for (int64_t at = head + lane * N; at < tail; at += lanes * N)
            store_streaming(to + at, uint4{});
        if (lane < head)
            to[lane] = 0;
        if (tail + lane < length)
            to[tail + lane] = 0;
    }
}

#endif

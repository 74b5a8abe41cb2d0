/* Writes a tile's results to rows of any alignment, in whole sectors wherever it can. */
#ifndef MOE_PORTABLE_PRODUCTS_WRITE_ROWS_CUH
#define MOE_PORTABLE_PRODUCTS_WRITE_ROWS_CUH

#include "matrix.h"
#include "tile.cuh"

/* `out` is the tile's corner. compute(row, column, aligned, values) gives a vector of results, or
 * one, from a column of the tile on; if `aligned`, a vector's column is a multiple of its length.
 */
template <int THREADS, class T, class Compute>
DEVICE void write_rows(Rows<T> out, int rows, TilePiece piece, Compute compute) {
    constexpr int N = VECTOR_LENGTH<T>, SECTOR = SECTOR_BYTES / sizeof(T);
    const auto corner = uint32_t(reinterpret_cast<uintptr_t>(out.data) / sizeof(T));
    const bool aligned = (corner | uint32_t(out.stride)) % N == 0;
    const int unit = aligned ? N : SECTOR;
    const bool leads = piece.own < piece.columns.count;

    /* The first column from `column` on at which a row's unit starts. */
    const auto boundary = [&](int row, int column) {
        return column + int(-(corner + row * uint32_t(out.stride) + column) & (unit - 1));
    };
    const auto end_of_units = [&](int row) {
        return boundary(row, leads ? piece.own : piece.own - unit + 1);
    };

    const int lanes = (piece.own + (leads ? unit - 1 : 0)) / N;
    if (const int step = lanes ? THREADS / lanes : 0; int(threadIdx.x) < step * lanes) {
#pragma unroll 2
        for (int row = int(threadIdx.x) / lanes; row < rows; row += step) {
            const int column = boundary(row, 0) + int(threadIdx.x) % lanes * N;
            if (column >= end_of_units(row))
                continue;
            float values[N];
            compute(row, column, aligned, values);
            store_streaming(out[row] + column, Vector<T, N>::of(values).words);
        }
    }

    /* A warp writes the end of one row with the start of the next, which may share a sector. */
    const bool has_starts = !aligned && !piece.follows;
    const bool has_ends = !leads && (!aligned || piece.own % N != 0);
    if (!has_starts && !has_ends)
        return;
    const bool at_start = lane_id() >= WARP / 2;
#pragma unroll 2
    for (int next = warp_id(); next <= rows; next += THREADS / WARP) {
        const int row = next - !at_start, first = boundary(row, 0);
        const int column = (at_start ? 0 : most(end_of_units(row), first)) + lane_id() % (WARP / 2);
        if (row >= 0 && row < rows && column < piece.columns.count &&
            (at_start ? has_starts && column < first : has_ends)) {
            float value[1];
            compute(row, column, false, value);
            out[row][column] = from_float<T>(value[0]);
        }
    }
}

/* Likewise in f32, where pieces do not overlap. A thread keeps to one column, and so has little to
 * work out for each row. */
template <int THREADS, class Compute>
DEVICE void write_rows(Rows<float> out, int rows, TilePiece piece, Compute compute) {
    constexpr int N = VECTOR_LENGTH<float>, SECTOR = SECTOR_BYTES / sizeof(float);
    const auto corner = uint32_t(reinterpret_cast<uintptr_t>(out.data) / sizeof(float));
    if ((corner | uint32_t(out.stride) | piece.own) % N == 0) {
        const int shift = 32 - __clz(piece.own / N - 1);
        const int top = threadIdx.x >> shift, column = (threadIdx.x & ((1 << shift) - 1)) * N;
        const int step = (THREADS / 4 >> shift) * 4; /* such rows' sums are permuted alike */
        const int count = ((rows - top + step - 1) << shift) / THREADS;
        float *to = out[top] + column;
#pragma unroll 4
        for (int i = 0; i < (column < piece.own ? count : 0); i++, to += step * out.stride) {
            float values[N];
            compute(top + i * step, column, true, values);
            Vector<float, N>::of(values).stream(to);
        }
        return;
    }

    /* A warp takes one line of the rows that start alike in their sectors. The lanes that the first
     * line has before a row's start go round to its end. */
    const int lines = ceil_div(piece.own, WARP);
#pragma unroll 1
    for (int job = warp_id(); job < lines * SECTOR; job += THREADS / WARP) {
        const int top = job % SECTOR, early = (corner + top * uint32_t(out.stride)) % SECTOR;
        int column = job / SECTOR * WARP + lane_id() - early;
        column += column < 0 ? lines * WARP : 0;
        const int count = column < piece.own ? (rows - top + SECTOR - 1) / SECTOR : 0;
        float *to = out[top] + column;
#pragma unroll 4
        for (int i = 0; i < count; i++, to += SECTOR * out.stride) {
            float value[1];
            compute(top + i * SECTOR, column, false, value);
            *to = value[0];
        }
    }
}

/* The plain result: out = the sums from column `first` on, or out += those. */
template <int THREADS, class T>
DEVICE void write_sums(Rows<T> out, int rows, TilePiece piece, int first = 0,
                       bool accumulate = false) {
    if (accumulate) {
        constexpr int LINE = 64 / sizeof(T), LINES = TILE / LINE;
#pragma unroll 1
        for (int at = threadIdx.x; at < rows * LINES; at += THREADS)
            prefetch(out[at / LINES] + least(at % LINES * LINE, piece.columns.count - 1));
    }
    write_rows<THREADS>(out, rows, piece, [&](int row, int column, bool aligned, auto &values) {
        constexpr int N = sizeof values / sizeof(float);
        read_sums(row, first + column, aligned, values);
        if (accumulate) {
            const auto old = Vector<T, N>::load(out[row] + column);
#pragma unroll
            for (int i = 0; i < N; i++)
                values[i] += old[i];
        }
    });
}

/* Likewise to a matrix of T or of f32. */
template <int THREADS, class T>
DEVICE void write_sums_as(const AnyFloats &out, Range rows, TilePiece piece, bool accumulate) {
    const auto write = [&](auto *data) {
        using Out = std::remove_pointer_t<decltype(data)>;
        const Rows<Out> corner = {data + rows.begin * out.stride + piece.columns.begin, out.stride};
        write_sums<THREADS>(corner, rows.count, piece, 0, accumulate);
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

/* The N outputs of a tile's row that one thread takes, in the epilogues that have an activation: an
 * aligned vector of them, or at any alignment, single ones. */
#ifndef MOE_PORTABLE_PRODUCTS_GATE_SHARES_CUH
#define MOE_PORTABLE_PRODUCTS_GATE_SHARES_CUH

#include "../gates.cuh"
#include "matrix.h"
#include "tile.cuh"

/* Both are made from (the gate layout, I, the tile's outputs). They take whole rows of h and a,
 * and find sums by how far they lie below the thread's first. */

template <class T>
struct VectorShare {
    static constexpr int N = VECTOR_LENGTH<T>;
    using Inputs = typename GateLayout<T, N>::Vectors;

    GateLayout<T, N> layout;
    RowLanes lanes;
    bool exists;
    int count, in_tile, column, in_h;

    DEVICE VectorShare(int32_t gate_layout, int width, Range outputs)
        : layout(gate_layout, width), lanes(outputs.count / N),
          exists(lanes.own * N < outputs.count), count(outputs.count), in_tile(lanes.own * N),
          column(outputs.begin + in_tile), in_h(column << layout.interleaved) {}

    DEVICE bool has(int) const { return true; }
    DEVICE static int first_sum(int lane) { return lane * N; }
    DEVICE int busy_lanes() const { return count / N; }

    DEVICE Inputs read(const T *h) const { return layout.load(h + in_h); }
    DEVICE Gates<N> gates_of(const Inputs &h) const { return layout.gates_of(h); }
    DEVICE void write_h(T *to, const Gates<N> &gates) const { layout.store(to + in_h, gates); }

    DEVICE void write_a(T *to, const float (&a)[N]) const {
        Vector<T, N>::of(a).store(to + column);
    }

    /* Where the tile's sums are one for each output. */
    DEVICE void read_sums(int down, float (&sums)[N]) const {
        SumsColumn<N>(lanes.top, in_tile).read(down, sums);
    }

    /* Where they are h: interleaved, or with the ups in the tile's second half. */
    DEVICE Inputs round_sums(int down) const {
        const int first = in_tile << layout.interleaved;
        float one[N], other[N];
        SumsColumn<N>(lanes.top, first).read(down, one);
#pragma unroll
        for (float &up : other)
            up = 1.0f;
        if (layout.gated)
            SumsColumn<N>(lanes.top, first + (layout.interleaved ? N : HALF_TILE))
                .read(down, other);
        return {Vector<T, N>::of(one), Vector<T, N>::of(other)};
    }

    DEVICE void write_h(T *to, const Inputs &h) const {
        h.one.stream(to + in_h);
        if (layout.gated)
            h.other.stream(to + in_h + layout.to_other);
    }
};

/* The lanes of a row take its outputs by turns. Working out addresses is much of the time, so a row
 * takes one of its own, and each element one instruction more. */
template <class T>
struct SinglesShare {
    static constexpr int N = TILE / WARP;
    struct Inputs {
        T g[N], u[N];
    };

    uint32_t each, to_up; /* h's columns from one gate to the next, and to its up if there is one */
    Range outputs;
    RowLanes lanes;
    bool exists;

    DEVICE SinglesShare(int32_t layout, int width, Range outputs)
        : each(layout == MOE_GATE_INTERLEAVED ? 2 : 1),
          to_up(layout == MOE_GATE_CONCATENATED ? width : each - 1), outputs(outputs),
          lanes(ceil_div(outputs.count, N)), exists(has(0)) {}

    DEVICE int in_tile(int i) const { return lanes.own + (i << lanes.shift); }
    DEVICE bool has(int i) const { return in_tile(i) < outputs.count; }
    DEVICE static int first_sum(int lane) { return lane; }
    DEVICE int busy_lanes() const { return least(outputs.count, 1 << lanes.shift); }

    /* Calls body(i, that output's element) in a row whose outputs lie `pitch` elements apart. */
    template <class Body>
    DEVICE void for_each(const T *row, uint32_t pitch, Body body) const {
        const char *first = settled(
            reinterpret_cast<const char *>(row + uint32_t(outputs.begin + lanes.own) * pitch));
        const uint32_t apart = settled(pitch * uint32_t(sizeof(T)) << lanes.shift);
#pragma unroll
        for (int i = 0; i < N; i++) {
            T *const element = (T *)(first + uint64_t(apart) * i);
            if (has(i))
                body(i, *element);
        }
    }

    DEVICE Inputs read(const T *h) const {
        Inputs inputs = {};
        for_each(h, each, [&](int i, T &gate) { inputs.g[i] = gate; });
        for_each(h + to_up, each, [&](int i, T &up) { inputs.u[i] = up; });
        return inputs;
    }

    DEVICE Gates<N> gates_of(const Inputs &h) const {
        Gates<N> gates;
#pragma unroll
        for (int i = 0; i < N; i++)
            gates.g[i] = to_float(h.g[i]), gates.u[i] = to_up ? to_float(h.u[i]) : 1.0f;
        return gates;
    }

    DEVICE void write_h(T *to, const Inputs &h) const {
        for_each(to, each, [&](int i, T &gate) { gate = h.g[i]; });
        if (to_up)
            for_each(to + to_up, each, [&](int i, T &up) { up = h.u[i]; });
    }

    DEVICE void write_h(T *to, const Gates<N> &gates) const {
        Inputs h;
#pragma unroll
        for (int i = 0; i < N; i++)
            h.g[i] = from_float<T>(gates.g[i]), h.u[i] = from_float<T>(gates.u[i]);
        write_h(to, h);
    }

    DEVICE void write_a(T *to, const float (&a)[N]) const {
        T rounded[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            rounded[i] = from_float<T>(a[i]);
        for_each(to, 1, [&](int i, T &element) { element = rounded[i]; });
    }

    DEVICE void read_sums(int down, float (&values)[N]) const {
#pragma unroll
        for (int i = 0; i < N; i++)
            SumsColumn<1>(lanes.top, in_tile(i)).read(down, values + i);
    }

    DEVICE Inputs round_sums(int down) const {
        const int up_in_tile = each > 1 ? 1 : to_up ? HALF_TILE : 0;
        Inputs h;
#pragma unroll
        for (int i = 0; i < N; i++) {
            float g, u;
            SumsColumn<1>(lanes.top, each * in_tile(i)).read(down, &g);
            SumsColumn<1>(lanes.top, each * in_tile(i) + up_in_tile).read(down, &u);
            h.g[i] = from_float<T>(g), h.u[i] = from_float<T>(u);
        }
        return h;
    }
};

/* Whether an epilogue would write so many single 16-bit elements of a matrix like this one, that a
 * launch is worth a kernel whose blocks do nothing else. */
inline bool many_singles(const moe_tensor &matrix) {
    return matrix.dtype != MOE_F32 && moe_elements(&matrix) > 1 << 19;
}

/* A matrix's row of T. */
template <class T>
DEVICE T *row_of(const AnyFloats &matrix, int row) {
    return static_cast<T *>(matrix.data) + row * matrix.stride;
}

#endif

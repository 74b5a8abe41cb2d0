/* The gate and up values of N consecutive columns, and how they lie in a row of h or of its
 * gradient: in two vectors, or one without a gate. */
#ifndef MOE_PORTABLE_GATES_CUH
#define MOE_PORTABLE_GATES_CUH

#include "elements.cuh"

template <int N>
struct Gates {
    float g[N], u[N];
};

template <class T, int N>
struct GateLayout {
    struct Vectors {
        Vector<T, N> one, other;
    };

    bool gated, interleaved;
    int length;   /* of h's elements, from one N columns to the next */
    int to_other; /* likewise from the first vector to the second */

    /* `width` is I. */
    DEVICE GateLayout(int32_t layout, int width)
        : gated(layout != MOE_GATE_NONE), interleaved(layout == MOE_GATE_INTERLEAVED),
          length(interleaved ? 2 * N : N), to_other(interleaved ? N : width) {}

    /* Without a gate u is 1. */
    DEVICE Vectors load(const T *from) const {
        float ones[N];
#pragma unroll
        for (float &each : ones)
            each = 1.0f;
        return {Vector<T, N>::load(from),
                gated ? Vector<T, N>::load(from + to_other) : Vector<T, N>::of(ones)};
    }

    DEVICE Gates<N> gates_of(const Vectors &h) const {
        const auto both = [&](int i) { return i < N ? h.one[i] : h.other[i - N]; };
        Gates<N> gates;
#pragma unroll
        for (int j = 0; j < N; j++) {
            gates.g[j] = interleaved ? both(2 * j) : h.one[j];
            gates.u[j] = interleaved ? both(2 * j + 1) : h.other[j];
        }
        return gates;
    }

    DEVICE void store(T *to, const Gates<N> &gates) const {
        const auto both = [&](int i) { return i % 2 ? gates.u[i / 2] : gates.g[i / 2]; };
        float one[N], other[N];
#pragma unroll
        for (int j = 0; j < N; j++) {
            one[j] = interleaved ? both(j) : gates.g[j];
            other[j] = interleaved ? both(N + j) : gates.u[j];
        }
        Vector<T, N>::of(one).store(to);
        if (gated)
            Vector<T, N>::of(other).store(to + to_other);
    }
};

#endif

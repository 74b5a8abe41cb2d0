/* Where the gate and up values of N consecutive columns lie in a row of h, or of its gradient. They
 * fill two vectors, or one without a gate. */
#ifndef MOE_PORTABLE_GATES_CUH
#define MOE_PORTABLE_GATES_CUH

#include "patches.cuh"

template <int N>
struct Gates {
    float g[N], u[N];
};

template <class T, int N>
struct GateRows {
    bool gated, interleaved;
    int length; /* of h's elements, from one spot to the next */
    PatchRows<T> first, second;

    /* `width` is I. */
    DEVICE GateRows(Rows<T> h, const Patch &patch, int32_t layout, int width)
        : gated(layout != MOE_GATE_NONE), interleaved(layout == MOE_GATE_INTERLEAVED),
          length(interleaved ? 2 * N : N),
          first(patch.rows_of(h, length)), second{first.first + (interleaved ? N : width),
                                                  first.stride} {}

    /* Without a gate u is 1. */
    DEVICE Gates<N> load(Spot spot) const {
        const uint32_t element = spot.column * length;
        const auto one = Vector<T, N>::load(first.at(spot.row, element));
        float ones[N];
#pragma unroll
        for (float &each : ones)
            each = 1.0f;
        const auto other =
            gated ? Vector<T, N>::load(second.at(spot.row, element)) : Vector<T, N>::of(ones);
        Gates<N> gates;
#pragma unroll
        for (int j = 0; j < N; j++) {
            const auto both = [&](int i) { return i < N ? one[i] : other[i - N]; };
            gates.g[j] = interleaved ? both(2 * j) : one[j];
            gates.u[j] = interleaved ? both(2 * j + 1) : other[j];
        }
        return gates;
    }

    DEVICE void store(Spot spot, const Gates<N> &gates) const {
        float one[N], other[N];
#pragma unroll
        for (int j = 0; j < N; j++) {
            const auto both = [&](int i) { return i % 2 ? gates.u[i / 2] : gates.g[i / 2]; };
            one[j] = interleaved ? both(j) : gates.g[j];
            other[j] = interleaved ? both(N + j) : gates.u[j];
        }
        const uint32_t element = spot.column * length;
        Vector<T, N>::of(one).store(first.at(spot.row, element));
        if (gated)
            Vector<T, N>::of(other).store(second.at(spot.row, element));
    }
};

#endif

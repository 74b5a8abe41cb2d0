/* Where the gate and up values of N consecutive columns lie in a row of h, or of its gradient. */
#ifndef MOE_PORTABLE_GATES_CUH
#define MOE_PORTABLE_GATES_CUH

#include "elements.cuh"

struct GateLayout {
    int32_t kind; /* a moe_gate_layout */
    int width;    /* I */

    /* They fill two vectors, or one without a gate. */
    DEVICE int64_t first(int64_t column) const {
        return kind == MOE_GATE_INTERLEAVED ? 2 * column : column;
    }
    DEVICE int to_second(int length) const { return kind == MOE_GATE_INTERLEAVED ? length : width; }
};

template <class T, int N>
struct Gates {
    float g[N], u[N];

    /* Without a gate u is 1. */
    DEVICE static Gates load(const T *row, int64_t column, GateLayout layout) {
        const T *at = row + layout.first(column);
        const bool gated = layout.kind != MOE_GATE_NONE;
        const auto first = Vector<T, N>::load(at);
        const auto second = Vector<T, N>::load(gated ? at + layout.to_second(N) : at);
        Gates gates;
#pragma unroll
        for (int j = 0; j < N; j++) {
            const auto both = [&](int i) { return i < N ? first[i] : second[i - N]; };
            const bool interleaved = layout.kind == MOE_GATE_INTERLEAVED;
            gates.g[j] = interleaved ? both(2 * j) : first[j];
            gates.u[j] = interleaved ? both(2 * j + 1) : gated ? second[j] : 1.0f;
        }
        return gates;
    }

    DEVICE void store(T *row, int64_t column, GateLayout layout) const {
        float first[N], second[N];
#pragma unroll
        for (int j = 0; j < N; j++) {
            const auto both = [&](int i) { return i % 2 ? u[i / 2] : g[i / 2]; };
            const bool interleaved = layout.kind == MOE_GATE_INTERLEAVED;
            first[j] = interleaved ? both(j) : g[j];
            second[j] = interleaved ? both(N + j) : u[j];
        }
        T *at = row + layout.first(column);
        Vector<T, N>::of(first).store(at);
        if (layout.kind != MOE_GATE_NONE)
            Vector<T, N>::of(second).store(at + layout.to_second(N));
    }
};

#endif

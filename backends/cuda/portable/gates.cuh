/* The N outputs of a row that one thread takes of an activation, and how they lie in a, in h and in
 * their gradients. They are an aligned vector, or at any alignment, single ones.
 *
 * Both kinds take whole rows. Without a gate, u is 1. */
#ifndef MOE_PORTABLE_GATES_CUH
#define MOE_PORTABLE_GATES_CUH

#include "elements.cuh"
#include "matrix.h"

template <int N>
struct Gates {
    float g[N], u[N];
};

template <class T>
struct VectorOutputs {
    static constexpr int N = VECTOR_LENGTH<T>;

    using Elements = Vector<T, N>;

    /* Their part of h: two vectors, or one without a gate. */
    struct Inputs {
        Vector<T, N> one, other;
    };

    bool gated, interleaved;
    int column, in_h;
    int to_other; /* from the first vector of h to the second */

    /* `width` is I. */
    DEVICE VectorOutputs(int32_t layout, int width, int column)
        : gated(layout != MOE_GATE_NONE), interleaved(layout == MOE_GATE_INTERLEAVED),
          column(column), in_h(column << interleaved), to_other(interleaved ? N : width) {}

    /* Where ceil(I / N) threads take a row. */
    DEVICE static VectorOutputs of_row(int32_t layout, int width, int thread) {
        return {layout, width, thread * N};
    }

    DEVICE bool has(int) const { return true; }

    DEVICE Inputs read_h(const T *from) const {
        float ones[N];
#pragma unroll
        for (float &each : ones)
            each = 1.0f;
        return {Vector<T, N>::load(from + in_h),
                gated ? Vector<T, N>::load(from + in_h + to_other) : Vector<T, N>::of(ones)};
    }

    DEVICE Gates<N> gates_of(const Inputs &h) const {
        const auto both = [&](int i) { return i < N ? h.one[i] : h.other[i - N]; };
        Gates<N> gates;
#pragma unroll
        for (int j = 0; j < N; j++) {
            gates.g[j] = interleaved ? both(2 * j) : h.one[j];
            gates.u[j] = interleaved ? both(2 * j + 1) : h.other[j];
        }
        return gates;
    }

    DEVICE void write_h(T *to, const Gates<N> &gates) const {
        const auto both = [&](int i) { return i % 2 ? gates.u[i / 2] : gates.g[i / 2]; };
        float one[N], other[N];
#pragma unroll
        for (int j = 0; j < N; j++) {
            one[j] = interleaved ? both(j) : gates.g[j];
            other[j] = interleaved ? both(N + j) : gates.u[j];
        }
        Vector<T, N>::of(one).store(to + in_h);
        if (gated)
            Vector<T, N>::of(other).store(to + in_h + to_other);
    }

    DEVICE Elements read_a(const T *from) const { return Vector<T, N>::load(from + column); }

    DEVICE void write_a(T *to, const float (&a)[N]) const {
        Vector<T, N>::of(a).store(to + column);
    }
};

/* The threads of a row take its outputs by turns; one that has none must not read or write. Working
 * out addresses is much of the time, so a row takes one of its own, and each element one
 * instruction more. */
template <class T, int COUNT>
struct SingleOutputs {
    static constexpr int N = COUNT;

    struct Elements {
        T each[N];

        DEVICE float operator[](int i) const { return to_float(each[i]); }

        DEVICE static Elements of(const float (&values)[N]) {
            Elements rounded;
#pragma unroll
            for (int i = 0; i < N; i++)
                rounded.each[i] = from_float<T>(values[i]);
            return rounded;
        }
    };

    struct Inputs {
        Elements g, u;
    };

    uint32_t pitch;   /* h's columns from one gate to the next */
    uint32_t to_up;   /* and to its up, if there is one */
    int begin, count; /* the outputs that the threads share */
    int own, threads;

    DEVICE SingleOutputs(int32_t layout, int width, int begin, int count, int own, int threads)
        : pitch(layout == MOE_GATE_INTERLEAVED ? 2 : 1),
          to_up(layout == MOE_GATE_CONCATENATED ? width : pitch - 1), begin(begin), count(count),
          own(own), threads(threads) {}

    DEVICE static SingleOutputs of_row(int32_t layout, int width, int thread) {
        return {layout, width, 0, width, thread, int(ceil_div(unsigned(width), N))};
    }

    DEVICE uint32_t number(int i) const { return own + i * uint32_t(threads); }
    DEVICE bool has(int i) const { return number(i) < uint32_t(count); }

    DEVICE Inputs read_h(const T *from) const {
        return {read(from, pitch), read(from + to_up, pitch)};
    }

    DEVICE Gates<N> gates_of(const Inputs &h) const {
        Gates<N> gates;
#pragma unroll
        for (int i = 0; i < N; i++)
            gates.g[i] = h.g[i], gates.u[i] = to_up ? h.u[i] : 1.0f;
        return gates;
    }

    DEVICE void write_h(T *to, const Inputs &h) const {
        write(to, pitch, h.g);
        if (to_up)
            write(to + to_up, pitch, h.u);
    }

    DEVICE void write_h(T *to, const Gates<N> &gates) const {
        write_h(to, Inputs{Elements::of(gates.g), Elements::of(gates.u)});
    }

    DEVICE Elements read_a(const T *from) const { return read(from, 1); }
    DEVICE void write_a(T *to, const float (&a)[N]) const { write(to, 1, Elements::of(a)); }

  private:
    /* Calls body(i, that output's element) in a row whose outputs lie `apart`. */
    template <class Body>
    DEVICE void for_each(const T *row, uint32_t apart, Body body) const {
        const char *first =
            settled(reinterpret_cast<const char *>(row + uint32_t(begin + own) * apart));
        const uint32_t bytes = settled(apart * uint32_t(sizeof(T)) * threads);
#pragma unroll
        for (int i = 0; i < N; i++) {
            T *const element = (T *)(first + uint64_t(bytes) * i);
            if (i == 0 || has(i))
                body(i, *element);
        }
    }

    DEVICE Elements read(const T *row, uint32_t apart) const {
        Elements found = {};
        for_each(row, apart, [&](int i, T &element) { found.each[i] = element; });
        return found;
    }

    DEVICE void write(T *row, uint32_t apart, const Elements &given) const {
        for_each(row, apart, [&](int i, T &element) { element = given.each[i]; });
    }
};

/* For a kernel that run_in_vectors gives vectors of LENGTH, and that else takes so many SINGLES. */
template <class T, int LENGTH, int SINGLES>
using OutputsFor = std::conditional_t<LENGTH == 1, SingleOutputs<T, SINGLES>, VectorOutputs<T>>;

#endif

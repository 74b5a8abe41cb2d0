/* Reading and writing elements of any dtype, alone or 16 bytes at a time, and checking indices. */
#ifndef MOE_PORTABLE_ELEMENTS_CUH
#define MOE_PORTABLE_ELEMENTS_CUH

#include <type_traits>

#include "launch.cuh"

DEVICE float to_float(float value) { return value; }

template <class T>
DEVICE T from_float(float value) {
    if constexpr (sizeof(T) == sizeof(float))
        return value;
    else
        return T{uint16_t(pack_pair<T>(value, 0.0f))};
}

/* The inverse of pack_pair. */
template <class T>
DEVICE float2 unpack_pair(uint32_t pair) {
    return make_float2(to_float(T{uint16_t(pair)}), to_float(T{uint16_t(pair >> 16)}));
}

/* The least that memory reads or writes. */
constexpr int SECTOR_BYTES = 32;

/* The widest access, and the elements in it. */
constexpr int VECTOR_BYTES = 16;
template <class T>
constexpr int VECTOR_LENGTH = VECTOR_BYTES / sizeof(T);

/* N consecutive elements that move in one access: one element, or VECTOR_LENGTH aligned ones. */
template <class T, int N>
struct Vector {
    uint4 words;

    DEVICE static Vector load(const T *from) { return {*reinterpret_cast<const uint4 *>(from)}; }
    DEVICE static Vector load_once(const T *from) {
        return {load_streaming(reinterpret_cast<const uint4 *>(from))};
    }
    DEVICE void store(T *to) const { *reinterpret_cast<uint4 *>(to) = words; }
    DEVICE void stream(T *to) const { store_streaming(reinterpret_cast<uint4 *>(to), words); }

    DEVICE static Vector of(const float (&v)[N]) {
        if constexpr (N == 4)
            return {make_uint4(__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]),
                               __float_as_uint(v[3]))};
        else
            return {make_uint4(pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]),
                               pack_pair<T>(v[4], v[5]), pack_pair<T>(v[6], v[7]))};
    }

    /* For an `i` that is known when compiling. */
    DEVICE float operator[](int i) const {
        const uint32_t word[4] = {words.x, words.y, words.z, words.w};
        if constexpr (N == 4)
            return __uint_as_float(word[i]);
        else
            return to_float(T{uint16_t(word[i / 2] >> i % 2 * 16)});
    }
};

template <class T>
struct Vector<T, 1> {
    T element;

    DEVICE static Vector load(const T *from) { return {*from}; }
    DEVICE void store(T *to) const { *to = element; }
    DEVICE void stream(T *to) const { store(to); }
    DEVICE static Vector of(const float (&v)[1]) { return {from_float<T>(v[0])}; }
    DEVICE float operator[](int) const { return to_float(element); }
};

/* The rows of a matrix; `data` is null if it is absent. */
template <class T>
struct Rows {
    T *data;
    int64_t stride;

    DEVICE T *operator[](int64_t row) const { return data + row * stride; }
    DEVICE Rows from(int64_t row) const { return {(*this)[row], stride}; }
};

template <class T>
Rows<T> rows_of(const moe_tensor &tensor) {
    return {data_of<T>(tensor), tensor.stride[0]};
}

/* Loads N / RUN runs of RUN elements, 1 or an aligned 4, from runs.first on and runs.step apart.
 * Those that it does not have are filled with `absent`. */
template <int RUN, int N, class T, class Runs>
DEVICE void get_runs(const T *row, Runs runs, float absent, float (&values)[N]) {
    const T *at = row + runs.first;
#pragma unroll
    for (int i = 0; i < N; i += RUN, at += runs.step) {
        const bool has = runs.has(i / RUN);
        if constexpr (RUN == 1) {
            values[i] = to_float(has ? *at : from_float<T>(absent));
        } else {
            float4 run = make_float4(absent, absent, absent, absent);
            if constexpr (sizeof(T) == sizeof(float)) {
                run = has ? *reinterpret_cast<const float4 *>(at) : run;
            } else {
                const uint32_t filler = pack_pair<T>(absent, absent);
                const uint2 pairs =
                    has ? *reinterpret_cast<const uint2 *>(at) : make_uint2(filler, filler);
                const float2 low = unpack_pair<T>(pairs.x), high = unpack_pair<T>(pairs.y);
                run = make_float4(low.x, low.y, high.x, high.y);
            }
            values[i] = run.x;
            values[i + 1] = run.y;
            values[i + 2] = run.z;
            values[i + 3] = run.w;
        }
    }
}

/* The reverse. */
template <int RUN, int N, class T, class Runs>
DEVICE void set_runs(T *row, Runs runs, const float (&values)[N]) {
    T *at = row + runs.first;
#pragma unroll
    for (int i = 0; i < N; i += RUN, at += runs.step) {
        const float *v = values + i;
        if (!runs.has(i / RUN))
            continue;
        if constexpr (RUN == 1)
            *at = from_float<T>(v[0]);
        else if constexpr (sizeof(T) == sizeof(float))
            *reinterpret_cast<float4 *>(at) = make_float4(v[0], v[1], v[2], v[3]);
        else
            *reinterpret_cast<uint2 *>(at) =
                make_uint2(pack_pair<T>(v[0], v[1]), pack_pair<T>(v[2], v[3]));
    }
}

/* A matrix whose float dtype is known only at run time. */
struct AnyFloats {
    void *data;
    int64_t stride;
    int32_t dtype;

    /* Calls body(a typed pointer to the row), so that no branch comes between its accesses. */
    template <class Body>
    DEVICE void with_row(int64_t row, Body body) const {
        if (dtype == MOE_F32)
            body(static_cast<float *>(data) + row * stride);
        else if (dtype == MOE_BF16)
            body(static_cast<bf16 *>(data) + row * stride);
        else
            body(static_cast<f16 *>(data) + row * stride);
    }

    template <int RUN, int N, class Runs>
    DEVICE void get_runs(int64_t row, Runs runs, float absent, float (&values)[N]) const {
        with_row(row, [&](auto *typed) { ::get_runs<RUN>(typed, runs, absent, values); });
    }

    template <int RUN, int N, class Runs>
    DEVICE void set_runs(int64_t row, Runs runs, const float (&values)[N]) const {
        with_row(row, [&](auto *typed) { ::set_runs<RUN>(typed, runs, values); });
    }

    DEVICE float get(int64_t row, int column) const {
        const int64_t at = row * stride + column;
        if (dtype == MOE_F32)
            return static_cast<const float *>(data)[at];
        const uint16_t bits = static_cast<const uint16_t *>(data)[at];
        return dtype == MOE_F16 ? to_float(f16{bits}) : to_float(bf16{bits});
    }

    DEVICE void set(int64_t row, int column, float value) const {
        const int64_t at = row * stride + column;
        if (dtype == MOE_F32)
            static_cast<float *>(data)[at] = value;
        else
            static_cast<uint16_t *>(data)[at] =
                dtype == MOE_F16 ? from_float<f16>(value).bits : from_float<bf16>(value).bits;
    }
};

inline AnyFloats floats_of(const moe_tensor &tensor) {
    return {data_of(tensor), tensor.stride[0], tensor.dtype};
}

/* A contiguous tensor of i32 or i64. */
struct AnyInts {
    void *data;
    bool wide;

    DEVICE int64_t get(int64_t at) const {
        return wide ? static_cast<const int64_t *>(data)[at]
                    : static_cast<const int32_t *>(data)[at];
    }

    /* With the width known throughout, nothing comes between the loads. */
    template <int N, class Place>
    DEVICE void get_all(int64_t (&values)[N], Place place) const {
        const auto load = [&](const auto *typed) {
#pragma unroll
            for (int i = 0; i < N; i++)
                values[i] = typed[place(i)];
        };
        if (wide)
            load(static_cast<const int64_t *>(data));
        else
            load(static_cast<const int32_t *>(data));
    }

    DEVICE void set(int64_t at, int32_t value) const {
        if (wide)
            static_cast<int64_t *>(data)[at] = value;
        else
            static_cast<int32_t *>(data)[at] = value;
    }
};

inline AnyInts ints_of(const moe_tensor &tensor) {
    return {data_of(tensor), tensor.dtype == MOE_I64};
}

/* How many of 0..count-1 pass a test that, once failed, stays failed: a binary search. */
template <class Test>
DEVICE int count_while(int count, Test passes) {
    int low = 0;
    while (low < count) {
        const int middle = low + (count - low) / 2;
        if (passes(middle))
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

DEVICE void raise_fault(uint32_t *fault) { *static_cast<volatile uint32_t *>(fault) = 1; }

/* An entry of a map: itself if it is below `count`, or else -1. Only -1 does so with no fault. */
template <class Int>
DEVICE int checked_index(Int index, int count, uint32_t *fault) {
    using Unsigned = std::make_unsigned_t<Int>;
    if (Unsigned(index) + 1 > Unsigned(count))
        raise_fault(fault);
    return Unsigned(index) < Unsigned(count) ? int(index) : -1;
}

/* Likewise for an expert's id, where E also means "none". */
DEVICE int checked_id(int64_t id, int experts, uint32_t *fault) {
    const int expert = checked_index(id, experts + 1, fault);
    return expert == experts ? -1 : expert;
}

#endif

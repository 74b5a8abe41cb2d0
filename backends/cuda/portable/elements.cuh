/* Reading and writing elements of any dtype, alone or 16 bytes at a time, and checking indices. */
#ifndef MOE_PORTABLE_ELEMENTS_CUH
#define MOE_PORTABLE_ELEMENTS_CUH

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

/* The widest access, and the elements in it. */
constexpr int VECTOR_BYTES = 16;
template <class T>
constexpr int VECTOR_LENGTH = VECTOR_BYTES / sizeof(T);

/* N consecutive elements that move in one access: one element, or VECTOR_LENGTH aligned ones. */
template <class T, int N>
struct Vector {
    uint4 words;

    DEVICE static Vector load(const T *from) { return {*reinterpret_cast<const uint4 *>(from)}; }
    DEVICE void store(T *to) const { *reinterpret_cast<uint4 *>(to) = words; }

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
    DEVICE static Vector of(const float (&v)[1]) { return {from_float<T>(v[0])}; }
    DEVICE float operator[](int) const { return to_float(element); }
};

/* The rows of a matrix; `data` is null if it is absent. */
template <class T>
struct Rows {
    T *data;
    int64_t stride;

    DEVICE T *operator[](int64_t row) const { return data + row * stride; }
};

template <class T>
Rows<T> rows_of(const moe_tensor &tensor) {
    return {data_of<T>(tensor), tensor.stride[0]};
}

/* A matrix whose float dtype is known only at run time, for accesses that are few. */
struct AnyFloats {
    void *data;
    int64_t stride;
    int32_t dtype;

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
    if (index >= 0 && index < count)
        return int(index);
    if (index != -1)
        raise_fault(fault);
    return -1;
}

/* Likewise for an expert's id, where E also means "none". */
DEVICE int checked_id(int64_t id, int experts, uint32_t *fault) {
    return id == experts ? -1 : checked_index(id, experts, fault);
}

#endif

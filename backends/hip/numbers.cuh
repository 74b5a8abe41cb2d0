/* Conversions and arithmetic on AMD, as cuda/intrinsics.cuh describes them. */
#ifndef MOE_HIP_NUMBERS_CUH
#define MOE_HIP_NUMBERS_CUH

/* ---- 16-bit floats ---- */

struct f16 {
    uint16_t bits;
};
struct bf16 {
    uint16_t bits;
};

DEVICE float to_float(bf16 value) { return __builtin_bit_cast(float, uint32_t(value.bits) << 16); }
DEVICE float to_float(f16 value) { return float(__builtin_bit_cast(_Float16, value.bits)); }

DEVICE uint32_t rounded_bits(float value, f16) {
    return __builtin_bit_cast(uint16_t, _Float16(value));
}

/* Only CDNA 4 has an instruction for this. */
DEVICE uint32_t rounded_bits(float value, bf16) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
DEVICE uint32_t pack_pair(float low, float high) {
    return rounded_bits(low, T{}) | rounded_bits(high, T{}) << 16;
}

/* ---- Arithmetic ---- */

DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

DEVICE float fast_tanh(float x) {
    constexpr float TWICE_LOG2_E = 2.88539008f;
    return 1.0f - 2.0f * fast_reciprocal(fast_exp2(TWICE_LOG2_E * x) + 1.0f);
}

#endif

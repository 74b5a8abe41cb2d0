/* Where the gates and ups of an octet of outputs lie in a row of h. They make two octets of h, or
 * one without a gate. */
#ifndef MOE_PORTABLE_PRODUCTS_GATE_CUH
#define MOE_PORTABLE_PRODUCTS_GATE_CUH

#include "tile.cuh"

struct GateOctets {
    int32_t layout; /* a moe_gate_layout */

    DEVICE bool gated() const { return layout != MOE_GATE_NONE; }
    DEVICE bool interleaved() const { return layout == MOE_GATE_INTERLEAVED; }

    /* The columns of the two octets, for the outputs from `column` on among `width`. */
    DEVICE int first(int column) const { return interleaved() ? 2 * column : column; }
    DEVICE int second(int column, int width) const {
        return interleaved() ? 2 * column + OCTET : width + column;
    }

    /* The gate and the up of output i, from the two octets. */
    template <class Octet>
    DEVICE float2 pick(const Octet &first, const Octet &second, int i) const {
        const Octet &mixed = i < OCTET / 2 ? first : second;
        if (interleaved())
            return make_float2(mixed[2 * i % OCTET], mixed[2 * i % OCTET + 1]);
        return make_float2(first[i], second[i]);
    }

    /* The reverse: element i of octet `which`, from the gates and ups. */
    DEVICE float place(const float (&g)[OCTET], const float (&u)[OCTET], int which, int i) const {
        return interleaved() ? (i % 2 ? u : g)[(which * OCTET + i) / 2] : (which ? u : g)[i];
    }
};

/* What stands for the ups where there is no gate. */
template <class T>
DEVICE Vector<T, OCTET> ones() {
    return Vector<T, OCTET>::of({1.0f, 1.0f, 1.0f, 1.0f, 1.0f, 1.0f, 1.0f, 1.0f});
}

#endif

/* A weight with a concatenated gate is read in two halves, the gates and the ups. */
#ifndef MOE_PORTABLE_PRODUCTS_HALVES_CUH
#define MOE_PORTABLE_PRODUCTS_HALVES_CUH

#include "../elements.cuh"

inline bool is_paired(const moe_matmul_args &) { return false; }
inline bool is_paired(const moe_matmul_act_args &args) {
    return args.activation.gate_layout == MOE_GATE_CONCATENATED;
}

/* Whether the second half starts on a vector, if the stored rows do. */
inline bool halves_aligned(const moe_tensor &w, bool paired) {
    return !paired || !is_transposed(w) ||
           w.shape[1] / 2 * moe_dtype_bytes(w.dtype) % VECTOR_BYTES == 0;
}

#endif

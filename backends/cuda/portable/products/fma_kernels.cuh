/* The kernels of the f32 products. Their loop reads any alignment, but word by word, which holds up
 * its arithmetic. So an unaligned operand that many tiles read is padded first. */
#ifndef MOE_PORTABLE_PRODUCTS_FMA_KERNELS_CUH
#define MOE_PORTABLE_PRODUCTS_FMA_KERNELS_CUH

#include "column_product.cuh"
#include "fma_tiles.cuh"
#include "padding.cuh"

namespace fused {

/* What a copy costs, in the time lost by each read of a word. */
inline double copy_of(const moe_tensor &tensor) { return 2 * double(moe_elements(&tensor)); }

/* `stored` has contiguous rows, and the tiles read this many of its elements in all. */
inline bool wants_copy(const moe_tensor &stored, double reads) {
    constexpr double LAUNCH = 1.5e6; /* in the same unit */
    return !has_short_stride(stored) || (!in_vectors(stored) && reads > copy_of(stored) + LAUNCH);
}

template <class Args, moe_tensor Args::*X>
void pad_rows(Args &args, Padding &padding) {
    moe_tensor &x = args.*X, &w = args.w;
    const int64_t rows = row_count(x, args.index);
    const bool copies_x = wants_copy(x, reads_of(w.shape[2], rows, w.shape[1], TILE));
    /* A copy of w that is deeper needs one of x too. */
    const bool takes_x = !copies_x && !is_transposed(w) && w.shape[2] % FOUR != 0;
    const double reads = reads_of(w.shape[2], w.shape[1], rows, HEIGHT);
    const bool copies_w = wants_copy(as_stored(w), takes_x ? reads - copy_of(x) : reads);
    if (copies_x || (copies_w && takes_x))
        padding.widen(x);
    if (copies_w)
        padding.widen(w);
}

inline void pad_columns(moe_matmul_wgrad_args &args, Padding &padding) {
    if (moe_elements(&args.dw) == 0)
        return;
    const moe_tensor dw = as_stored(args.dw);
    moe_tensor &left = is_transposed(args.dw) ? args.x : args.g;
    moe_tensor &right = is_transposed(args.dw) ? args.g : args.x;
    const int64_t rows = row_count(args);
    if (wants_copy(left, reads_of(rows, dw.shape[1], dw.shape[2], TILE)))
        padding.widen(left);
    if (wants_copy(right, reads_of(rows, dw.shape[2], dw.shape[1], HEIGHT)))
        padding.widen(right);
}

} // namespace fused

/* X is the argument that the weight multiplies. */
template <class Epilogue, moe_tensor Epilogue::Args::*X>
using FmaRowKernel =
    Padded<RowKernel<FmaLoops, Epilogue, FmaTiles>, fused::pad_rows<typename Epilogue::Args, X>>;

using FmaColumnKernel = Padded<ColumnKernel<FmaLoops, FmaTiles>, fused::pad_columns>;

#endif

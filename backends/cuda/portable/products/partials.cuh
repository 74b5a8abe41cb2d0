/* The second half of a sum that several blocks share. Each has written its part to the scratch, in
 * f32, so that the parts can be added in a fixed order, with no atomics. */
#ifndef MOE_PORTABLE_PRODUCTS_PARTIALS_CUH
#define MOE_PORTABLE_PRODUCTS_PARTIALS_CUH

#include "tile.cuh"

/* Partials are added fastest if their rows are whole quads. */
inline int64_t in_quads(int64_t columns) { return ceil_div(columns, QUAD) * QUAD; }

/* Enqueues out[e] = the sum of the partials of expert e's runs, or out[e] += that. `partials` is
 * aligned to a quad, and holds a matrix for each run, from the kernel just before. They are shaped
 * like those of `out`, but for the `stride` of their rows, which are written whole. An expert with
 * one run is left alone: that kernel delivers it. */
moe_status add_partials(const moe_launch *launch, const float *partials, int stride,
                        const Runs &runs, const Matrices &out, bool accumulate);

struct PendingSum {
    int expert;
    Range partials;
};

struct PendingSums {
    const PendingSum *sums; /* which the kernel just before writes */
    int count;
    int partials; /* of all of them, at most */
};

/* Likewise for those on a list that have several partials, whose rows are in_quads. */
moe_status add_partials(const moe_launch *launch, const float *partials, const PendingSums &list,
                        const Matrices &out, bool accumulate);

constexpr int ADDED_BY_BLOCK = 1024; /* elements of `out`, at most */

/* The rows of a tensor [L,n], each as a matrix of one row. */
inline Matrices vectors_of(const moe_tensor &tensor) {
    const int64_t width = tensor.shape[tensor.rank - 1];
    return matrices_of({tensor.mem, tensor.dtype, 3, {0, 1, width}, {tensor.stride[0], width, 1}});
}

#endif

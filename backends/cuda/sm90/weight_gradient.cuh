/* How the GEMM sees a weight gradient: a product whose k runs along an expert's rows. */
#ifndef MOE_SM90_WEIGHT_GRADIENT_CUH
#define MOE_SM90_WEIGHT_GRADIENT_CUH

#include "gemm_setup.cuh"

/* The elements of the factor that runs along the stored rows of dw, if a copy is to gather it.
 *
 * The GEMM can gather only one factor, as A. If that runs along the rows of an unaligned dw, those
 * are stored in short lines, at half the speed, which matters where dw is the larger. */
inline int64_t gathered_first(const moe_matmul_wgrad_args &args) {
    const bool transposed = is_transposed(args.dw);
    const moe_tensor &index = transposed ? args.g_index : args.x_index;
    if (!moe_present(&args.dw) || !moe_present(&index))
        return 0;
    const int64_t elements = index.shape[0] * (transposed ? args.g : args.x).shape[1];
    const bool both = moe_present(&args.g_index) && moe_present(&args.x_index);
    const bool in_short_lines =
        !chunked(as_stored(args.dw)) && 4 * elements < moe_elements(&args.dw);
    return both || in_short_lines ? elements : 0;
}

struct WeightGradient {
    const moe_tensor &a, &index, &b;
    moe_tensor c; /* dw as [experts, m, n] */
    int64_t rows;

    /* A is the gathered operand. Or else B runs along the rows of a dw that threads must store, or
     * else A is the wider one, since a tile can be narrow only along n. */
    static WeightGradient of(const moe_matmul_wgrad_args &args) {
        const bool g_suits = chunked(as_stored(args.dw)) || !moe_present(&args.offsets)
                                 ? args.g.shape[1] > args.x.shape[1]
                                 : args.dw.stride[2] == 1;
        if (moe_present(&args.g_index) || (!moe_present(&args.x_index) && g_suits))
            return {args.g, args.g_index, args.x, args.dw, args.x.shape[0]};
        return {args.x, args.x_index, args.g, moe_transposed(args.dw), args.g.shape[0]};
    }

    /* How the rows are cut to occupy the clusters. A limit of 1 leaves each expert's together. */
    Runs runs(const void *device, const moe_tensor &offsets) const {
        const int clusters = clusters_of(device);
        if (!moe_present(&offsets))
            return dense_runs(run_count(c.shape[1], c.shape[2], rows, clusters));
        /* Each expert may end in a short run. The tiles then fill one round of the clusters, or two
         * if one would not allow for halves. */
        constexpr int FEWEST_ROWS = 4096; /* of an expert, to repay the adding */
        const int64_t experts = c.shape[0];
        const int64_t tiles = ceil_div(c.shape[1], TILE_M) * ceil_div(c.shape[2], TILE_BOXES * BOX);
        const int64_t places = (3 * experts * tiles <= clusters ? 1 : 2) * clusters / tiles;
        if (places < 3 * experts || rows < FEWEST_ROWS * experts)
            return dense_runs(1);
        return runs_of(offsets, rows, int(ceil_div(rows, (places - experts) * BOX) * BOX), false);
    }

    Product cut(const void *device, const Runs &runs) const {
        Product product = {};
        product.weight_gradient = true;
        product.rows = int(rows);
        product.m_width = int(c.shape[1]);
        product.n_width = int(c.shape[2]);
        product.m_tiles = ceil_div(product.m_width, TILE_M);
        product.runs = runs.limit;
        cut_n(product, most(c.shape[0], runs.limit) * product.m_tiles, clusters_of(device));
        return product;
    }
};

#endif

/* How the GEMM sees a weight gradient: a product whose k runs along an expert's rows. */
#ifndef MOE_SM90_WEIGHT_GRADIENT_CUH
#define MOE_SM90_WEIGHT_GRADIENT_CUH

#include "gemm_setup.cuh"
#include "portable/products/bias_gradient.cuh"

struct WeightGradient {
    const moe_tensor &a, &index, &b, &b_index;
    moe_tensor c; /* dw as [experts, m, n] */
    int64_t rows;

    /* Either factor can be A. */
    static WeightGradient of(const moe_matmul_wgrad_args &args) {
        const int64_t rows = row_count(args);
        const WeightGradient g_first = {args.g, args.g_index, args.x, args.x_index, args.dw, rows};
        const WeightGradient x_first = {
            args.x, args.x_index, args.g, args.g_index, moe_transposed(args.dw), rows};
        return g_first.drawbacks() < x_first.drawbacks() ? g_first : x_first;
    }

    bool a_in_place() const { return loads_in_place(a, index, c.shape[2], rows / c.shape[0]); }

    /* The elements of B, if it needs a copy that is gathered and aligned. */
    int64_t copied_elements() const {
        return moe_present(&b_index) || !mappable(b) ? rows * c.shape[2] : 0;
    }

    /* In elements that take as long to copy. If A runs along the rows of an unaligned dw, those are
     * stored in short lines, at half the speed. And a tile can be narrow only along n. */
    int64_t drawbacks() const {
        const bool short_lines = is_transposed(c) && c.shape[0] > 1 && !chunked(as_stored(c));
        const bool narrow = !moe_present(&index) && c.shape[1] < c.shape[2];
        return copied_elements() + (short_lines ? moe_elements(&c) / 4 : 0) +
               (narrow ? rows * c.shape[2] / 8 : 0);
    }

    /* How the rows are cut to occupy the clusters. A limit of 1 leaves each expert's together. */
    Runs runs(const void *device, const moe_tensor &offsets) const {
        const int clusters = clusters_of(device);
        if (!moe_present(&offsets))
            return dense_runs(run_count(c.shape[1], c.shape[2], rows, clusters));
        /* Each expert may end in a short run. The tiles then fill one round of the clusters, or two
         * if one would not allow for halves. Very long experts are cut anyway while their tiles are
         * few, as the busiest would leave clusters idle. */
        constexpr int FEWEST_ROWS = 4096, VERY_LONG = 6144; /* of an expert, to repay the adding */
        const int64_t experts = c.shape[0];
        const int64_t tiles = ceil_div(c.shape[1], TILE_M) * ceil_div(c.shape[2], TILE_BOXES * BOX);
        int64_t places = (3 * experts * tiles <= clusters ? 1 : 2) * clusters / tiles;
        if (places < 3 * experts && 2 * experts * tiles <= 3 * clusters &&
            rows >= VERY_LONG * experts)
            places = 4 * experts;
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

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

    bool within_limits() const { return countable(rows, c.shape[0], c.shape[1], c.shape[2]); }

    bool a_in_place() const { return loads_in_place(a, index, c.shape[2]); }

    /* The elements of B, if it needs a copy that is gathered and aligned. */
    int64_t copied_elements() const {
        return moe_present(&b_index) || !mappable(b) ? rows * c.shape[2] : 0;
    }

    /* In elements that take as long to copy. If A runs along the rows of dw, those are stored in
     * short lines, which split many sectors. And a tile can be narrow only along n. */
    int64_t drawbacks() const {
        const bool short_lines =
            is_transposed(c) && c.shape[0] > 1 && c.shape[1] > BOX && !in_sectors(as_stored(c));
        const bool narrow = !moe_present(&index) && c.shape[1] < c.shape[2];
        return copied_elements() + (short_lines ? moe_elements(&c) / 4 : 0) +
               (narrow ? rows * c.shape[2] / 8 : 0);
    }

    Product cut(const void *device, const Runs &runs) const {
        Product product = {};
        product.weight_gradient = true;
        product.rows = int(rows);
        product.m_width = int(c.shape[1]);
        product.n_width = int(c.shape[2]);
        product.m_tiles = ceil_div(product.m_width, TILE_M);
        product.transpose = c.stride[2] != 1;
        product.runs = runs.limit;
        cut_n(product, most(c.shape[0], runs.limit) * product.m_tiles, clusters_of(device));
        product.passes = takes_passes() ? product.m_tiles * product.n_tiles : 1;
        return product;
    }

  private:
    /* If each pass over the experts takes one tile along m, those columns of the tokens stay in L2.
     * It reads B again, which only a narrow one repays, and only while few experts share a pass. */
    bool takes_passes() const {
        constexpr int WIDEST = 96, FEWEST_TILES = 8, MOST_EXPERTS = 100;
        return rereads_past_l2(a, rows) && c.shape[2] <= WIDEST &&
               c.shape[1] >= FEWEST_TILES * TILE_M && c.shape[0] <= MOST_EXPERTS;
    }
};

#endif

/* How the GEMM sees a weight gradient: a product whose k runs along an expert's rows. */
#ifndef MOE_SM90_WEIGHT_GRADIENT_CUH
#define MOE_SM90_WEIGHT_GRADIENT_CUH

#include "estimates/gemm_cuts.cuh"

/* Either factor can be A. */
struct GradientFactors {
    const moe_tensor &a, &index, &b, &b_index;
    moe_tensor c; /* dw as [experts, m, n] */

    static GradientFactors of(const moe_matmul_wgrad_args &args) {
        const GradientFactors g_first = {args.g, args.g_index, args.x, args.x_index, args.dw};
        const GradientFactors x_first = {args.x, args.x_index, args.g, args.g_index,
                                         moe_transposed(args.dw)};
        return g_first.drawbacks() < x_first.drawbacks() ? g_first : x_first;
    }

    /* The elements of B, if it needs a copy that is gathered and aligned. */
    int64_t copied_elements() const {
        return moe_present(&b_index) || !mappable(b) ? row_count(a, index) * c.shape[2] : 0;
    }

    /* In elements that take as long to copy. If A runs along the rows of dw, those are stored in
     * short lines, which split many sectors. And a tile can be narrow only along n. */
    int64_t drawbacks() const {
        const bool short_lines =
            is_transposed(c) && c.shape[0] > 1 && c.shape[1] > BOX && !in_sectors(as_stored(c));
        const bool narrow = !moe_present(&index) && c.shape[1] < c.shape[2];
        return copied_elements() + (short_lines ? moe_elements(&c) / 4 : 0) +
               (narrow ? row_count(a, index) * c.shape[2] / 8 : 0);
    }
};

struct WeightGradient : GradientFactors {
    GemmShape shape;
    GemmCut cut;

    WeightGradient(const void *device, const moe_matmul_wgrad_args &args)
        : GradientFactors(of(args)), shape{.work = Workload::of(args),
                                           .a = a,
                                           .index = index,
                                           .c = as_stored(c),
                                           .m_width = c.shape[1],
                                           .n_width = c.shape[2],
                                           .transpose = is_transposed(c),
                                           .may_cut = c.shape[0] <= MOST_SORTED,
                                           .copied_b = copied_elements()},
          cut(GemmCuts(device, shape).best) {}

    /* All but where the result goes. */
    Product describe(MapMaker &maps) const {
        Product product = shape.product(cut);
        set_a(product, maps, a, index);
        product.b_map = maps.ragged(b);
        const bool rereads = rereads_past_l2(a, shape.work.rows);
        product.passes = rereads && repays_passes() ? product.run_tiles() : 1;
        product.by_tokens =
            rereads && product.passes == 1 && shape.work.rows > cut.length * shape.work.experts;
        return product;
    }

  private:
    /* If each pass over the experts takes one tile along m, those columns of the tokens stay in L2.
     * It reads B again, which only a narrow one repays, and only while few experts share a pass. */
    bool repays_passes() const {
        constexpr int WIDEST = 96, FEWEST_TILES = 8, MOST_EXPERTS = 100;
        return c.shape[2] <= WIDEST && c.shape[1] >= FEWEST_TILES * TILE_M &&
               c.shape[0] <= MOST_EXPERTS;
    }
};

#endif

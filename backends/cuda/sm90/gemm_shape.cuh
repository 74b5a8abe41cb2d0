/* A product as the GEMM sees it, and the ways in which it can be divided. */
#ifndef MOE_SM90_GEMM_SHAPE_CUH
#define MOE_SM90_GEMM_SHAPE_CUH

#include "estimates/workload.cuh"
#include "tensor_map.cuh"

inline int clusters_of(const void *device) { return device_of(device).processors / CLUSTER_BLOCKS; }

/* Whether x has to be shifted into place as the A operand, read through this index or none. */
inline bool is_shifted(const moe_tensor &x, const moe_tensor &index) {
    return !mappable(x) || (moe_present(&index) && x.shape[1] % CHUNK != 0);
}

struct GemmCut {
    static constexpr int UNCUT = INT32_MAX;

    int n_tiles = 1;
    int length = UNCUT;             /* of a run of k, in whole boxes */
    bool copies_a = false;          /* to align it, which the caller is left to do */
    bool scheduled = false;         /* by a kernel of its own */
    double microseconds = INFINITY; /* for a product that the GEMM cannot do */
};

struct GemmShape {
    Workload work;
    const moe_tensor &a, &index;
    moe_tensor c;             /* with contiguous rows */
    int64_t m_width, n_width; /* as in a Product */
    bool paired, transpose;
    bool may_cut;     /* k into runs */
    int64_t copied_b; /* the elements of B, if it needs a padded copy */

    int64_t depth() const { return work.gradient ? work.rows : work.depth; }
    int64_t m_tiles() const { return ceil_div(work.gradient ? m_width : work.rows, TILE_M); }
    int boxes() const { return int(ceil_div(n_width, BOX)) << paired; }

    /* Tiles are numbered in 16 bits along each width and in 32 overall, and a row number plus a
     * tile must not overflow. */
    bool within_limits() const {
        constexpr int64_t MOST_WIDTH = int64_t(BOX) << 15, MOST_DEPTH = INT32_MAX / 4;
        constexpr int64_t MOST_ROWS = INT32_MAX - BAND_TILES * TILE_M;
        if (work.rows == 0 || n_width == 0 || work.rows > MOST_ROWS || work.depth > MOST_DEPTH ||
            m_width > MOST_WIDTH || n_width << paired > MOST_WIDTH)
            return false;
        const int64_t along_m = (work.experts + 2) * (work.gradient ? m_tiles() : 1);
        return (work.rows / TILE_M + along_m) * boxes() < INT32_MAX;
    }

    bool can_load_a() const {
        return a.shape[0] > 0 && has_short_stride(a) &&
               (!is_shifted(a, index) ||
                least(a.shape[1], a.stride[0]) >= CHUNK); /* see ShiftedLoads::last_chunk */
    }

    bool is_taken_as_it_lies(const GemmCut &cut) const {
        return cut.microseconds < INFINITY && !cut.copies_a && copied_b == 0;
    }

    bool has_runs(const GemmCut &cut) const { return cut.length < depth(); }

    /* The runs of k, of which a gradient has some for each expert. */
    Runs runs_of_k(const GemmCut &cut) const {
        return runs_of(work.gradient ? work.offsets : moe_tensor{}, depth(), cut.length, false);
    }

    /* Under any routing that gives every row an expert. */
    int64_t most_tiles(const GemmCut &cut) const {
        const int64_t cuts = has_runs(cut)   ? runs_of_k(cut).limit
                             : work.gradient ? work.experts
                                             : 1;
        const int64_t along_m =
            work.gradient ? m_tiles() : runs_of(work.offsets, work.rows, TILE_M, false).limit;
        return cuts * along_m * cut.n_tiles;
    }

    /* All but its operands and results. Tiles differ by at most a box, or a pair of them. */
    Product product(const GemmCut &cut) const {
        const int units = boxes() >> paired;
        Product product = {};
        product.weight_gradient = work.gradient;
        product.rows = int(work.rows);
        product.m_width = int(m_width);
        product.n_width = int(n_width);
        product.k_width = int(work.depth);
        product.m_tiles = int(m_tiles());
        product.n_tiles = cut.n_tiles;
        product.tile_boxes = units / cut.n_tiles << paired;
        product.wider_tiles = units % cut.n_tiles;
        product.paired = paired;
        product.transpose = transpose;
        product.runs = has_runs(cut) ? runs_of_k(cut).limit : 1;
        product.run_steps = ceil_div(least(product.k_width, cut.length), BOX);
        return product;
    }
};

#endif

/* About how long the GEMM would take, with any copies and kernels that it needs beside it. */
#ifndef MOE_SM90_ESTIMATES_GEMM_TIME_CUH
#define MOE_SM90_ESTIMATES_GEMM_TIME_CUH

#include "../weight_gradient.cuh"
#include "workload.cuh"

/* The size of C along m and n, in one matrix, and how many matrices there are. */
struct GemmCut {
    int64_t m_width, n_width;
    double matrices, mean_depth, longest_depth;
    bool adds_runs;
    bool shifts = false;
    double copied = 0; /* elements */

    void add_a(const moe_tensor &a, const moe_tensor &index, bool in_place) {
        shifts = in_place && is_shifted(a, index);
        copied += in_place ? 0 : double(moe_elements(&a));
    }
};

/* `out` has the results, with contiguous rows. */
inline double gemm_microseconds(const void *device, const Workload &work, const GemmCut &cut,
                                const moe_tensor &out) {
    /* The launch, and that of a schedule; a tile; a step, and each box of it. */
    constexpr double LAUNCH = 3.9, SCHEDULE = 2.3, START = 0.81, STEP = 0.26, STEP_BOX = 0.085;
    constexpr double SHIFT = 0.45; /* more for each step, if A is shifted */
    /* A box's way out, and how much longer it takes in these cases. */
    constexpr double RESULT = 0.31, OFF_SECTORS = 1.7, IN_F32 = 3.1, IN_ODD_F32 = 6.3;
    constexpr double FINISH[FINISHES] = {1, 1, 2.2, 8.7};
    /* Of an element of dh, in a kernel of its own. */
    constexpr double APART = 4.3e-6;

    const double m_tiles =
        work.gradient ? double(ceil_div(cut.m_width, TILE_M)) : work.runs(TILE_M);
    const double height = double(cut.m_width) / m_tiles;
    Product product = {};
    product.n_width = int(cut.n_width);
    cut_n(product, int64_t(m_tiles * cut.matrices), clusters_of(device));
    const bool solo = height <= (work.gradient ? 1 : TEAMS) * BOX;
    const double tiles =
        m_tiles * cut.matrices * (solo ? ceil_div(product.n_tiles, 2) : product.n_tiles);
    const double share = height > TEAMS * BOX ? 1 : 0.6;
    const double boxes = share * double(ceil_div(cut.n_width, BOX)) / product.n_tiles;

    const bool apart = work.finish == DIFFERENTIATES && !chunked(out);
    double result = RESULT * (rows_aligned(out, SECTOR_BYTES) ? 1 : OFF_SECTORS);
    if (cut.adds_runs || out.dtype == MOE_F32)
        result = RESULT * (out.shape[out.rank - 1] % QUAD == 0 ? IN_F32 : IN_ODD_F32);
    result *= FINISH[apart ? STORES : work.finish] * boxes;
    const auto multiplying = [&](double depth) {
        return START + ceil(depth / BOX) * (STEP + cut.shifts * SHIFT + STEP_BOX * boxes);
    };
    const double busy =
        most(ceil(tiles / clusters_of(device)) * hypot(multiplying(cut.mean_depth), result),
             multiplying(cut.longest_depth));
    return LAUNCH + (moe_present(&work.offsets) ? SCHEDULE : 0) + hypot(busy, work.streaming()) +
           result + work.adding_dscale() + Workload::copying(cut.copied) +
           (cut.adds_runs ? Workload::adding(cut.matrices * double(cut.m_width * cut.n_width))
                          : 0) +
           (apart ? APART * work.sums() : 0);
}

inline double gemm_microseconds(const void *device, const Workload &work,
                                const RowOperands &operands, const moe_tensor &out) {
    const int runs = row_runs(device, operands.index, operands.offsets, operands.w, out);
    const double depth = double(work.depth) / runs;
    GemmCut cut = {work.rows, work.width, double(runs), depth, depth, runs > 1};
    cut.copied = work.right.aligned ? 0 : work.right.elements;
    cut.add_a(operands.x, operands.index, loads_in_place(operands.x, operands.index, operands.w));
    return gemm_microseconds(device, work, cut, out);
}

inline double gemm_microseconds(const void *device, const Workload &work,
                                const moe_matmul_wgrad_args &args) {
    const WeightGradient gradient = WeightGradient::of(args);
    const Runs runs = gradient.runs(device, args.offsets);
    const bool cuts = runs.limit > 1;
    const double matrices = double(cuts ? runs.likely() : work.experts);
    const double depth = double(work.rows) / matrices;
    const double longest =
        !runs.grouped && cuts ? depth : least(work.busiest(), cuts ? runs.length : INFINITY);
    GemmCut cut = {gradient.c.shape[1], gradient.c.shape[2], matrices, depth, longest, cuts};
    cut.copied = double(gradient.copied_elements());
    cut.add_a(gradient.a, gradient.index, gradient.a_in_place());
    return gemm_microseconds(device, work, cut, as_stored(args.dw));
}

#endif

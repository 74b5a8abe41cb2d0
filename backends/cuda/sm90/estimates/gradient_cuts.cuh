/* Chooses how the GEMM cuts the rows of a weight gradient, by the time that it would take. */
#ifndef MOE_SM90_ESTIMATES_GRADIENT_CUTS_CUH
#define MOE_SM90_ESTIMATES_GRADIENT_CUTS_CUH

#include "../weight_gradient.cuh"
#include "gemm_time.cuh"

class GradientCuts {
    static constexpr int SHORTEST = 6 * BOX;

    const void *device;
    const WeightGradient &gradient;
    const Workload work;
    const bool grouped = moe_present(&work.offsets);
    const double busiest = work.busiest(), hottest = work.hottest();

    /* With an allowance for a skewed routing. */
    double cost_of(const Runs &cuts) const {
        const Product product = gradient.cut(device, cuts);
        const moe_tensor stored = as_stored(gradient.c);
        const double length = cuts.grouped ? cuts.length : ceil(double(work.rows) / cuts.limit);
        const double matrices = double(length < busiest ? cuts.likely() : work.experts);
        GemmTime time = {device,
                         work,
                         product,
                         stored,
                         matrices,
                         double(work.rows) / matrices,
                         double(gradient.copied_elements())};
        time.add_a(gradient.a, gradient.index, gradient.a_in_place());
        const auto given = [&](double most_rows) {
            time.added = cuts.grouped ? work.partials(length, most_rows) : matrices;
            return time.microseconds(least(most_rows, length));
        };
        const double even = given(busiest);
        return work.experts > 1 ? even + Workload::SKEWED * (given(hottest) - even) : even;
    }

    void consider(int64_t count) {
        const int64_t length = most(ceil_div(work.rows, most(count, 1) * BOX) * BOX, SHORTEST);
        if (length >= hottest || length == last_length)
            return;
        last_length = length;
        const Runs other = grouped ? runs_of(work.offsets, work.rows, int(length), false)
                                   : dense_runs(int(ceil_div(work.rows, length)));
        if (const double cost = cost_of(other); cost < microseconds)
            runs = other, microseconds = cost;
    }

    int64_t last_length = 0;

  public:
    Runs runs = dense_runs(1); /* a limit of 1 leaves each expert's rows together */
    double microseconds = cost_of(runs);

    GradientCuts(const void *device, const moe_matmul_wgrad_args &args,
                 const WeightGradient &gradient)
        : device(device), gradient(gradient), work(Workload::of(args)) {
        constexpr int MOST_ROUNDS =
            8; /* of uncut tiles; with more, the long ones hide among them */
        const int64_t clusters = clusters_of(device);
        const int64_t tiles =
            ceil_div(gradient.c.shape[1], TILE_M) * ceil_div(gradient.c.shape[2], TILE_BOXES * BOX);
        if (hottest < 2 * SHORTEST || work.experts > MOST_SORTED ||
            work.experts * tiles > MOST_ROUNDS * clusters)
            return;
        /* Runs that fill some rounds of the clusters, though each expert may end in a short one;
         * and cuts that only an expert above the mean needs. */
        for (const int rounds : {1, 2, 4})
            consider(rounds * clusters / tiles - grouped * work.experts);
        consider(work.experts * 3 / 4);
    }
};

#endif

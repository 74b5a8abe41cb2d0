/* Chooses how the GEMM cuts the rows of a weight gradient, by the time that it would take. */
#ifndef MOE_SM90_ESTIMATES_GRADIENT_CUTS_CUH
#define MOE_SM90_ESTIMATES_GRADIENT_CUTS_CUH

#include "../weight_gradient.cuh"
#include "gemm_time.cuh"

class GradientCuts {
    const void *device;
    const WeightGradient &gradient;
    const Workload work;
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

  public:
    Runs runs = dense_runs(1); /* a limit of 1 leaves each expert's rows together */

    GradientCuts(const void *device, const moe_matmul_wgrad_args &args,
                 const WeightGradient &gradient)
        : device(device), gradient(gradient), work(Workload::of(args)) {
        /* With more rounds of uncut tiles, the long ones hide among them. */
        constexpr int MOST_ROUNDS = 8;
        const int64_t clusters = clusters_of(device);
        const int64_t tiles = fewest_tiles(gradient.c.shape[1], gradient.c.shape[2]);
        if (hottest < 2 * SHORTEST_RUN || work.experts > MOST_SORTED ||
            work.experts * tiles > MOST_ROUNDS * clusters)
            return;
        const bool grouped = moe_present(&work.offsets);
        const auto filling = [&](int rounds) {
            return rounds * clusters / tiles - grouped * work.experts;
        };
        double least_cost = cost_of(runs);
        int64_t last = 0;
        /* Runs that fill some rounds of the clusters, though each expert may end in a short one;
         * and cuts that only an expert above the mean needs. */
        for (const int64_t count : {filling(1), filling(2), filling(4), work.experts * 3 / 4}) {
            const int64_t length =
                most(ceil_div(work.rows, most(count, 1) * BOX) * BOX, SHORTEST_RUN);
            if (length >= hottest || length == last)
                continue;
            last = length;
            const Runs other = grouped ? runs_of(work.offsets, work.rows, int(length), false)
                                       : dense_runs(int(ceil_div(work.rows, length)));
            if (const double cost = cost_of(other); cost < least_cost)
                runs = other, least_cost = cost;
        }
    }

    double microseconds() const { return cost_of(runs); }
};

#endif

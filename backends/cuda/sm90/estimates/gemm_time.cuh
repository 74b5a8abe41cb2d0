/* About how long the GEMM would take, with any copies and kernels that it needs beside it. The
 * constants are fitted together. */
#ifndef MOE_SM90_ESTIMATES_GEMM_TIME_CUH
#define MOE_SM90_ESTIMATES_GEMM_TIME_CUH

#include "../gemm_setup.cuh"
#include "workload.cuh"

class GemmTime {
    const GemmShape &shape;
    const Workload &work = shape.work;
    const double clusters;
    const bool uneven = work.gradient && work.experts > 1;
    const double busiest = uneven ? work.busiest() : double(shape.depth());
    const double hottest = uneven ? work.hottest() : busiest;
    const double m_width = double(work.gradient ? shape.m_width : work.rows);
    const double m_tiles = work.gradient ? double(shape.m_tiles()) : work.runs(TILE_M);
    const double height = m_width / m_tiles;
    const bool shifted = is_shifted(shape.a, shape.index);
    const double streaming = is_apart() ? work.streaming(0.5) : work.streaming();

    /* Of C, each an expert's or a run's. */
    double matrices(const GemmCut &cut) const {
        return double(cut.length < busiest ? shape.runs_of_k(cut).likely()
                      : work.gradient      ? work.experts
                                           : 1);
    }

    /* A tile's way up to its epilogue. */
    double multiplying(const GemmCut &cut, double boxes, double depth) const {
        constexpr double START = 0.86, STEP = 0.14, STEP_BOX = 0.09, SHIFT = 0.38, GATHER = 0.04;
        const double loading = shifted && !cut.copies_a    ? SHIFT
                               : moe_present(&shape.index) ? GATHER
                                                           : 0;
        return START + ceil(depth / BOX) * (STEP + loading + STEP_BOX * boxes);
    }

    /* All the bytes on their way from L2, and those to and from memory. They overlap in part. */
    double squared_moving(const GemmCut &cut) const {
        constexpr double CACHED_BOX = 5.1e-4, SPLIT_SECTOR = 2.3e-5;
        const double cache = CACHED_BOX * m_tiles * double(ceil_div(shape.depth(), BOX)) *
                             (cut.n_tiles * height / BOX + shape.boxes());
        const double memory = streaming + SPLIT_SECTOR * split_sectors(cut);
        return cache * cache + memory * memory;
    }

    /* The launches before the GEMM's first tile, and those that always follow. */
    double beside(const GemmCut &cut) const {
        constexpr double WALK = 0.27, APART = 5.6e-6;
        const int64_t copied = shape.copied_b + (cut.copies_a ? moe_elements(&shape.a) : 0);
        const double finding = cut.scheduled ? SCHEDULE : moe_present(&work.offsets) ? WALK : 0;
        return LAUNCH + finding + Workload::copying(double(copied)) + work.adding_dscale() +
               (is_apart() ? APART * work.sums() : 0);
    }

    /* Whether the activation's gradient is left to a kernel of its own. */
    bool is_apart() const { return work.finish == DIFFERENTIATES && !work.results.aligned; }

    /* A box's way out. */
    double finishing(bool in_runs) const {
        constexpr double FINISH[FINISHES] = {0.44, 0.42, 0.59, 2.4};
        constexpr double IN_F32 = 0.77, IN_ODD_F32 = 1.5;
        const moe_tensor &c = shape.c;
        if (in_runs || c.dtype == MOE_F32)
            return in_runs || c.shape[c.rank - 1] % QUAD == 0 ? IN_F32 : IN_ODD_F32;
        return FINISH[is_apart() ? STORES : work.finish];
    }

    /* Sectors of the results that are written in two parts, and so read from memory. */
    double split_sectors(const GemmCut &cut) const {
        if (shape.has_runs(cut) || in_sectors(shape.c))
            return 0;
        const double width = double(shape.c.shape[shape.c.rank - 1]);
        const double lines =
            work.results.elements / width * (work.finish == ACTIVATES_WITH_H ? 3 : 1);
        return lines * (shape.transpose ? ceil(width / BOX) : cut.n_tiles);
    }

  public:
    static constexpr double LAUNCH = 4.9, SCHEDULE = 2.2;

    GemmTime(const GemmShape &shape, int64_t clusters) : shape(shape), clusters(double(clusters)) {}

    /* Of any expert, under a skewed routing. */
    double deepest() const { return hottest; }

    double tiles(const GemmCut &cut) const { return m_tiles * matrices(cut) * cut.n_tiles; }

    /* A tile that one block can hold goes with its neighbour. */
    double rounds(const GemmCut &cut) const {
        const bool solo = height <= (work.gradient ? 1 : TEAMS) * BOX;
        return ceil(m_tiles * matrices(cut) * (solo ? ceil_div(cut.n_tiles, 2) : cut.n_tiles) /
                    clusters);
    }

    /* With an allowance for a skewed routing. */
    double microseconds(const GemmCut &cut) const {
        constexpr double SHORT_TILE = 0.69; /* its share of a tall one's work */
        const double share = height > TEAMS * BOX ? 1 : SHORT_TILE, count = matrices(cut);
        const double boxes = share * shape.boxes() / cut.n_tiles;
        const double widest =
            share * (ceil_div(shape.boxes() >> shape.paired, cut.n_tiles) << shape.paired);
        const double finish = finishing(shape.has_runs(cut)), moving = squared_moving(cut);
        const double all =
            rounds(cut) *
            hypot(multiplying(cut, boxes, double(shape.depth()) / count), boxes * finish);
        const auto given = [&](double longest_expert) {
            const double busy =
                most(all, multiplying(cut, widest, least(longest_expert, cut.length)));
            const double added = uneven ? work.partials(cut.length, longest_expert) : count;
            return sqrt(busy * busy + moving) +
                   (shape.has_runs(cut) ? Workload::adding(added * m_width * double(shape.n_width))
                                        : 0);
        };
        const double even = given(busiest), skewed = uneven ? given(hottest) : even;
        return beside(cut) + even + Workload::SKEWED * (skewed - even) + widest * finish;
    }
};

#endif

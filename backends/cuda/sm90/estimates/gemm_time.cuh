/* About how long the GEMM would take, with any copies and kernels that it needs beside it. The
 * constants are fitted together. */
#ifndef MOE_SM90_ESTIMATES_GEMM_TIME_CUH
#define MOE_SM90_ESTIMATES_GEMM_TIME_CUH

#include "../gemm_setup.cuh"
#include "workload.cuh"

struct GemmTime {
    const void *device;
    const Workload &work;
    const Product &product; /* as it is cut */
    const moe_tensor &out;  /* with contiguous rows */
    double matrices;        /* of C, each an expert's or a run's */
    double depth;           /* of a tile, on average */
    double copied;          /* elements */
    double added = 0;       /* matrices, if there are runs */
    double loading = 0;     /* more for each step, by the way that A comes */

    void add_a(const moe_tensor &a, const moe_tensor &index, bool in_place) {
        constexpr double SHIFT = 0.31, GATHER = 0.034;
        loading = in_place && is_shifted(a, index) ? SHIFT : moe_present(&index) ? GATHER : 0;
        copied += in_place ? 0 : double(moe_elements(&a));
    }

    /* Given the depth of the longest tile. */
    double microseconds(double longest) const {
        constexpr double LAUNCH = 4.1, SCHEDULE = 2.9, SPLIT_SECTOR = 3e-5;
        constexpr double START = 0.94, STEP = 0.17, STEP_BOX = 0.096; /* of a tile */
        constexpr double SHORT_TILE = 0.53; /* its share of a tall one's work */
        constexpr double APART = 5.9e-6, PARTIALS = 2.0;
        const double m_width = double(work.gradient ? product.m_width : work.rows);
        const double m_tiles = work.gradient ? product.m_tiles : work.runs(TILE_M);
        const double height = m_width / m_tiles;
        const bool solo = height <= (work.gradient ? 1 : TEAMS) * BOX;
        const double tiles =
            m_tiles * matrices * (solo ? ceil_div(product.n_tiles, 2) : product.n_tiles);
        const double boxes = (height > TEAMS * BOX ? 1 : SHORT_TILE) *
                             (ceil_div(product.n_width, BOX) << product.paired) / product.n_tiles;

        const double result = boxes * finishing();
        const auto multiplying = [&](double length) {
            return START + ceil(length / BOX) * (STEP + loading + STEP_BOX * boxes);
        };
        const double rounds = ceil(tiles / clusters_of(device));
        const double busy = most(rounds * hypot(multiplying(depth), result), multiplying(longest));
        const double streaming = is_apart() ? work.streaming(0.5) : work.streaming();
        const double partials = PARTIALS * added * m_width * product.n_width;
        return LAUNCH + (moe_present(&work.offsets) ? SCHEDULE : 0) + Workload::copying(copied) +
               hypot(busy, streaming + SPLIT_SECTOR * split_sectors()) + result +
               (product.runs > 1 ? Workload::adding(partials) : 0) + work.adding_dscale() +
               (is_apart() ? APART * work.sums() : 0);
    }

  private:
    /* Whether the activation's gradient is left to a kernel of its own. */
    bool is_apart() const { return work.finish == DIFFERENTIATES && !work.results.aligned; }

    /* A box's way out. */
    double finishing() const {
        constexpr double FINISH[FINISHES] = {0.3, 0.32, 0.56, 2.8};
        constexpr double UNALIGNED = 1.5, IN_F32 = 1.1, IN_ODD_F32 = 1.9;
        if (product.runs > 1 || out.dtype == MOE_F32)
            return product.runs > 1 || out.shape[out.rank - 1] % QUAD == 0 ? IN_F32 : IN_ODD_F32;
        return is_apart() ? FINISH[STORES] : FINISH[work.finish] * (chunked(out) ? 1 : UNALIGNED);
    }

    /* Sectors of the results that are written in two parts, and so read from memory. */
    double split_sectors() const {
        if (product.runs > 1 || in_sectors(out))
            return 0;
        const double width = double(out.shape[out.rank - 1]);
        const double lines =
            work.results.elements / width * (work.finish == ACTIVATES_WITH_H ? 3 : 1);
        return lines * (product.transpose ? ceil(width / BOX) : product.n_tiles);
    }
};

#endif

/* Chooses how the GEMM divides a product, by the time that it would take. */
#ifndef MOE_SM90_ESTIMATES_GEMM_CUTS_CUH
#define MOE_SM90_ESTIMATES_GEMM_CUTS_CUH

#include <initializer_list>

#include "gemm_time.cuh"

class GemmCuts {
    const GemmShape &shape;
    const Workload &work = shape.work;
    const int64_t clusters;
    const GemmTime time;

    /* If no routing gives a cluster two tiles, each can find its own among a few offsets. */
    bool needs_schedule(const GemmCut &cut) const {
        constexpr int MOST_TURNS = 3; /* of Runs::walk */
        return moe_present(&work.offsets) &&
               (work.experts + 2 > MOST_TURNS * WARP || shape.most_tiles(cut) > clusters);
    }

    void compare(GemmCut cut) {
        cut.microseconds = time.microseconds(cut);
        if (cut.microseconds < best.microseconds)
            best = cut;
    }

    /* Shifting slows each step, so copying A costs less if many tiles read it, or a few long. */
    void consider(int n_tiles, int length = GemmCut::UNCUT) {
        const bool scheduled = needs_schedule({n_tiles, length});
        if (shape.can_load_a())
            compare({n_tiles, length, false, scheduled});
        if (!shape.can_load_a() || is_shifted(shape.a, shape.index))
            compare({n_tiles, length, true, scheduled});
    }

    /* Of k, about this many in all. */
    void consider_runs(int n_tiles, std::initializer_list<int64_t> counts) {
        constexpr int SHORTEST = 4 * BOX;
        int64_t last = 0;
        for (const int64_t count : counts) {
            const int64_t length =
                most(ceil_div(shape.depth(), most(count, 1) * BOX) * BOX, SHORTEST);
            if (shape.may_cut && double(length) < time.deepest() && length != last)
                consider(n_tiles, int(length));
            last = length;
        }
    }

    /* The runs that fill some rounds of the clusters, though each expert may end in a short one. */
    int64_t filling(int rounds, int n_tiles) const {
        return rounds * clusters / (shape.m_tiles() * n_tiles) -
               (moe_present(&work.offsets) ? work.experts : 0);
    }

  public:
    GemmCut best;

    GemmCuts(const void *device, const GemmShape &shape)
        : shape(shape), clusters(clusters_of(device)), time(shape, clusters) {
        if (!is_hopper(device) || !is_16_bit(shape.a) || !shape.within_limits())
            return;
        /* With more rounds of tiles, the long ones and the last ones hide among them. */
        const auto are_few = [&](int n_tiles) {
            constexpr int MOST_ROUNDS = 8;
            return time.tiles({n_tiles}) <= double(MOST_ROUNDS * clusters);
        };
        const int wide = ceil_div(shape.boxes(), TILE_BOXES);
        consider(wide);
        if (!are_few(wide))
            return;
        /* The last count cuts only experts that are well above the mean. */
        consider_runs(wide,
                      {filling(1, wide), filling(2, wide), filling(4, wide), work.experts * 2 / 5});
        const int narrow = ceil_div(shape.boxes(), 2);
        if (narrow > wide && are_few(narrow)) {
            consider(narrow);
            consider_runs(narrow, {filling(1, narrow)});
        }
        if (!shape.paired && shape.boxes() > narrow && are_few(shape.boxes()))
            consider(shape.boxes());
    }
};

/* The tiles along n of either product of a chain. The other fills a last round, so they are
 * narrower only while all would start at once. */
inline int chained_tiles(const void *device, const GemmShape &shape) {
    const GemmTime time(shape, clusters_of(device));
    int widest = TILE_BOXES;
    while (widest > 1 + shape.paired && time.rounds({ceil_div(shape.boxes(), widest)}) <= 1)
        widest /= 2;
    return ceil_div(shape.boxes(), widest);
}

#endif

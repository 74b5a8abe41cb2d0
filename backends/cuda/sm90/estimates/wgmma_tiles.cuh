/* Chooses a wgmma loop's tiles, and the cuts of their depth, by the time that they would take.
 *
 * Three things bound that time: the rounds of blocks that a processor waits for, the work that it
 * has, and memory. They overlap in part, so the estimate is the root of the sum of their squares.
 */
#ifndef MOE_SM90_ESTIMATES_WGMMA_TILES_CUH
#define MOE_SM90_ESTIMATES_WGMMA_TILES_CUH

#include <initializer_list>

#include "loop_costs.cuh"

template <class Loops>
class WgmmaTiles {
    const LoopCosts costs = COSTS<Loops>;

    struct Size {
        double height, width, depth;
    };

    /* The call in uncut tiles of one size. */
    struct Tiling {
        int height, width, pieces;
        double tiles;
        Size mean, largest;

        int warpgroups() const { return ceil_div(height, BOX); }
    };

    /* Parts of the depth up to `length`, which is 0 for one, each for the blocks of a cluster. */
    struct Sharing {
        double length;
        int sharers;
    };

    const gpu_device &device;
    const Workload &work;
    const double streaming = work.streaming(), busiest = work.busiest(), hottest = work.hottest();
    TileLimits limits = {};

    double places(const Tiling &tiling) const {
        return double(device.processors) * Loops::BLOCKS / tiling.warpgroups();
    }

    /* A last round that is not full takes less than a whole one. */
    static double rounds(double share) {
        constexpr double PART = 0.75;
        return share + PART * (ceil(share) - share);
    }

    /* A block's work after its loop. */
    double finishing(Size size, Sharing sharing) const {
        const double each = sharing.length > 0     ? costs.finish[STORES]
                            : work.results.aligned ? costs.finish[work.finish]
                                                   : costs.finish[work.finish] * costs.unaligned;
        return size.height * size.width *
               (sharing.sharers > 1 ? each / sharing.sharers + costs.share : each);
    }

    /* All of a block's work. */
    double working(const Tiling &tiling, Size size, Sharing sharing) const {
        const auto loading = [&](const Workload::Stored &factor) {
            return factor.aligned ? costs.copy : costs.copy + costs.shift;
        };
        const double products = ceil(size.height / BOX) * ceil(size.width / BOX) * BOX * BOX;
        const double step = size.height * loading(work.left) + size.width * loading(work.right) +
                            products * costs.product;
        return costs.start * tiling.warpgroups() + size.depth * step + finishing(size, sharing);
    }

    /* A block's life. */
    double waiting(const Tiling &tiling, Size size, Sharing sharing) const {
        return size.depth * costs.latency + costs.of_work * working(tiling, size, sharing) +
               costs.of_finish * finishing(size, sharing) / tiling.warpgroups() +
               (sharing.sharers > 1 ? costs.cluster : 0);
    }

    double microseconds(const Tiling &tiling, Sharing sharing) const {
        const auto [length, sharers] = sharing;
        Size mean = tiling.mean, largest = tiling.largest;
        const double cuts = length == 0                         ? 1
                            : work.gradient && work.experts > 1 ? most(mean.depth / length + 0.5, 1)
                                                                : ceil(mean.depth / length);
        mean.depth /= cuts * sharers;
        largest.depth = (length > 0 ? least(length, largest.depth) : largest.depth) / sharers;

        const double blocks = tiling.tiles * cuts * sharers * (1 + costs.waste * (sharers - 1));
        const double waits =
            rounds(most(blocks / places(tiling) - 1, 0)) * waiting(tiling, mean, sharing) +
            waiting(tiling, largest, sharing);
        const double works = rounds(blocks / device.processors) * working(tiling, mean, sharing);
        const double matrices = work.gradient && work.experts > 1 && length > 0
                                    ? work.partials(length, busiest) / double(work.experts)
                                    : cuts;
        const double adding = Workload::adding(tiling.tiles * matrices * mean.height * mean.width) +
                              (work.gradient ? 0 : cuts * costs.cut);
        return costs.launch + work.finding() +
               sqrt(waits * waits + works * works + streaming * streaming) +
               (length > 0 ? adding : 0) + (tiling.pieces > 1 ? work.adding_dscale() : 0);
    }

    /* What a gradient would lose under a skewed routing, as it waited for its longest expert. */
    double at_risk(const Tiling &tiling, Sharing sharing, double time) const {
        if (!work.gradient)
            return 0;
        Size hot = tiling.largest;
        hot.depth =
            least(hottest, sharing.length > 0 ? sharing.length : INFINITY) / sharing.sharers;
        return most(costs.launch + waiting(tiling, hot, sharing) - time, 0);
    }

    void consider(const Tiling &tiling, double length, int sharers) {
        const double time = microseconds(tiling, {length, sharers});
        const double cost = time + Workload::SKEWED * at_risk(tiling, {length, sharers}, time);
        const int depth = length > 0 ? int(length) : INT32_MAX,
                  bytes = Loops::shared_bytes(tiling.height);
        if (cost < limits.microseconds)
            limits = {tiling.height, tiling.width, depth, bytes, sharers, cost};
    }

    /* Tries no cuts, a few, and those that just fill half the places or all. */
    void consider(const Tiling &tiling) {
        constexpr int SHORTEST = 3 * BOX, MOST_ROUNDS = 3;
        const double depth = tiling.mean.depth, room = places(tiling) / tiling.tiles;
        const bool uneven = work.gradient && work.experts > 1;
        consider(tiling, 0, 1);
        /* Cuts that only an expert above the mean needs. */
        if (uneven)
            for (const double means : {1.5, 3.0})
                consider(tiling, ceil(most(means * depth, SHORTEST) / DEPTH_UNIT) * DEPTH_UNIT, 1);
        if (depth <= SHORTEST || room * MOST_ROUNDS < 2)
            return;
        for (int sharers = 2; sharers <= gpu_cluster_limit(device); sharers *= 2)
            if (sharers <= room && sharers * BOX <= depth)
                consider(tiling, 0, sharers);
        double last = 0;
        for (const double wanted : {2.0, 3.0, room / 2 - 0.7 * uneven, room - 0.7 * uneven}) {
            const double cuts = floor(work.gradient ? wanted : least(wanted, MOST_CUTS));
            const double length = ceil(depth / most(cuts, 1) / DEPTH_UNIT) * DEPTH_UNIT;
            if (length < depth && length != last && cuts <= room * MOST_ROUNDS)
                consider(tiling, last = length, 1);
        }
    }

    Tiling tiling_of(int height, int width, int pieces) const {
        const double whole = double(work.width), rows = double(work.rows);
        Tiling made = {height, width, pieces, 0, {0, whole / pieces}, {0, least(whole, width)}};
        if (work.gradient) {
            const double down = ceil(double(work.height) / height), used = work.runs(INT32_MAX);
            made.tiles = used * down * pieces;
            made.mean.height = double(work.height) / down;
            made.largest.height = least(double(work.height), height);
            made.mean.depth = rows / used, made.largest.depth = busiest;
        } else {
            const double runs = work.runs(height);
            made.tiles = runs * pieces;
            made.largest.height = least(busiest, height);
            made.mean.height = least(rows / runs, made.largest.height);
            made.mean.depth = made.largest.depth = double(work.depth);
        }
        return made;
    }

    /* pieces_of(width) counts the tiles along the right edge. Small tiles are tried only while
     * places are free. */
    template <class PiecesOf>
    WgmmaTiles(const gpu_device &device, const Workload &work, PiecesOf pieces_of)
        : device(device), work(work) {
        constexpr int NARROWER = TILE * 3 / 4;
        const int pieces = pieces_of(TILE), even = pieces_of(NARROWER) == pieces ? NARROWER : TILE;
        const double tallest = work.gradient ? double(work.height) : busiest;
        for (const int height : {2 * BOX, BOX, BOX / 2}) {
            if (height > Loops::TALLEST || (height != BOX && tallest <= least(height, BOX)))
                continue;
            const Tiling wide = tiling_of(height, even, pieces);
            if (height < BOX && wide.tiles > places(wide))
                break;
            consider(wide);
            if (wide.tiles <= places(wide) && pieces_of(HALF_TILE) > pieces)
                consider(tiling_of(height, HALF_TILE, pieces_of(HALF_TILE)));
        }
    }

  public:
    template <class Epilogue>
    static TileLimits of_rows(const gpu_device &device, const typename Epilogue::Args &args) {
        const auto pieces = [&](int width) { return pieces_of<Epilogue>(args, width); };
        return WgmmaTiles(device, Workload::of(args), pieces).limits;
    }

    static TileLimits of_columns(const gpu_device &device, const moe_matmul_wgrad_args &args) {
        const Workload work = Workload::of(args);
        const auto pieces = [&](int width) { return int(ceil_div(work.width, width)); };
        return WgmmaTiles(device, work, pieces).limits;
    }
};

#endif

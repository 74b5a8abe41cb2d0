/* Chooses the wgmma loop's tiles, and the cuts of their depth, by the time that they would take.
 *
 * Three things bound that time: the rounds of blocks that a processor waits for, the work that it
 * has, and memory. They overlap in part, so the estimate is the root of the sum of their squares.
 */
#ifndef MOE_SM90_WGMMA_TILES_CUH
#define MOE_SM90_WGMMA_TILES_CUH

#include <initializer_list>

#include "wgmma_loop.cuh"
#include "workload.cuh"

class WgmmaTiles {
    /* A processor's work: a warpgroup's start, an element's copy and its shift, a multiply-add, and
     * a sum's way through each kind of epilogue. */
    static constexpr double START = 0.76, COPY = 2.8e-5, SHIFT = 4.4e-5, PRODUCT = 3.1e-7;
    static constexpr double FINISH[] = {6e-6, 4e-5, 1.5e-4};

    /* A block's wait: for each element of its depth, and in proportion to its work. */
    static constexpr double LATENCY = 0.012, OF_WORK = 0.19, OF_FINISH = 4;

    /* The launch; a cluster's sum; each cut that one thread adds. */
    static constexpr double LAUNCH = 3.1, CLUSTER = 1.7, CUT = 0.1;

    static constexpr int MOST_ROW_CUTS = 32;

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

    const gpu_device &device;
    const Workload &work;
    const double streaming = work.streaming(), busiest = work.busiest();

    double places(const Tiling &tiling) const {
        return double(device.processors) * WgmmaLoops::BLOCKS / tiling.warpgroups();
    }

    /* A last round that is not full takes less than a whole one. */
    static double rounds(double share) { return share + 0.37 * (ceil(share) - share); }

    /* With parts of the depth up to `length`, which is 0 for none, each for a cluster's `sharers`.
     */
    void consider(const Tiling &tiling, double length, int sharers) {
        const double depth = tiling.mean.depth;
        const double cuts = length == 0                         ? 1
                            : work.gradient && work.experts > 1 ? depth / length + 0.5
                                                                : ceil(depth / length);
        const auto finishing = [&](Size size) {
            return size.height * size.width / sharers * FINISH[length > 0 ? 0 : int(work.finish)];
        };
        const auto working = [&](Size size) {
            const auto loading = [](const Workload::Factor &factor) {
                return factor.aligned ? COPY : COPY + SHIFT;
            };
            return START * tiling.warpgroups() + finishing(size) +
                   size.depth *
                       (size.height * loading(work.left) + size.width * loading(work.right) +
                        ceil(size.height / BOX) * ceil(size.width / BOX) * BOX * BOX * PRODUCT);
        };
        const auto waiting = [&](Size size) {
            return size.depth * LATENCY + OF_WORK * working(size) +
                   OF_FINISH * finishing(size) / tiling.warpgroups();
        };
        Size mean = tiling.mean, largest = tiling.largest;
        mean.depth /= cuts * sharers;
        largest.depth = (length > 0 ? least(length, largest.depth) : largest.depth) / sharers;

        const double blocks = tiling.tiles * cuts * sharers;
        const double waits =
            rounds(most(blocks / places(tiling) - 1, 0)) * waiting(mean) + waiting(largest);
        const double works = rounds(blocks / device.processors) * working(mean);
        double time = LAUNCH + sqrt(waits * waits + works * works + streaming * streaming);
        time += (sharers > 1 ? CLUSTER : 0) + (tiling.pieces > 1 ? work.adding_dscale() : 0);
        if (length > 0)
            time += Workload::adding(blocks * mean.height * mean.width) +
                    (work.gradient ? 0 : cuts * CUT);
        if (time >= microseconds)
            return;
        microseconds = time;
        limits = {tiling.height, tiling.width, length > 0 ? int(length) : INT32_MAX,
                  tiling.height <= BOX ? WgmmaShape<1>::SHARED_BYTES : WgmmaShape<2>::SHARED_BYTES,
                  sharers};
    }

    /* Tries no cuts, a few, and those that just fill half the places or all. */
    void consider(const Tiling &tiling) {
        constexpr int SHORTEST = 3 * BOX, MOST_ROUNDS = 3;
        const double depth = tiling.mean.depth, room = places(tiling) / tiling.tiles;
        const bool uneven = work.gradient && work.experts > 1;
        consider(tiling, 0, 1);
        if (depth <= SHORTEST || room * MOST_ROUNDS < 2)
            return;
        for (int sharers = 2; sharers <= gpu_cluster_limit(device); sharers *= 2)
            if (sharers <= room && sharers * BOX <= depth)
                consider(tiling, 0, sharers);
        double last = 0;
        for (const double wanted : {2.0, 3.0, room / 2 - 0.7 * uneven, room - 0.7 * uneven}) {
            const double cuts = floor(work.gradient ? wanted : least(wanted, MOST_ROW_CUTS));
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

  public:
    TileLimits limits = {};
    double microseconds = INFINITY;

    /* pieces_of(width) counts the tiles along the right edge. Small tiles are tried only while
     * places are free. */
    template <class PiecesOf>
    WgmmaTiles(const gpu_device &device, const Workload &work, PiecesOf pieces_of)
        : device(device), work(work) {
        constexpr int NARROWER = TILE * 3 / 4;
        const int pieces = pieces_of(TILE), even = pieces_of(NARROWER) == pieces ? NARROWER : TILE;
        const double tallest = work.gradient ? double(work.height) : busiest;
        for (const int height : {2 * BOX, BOX, BOX / 2}) {
            if (height != BOX && tallest <= least(height, BOX))
                continue;
            const Tiling wide = tiling_of(height, even, pieces);
            if (height < BOX && wide.tiles > places(wide))
                break;
            consider(wide);
            if (wide.tiles <= places(wide) && pieces_of(HALF_TILE) > pieces)
                consider(tiling_of(height, HALF_TILE, pieces_of(HALF_TILE)));
        }
    }
};

#endif

/* Chooses the tiles of an f32 product, and the cuts of its depth, by the time that they would take.
 *
 * Small tiles and short cuts spread the work evenly, and leave little for the last block to finish
 * alone. But a small tile loads more for each multiply-add, and each cut has sums to be added. */
#ifndef MOE_PORTABLE_PRODUCTS_FMA_TILES_CUH
#define MOE_PORTABLE_PRODUCTS_FMA_TILES_CUH

#include <initializer_list>
#include <tuple>

#include "bias_gradient.cuh"
#include "fma_loop.cuh"
#include "row_product.cuh"

class FmaTiles {
    /* Microseconds, fitted to an H100. */
    static constexpr double SUM = 4.5e-6, LOAD = 1.4e-4;  /* a multiply-add; an operand's element */
    static constexpr double BLOCK = 0.5, RESULT = 1.2e-4; /* a block's start; a result's way out */
    static constexpr double LAUNCH = 2.2, PARTIAL = 2.2e-6; /* of the kernel that adds the cuts */
    static constexpr double CUT = 0.07;                     /* that one thread adds in its turn */

    /* A block with a processor to itself is this much slower than its share of a full one. The last
     * of many is alone for about this part of its time. */
    static constexpr double ALONE = 1.5, TAIL = 0.57;

    /* On the busiest processor, the blocks are this far from the mean towards the slowest. */
    static constexpr double UNLUCKY = 0.3;

    /* With this many of the largest tiles for each processor, nothing else is worth a thought. */
    static constexpr double PLENTY = 64;

    static constexpr int HEIGHTS = 4, HEIGHT_STEP = fused::HEIGHT / HEIGHTS;

    struct Size {
        double height, width, depth;

        /* For one step of the depth. */
        double microseconds() const {
            const double tall = most(height, 16), wide = most(width, 16);
            return most(tall * wide, 32 * 32) * SUM + (tall + wide) * LOAD;
        }
    };

    /* A call in tiles of one size. */
    struct Work {
        double tiles;
        Size mean, largest;
        double spare_cuts; /* on average, as each expert's rows end in a short one */
        double each_cut;

        /* Within one call, the rest is the same for every size. */
        auto varying() const {
            return std::tie(tiles, mean.height, mean.width, largest.height, largest.width);
        }
    };

    const gpu_device &device;
    TileLimits best = {};

    explicit FmaTiles(const gpu_device &device) : device(device) {}

    /* Blocks that start while an earlier kernel still runs crowd onto the processors that it has
     * left. If they are few, each claims enough shared memory to keep them evenly spread. */
    int shared_bytes(double sharers) const {
        constexpr int UNIT = 1024;
        if (sharers >= fused::BLOCKS)
            return fused::RING;
        return most((device.shared_bytes / (int(sharers) + 1) / UNIT + 2) * UNIT, fused::RING);
    }

    /* Tries no cuts, those that just fill each number of places, and those that cost as much as
     * they save. */
    void consider(int height, int width, const Work &work) {
        const double share = work.tiles / device.processors, depth = work.mean.depth;
        const double mean_step = work.mean.microseconds(),
                     slowest_step = work.largest.microseconds();
        const double sums = work.mean.height * work.mean.width, ends = BLOCK + sums * RESULT;
        /* Nothing ends sooner than an even spread of the work. */
        if (share * (depth * least(mean_step, slowest_step) + ends) >= best.microseconds)
            return;
        const double added = work.tiles * sums * PARTIAL + work.each_cut;
        const double uncut = ALONE * depth * slowest_step;
        const auto filling = [&](int places) { return floor(places / share - work.spare_cuts); };
        for (const double wanted :
             {1.0, filling(1), filling(2), filling(3), round(sqrt(uncut / added)),
              round(sqrt(TAIL * uncut / (added + share * ends)))}) {
            double length = ceil((wanted < 2 ? work.largest.depth : depth / wanted) / fused::DEEP) *
                            fused::DEEP;
            if (wanted != 1 && (wanted < 2 || length >= depth))
                continue;
            const bool is_cut = length < depth;
            const double cuts = !is_cut               ? 1
                                : work.spare_cuts > 0 ? depth / length + work.spare_cuts
                                                      : ceil(depth / length);
            const double sharers = ceil(share * cuts), mean = depth / cuts * mean_step + ends;
            const double slowest = least(length, work.largest.depth) * slowest_step;
            const double neighbour = mean + UNLUCKY * (slowest + ends - mean);
            const double alone = ALONE * slowest + ends;
            const double time =
                (sharers <= fused::BLOCKS ? most(alone, slowest + ends + (sharers - 1) * neighbour)
                                          : share * cuts * mean + TAIL * alone) +
                (is_cut ? LAUNCH + cuts * added : 0);
            if (time < best.microseconds)
                best = {height, width, is_cut ? int(length) : INT32_MAX, shared_bytes(sharers),
                        1,      time};
        }
    }

    /* The mean and the largest corner along an edge of `total` in `count` tiles. Corners go in
     * steps of 16. */
    static double mean_edge(double total, double count, double longest) {
        return least(total / count + 8, longest);
    }

    /* About the most rows that one of the experts has, under chance and some skew. */
    static double busiest(double rows, double experts) {
        const double mean = rows / experts;
        return most(least(mean * (2 + sqrt(experts)) / 3 + 3 * sqrt(mean) + 1, rows), 1);
    }

    /* A few more runs than likely, since one block too many waits for a whole turn. Experts of
     * about the same size all leave about the same part of their last run empty. */
    static double ample_count(const Runs &runs) {
        const double experts = runs.experts, mean = runs.rows / experts;
        const double whole = (mean - 0.5) / runs.length, spread = M_PI * sqrt(mean) / runs.length;
        const double empty = 0.5 + sin(2 * M_PI * whole) / M_PI * exp(-2 * spread * spread);
        const double likely =
            2 * mean > runs.length ? experts * (whole + empty) : double(runs.likely());
        return most(least(ceil(likely + sqrt(least(runs.rows, experts - 1)) / 4), runs.limit), 1);
    }

    /* Tries work_of(height, width) from the largest tiles down. Small calls come out alike in many
     * sizes, and it is they whose time on the host counts. */
    template <class WorkOf>
    TileLimits choose(int shortest, WorkOf work_of) {
        Work last = {};
        for (int width = TILE; width >= TILE / 4; width -= TILE / 4)
            for (int height = fused::HEIGHT; height >= shortest; height -= HEIGHT_STEP) {
                const Work work = work_of(height, width);
                if (work.varying() != last.varying())
                    consider(height, width, work);
                if (work.tiles >= PLENTY * device.processors)
                    return best;
                last = work;
            }
        return best;
    }

  public:
    template <class Epilogue>
    static TileLimits of_rows(const gpu_device &device, const typename Epilogue::Args &args) {
        const RowOperands operands = Epilogue::operands_of(args);
        const double outputs = double(operands.w.shape[1]), rows = double(operands.rows());
        const double depth = double(most<int64_t>(operands.w.shape[2], 1));
        const double most_rows = busiest(rows, double(operands.w.shape[0]));
        double runs_by_height[HEIGHTS];
        for (int i = 0; i < HEIGHTS; i++)
            runs_by_height[i] = ample_count(operands.runs((i + 1) * HEIGHT_STEP));
        return FmaTiles(device).choose(HEIGHT_STEP, [&](int height, int width) {
            const double runs = runs_by_height[height / HEIGHT_STEP - 1];
            const double pieces = pieces_of<Epilogue>(args, width),
                         tallest = least(most_rows, height);
            return Work{runs * pieces,
                        {mean_edge(rows, runs, tallest), mean_edge(outputs, pieces, width), depth},
                        {tallest, least(outputs, width), depth},
                        0,
                        CUT};
        });
    }

    static TileLimits of_columns(const gpu_device &device, const moe_matmul_wgrad_args &args) {
        const moe_tensor dw = as_stored(args.dw);
        const int64_t rows = row_count(args);
        const double experts = double(dw.shape[0]), tall = double(dw.shape[1]),
                     wide = double(dw.shape[2]);
        const double deepest = busiest(double(rows), experts);
        return FmaTiles(device).choose(fused::HEIGHT / 2, [&](int height, int width) {
            const double down = ceil(tall / height), along = ceil(wide / width);
            return Work{experts * down * along,
                        {mean_edge(tall, down, height), mean_edge(wide, along, width),
                         double(rows) / experts},
                        {least(tall, height), least(wide, width), deepest},
                        experts > 1 ? 0.5 : 0,
                        0};
        });
    }
};

#endif

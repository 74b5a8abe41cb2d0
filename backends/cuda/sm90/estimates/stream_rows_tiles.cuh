/* Chooses the streamed row product's tiles, and which factors it copies, by the time that they
 * would take. The constants are fitted together. */
#ifndef MOE_SM90_ESTIMATES_STREAM_ROWS_TILES_CUH
#define MOE_SM90_ESTIMATES_STREAM_ROWS_TILES_CUH

#include <initializer_list>

#include "../stream_rows/tiling.cuh"
#include "gemm_time.cuh"

namespace stream_rows {

class Tilings {
    const int processors;
    const Workload &work;
    const Shape &shape;
    const double rows = double(work.rows), depth = double(work.depth),
                 mean = rows / double(work.experts);
    const double streaming = work.streaming() + work.rereading();

    /* How many runs of one height there are, under an even routing and a skewed one. A run costs
     * nearly as much with few rows, so experts just over a multiple of the height count. */
    struct RunCount {
        int height;
        double even, skewed;
    };

    RunCount count_runs(int height) const {
        constexpr double TAIL = 2.1, TAIL_POWER = 1 / Workload::ZIPF, MOST_ADDED = 1.2;
        const double experts = double(work.experts), spread = 1 + (experts > 1) * sqrt(mean);
        const double nearest = most(round(mean / height), 1);
        const double over = 0.5 + (mean - nearest * height - 0.5) / (2 * spread);
        const double even = experts * (2 * spread > height ? mean / height + 0.5
                                                           : nearest + least(most(over, 0), 1));
        const double skewed = least(experts + TAIL * pow(work.hottest() / height, TAIL_POWER),
                                    most(even, MOST_ADDED * experts));
        return {height, even, experts > 1 ? skewed : even};
    }

    double tile(const Tiling &tiling, double runs) const {
        constexpr double TILE = 1.2, STEP = 0.17, PRODUCT = 0.073, SHIFT_A = 0.14, SHIFT_B = 0.13;
        constexpr double FINISH[] = {0.032, 0.087, 0.22};
        const Pieces &pieces = tiling.pieces;
        const double teams = least(rows / runs + HALF_BOX, tiling.height) / BOX;
        const double boxes = shape.boxes(pieces);
        const double columns =
            double(pieces.width - pieces.overlap) / pieces.count + pieces.overlap;
        return TILE +
               ceil(depth / BOX) *
                   (STEP + tiling.shifts_a * SHIFT_A * teams + tiling.shifts_b * SHIFT_B * boxes) +
               PRODUCT * teams * boxes * depth / BOX +
               FINISH[work.finish] * teams * columns * (1 + shape.paired) / BOX;
    }

    /* Memory's time, with the sectors of the results that are written in two parts: by one warp, or
     * else by two tiles. */
    double moving(const Pieces &pieces) const {
        constexpr double ADJOINING = 4.3e-5, APART = 6.4e-5;
        const double lines = rows * (work.finish == ACTIVATES_WITH_H ? 3 : 1);
        const double split = shape.in_sectors ? 0 : work.results.aligned ? lines / 2 : lines;
        return streaming + split * (pieces.count == 1 ? ADJOINING
                                    : pieces.overlap  ? APART
                                                      : APART * pieces.count);
    }

    void consider(Tiling tiling, const RunCount &runs) {
        constexpr double LAUNCH = 4.8, UNEVEN = 0.2, DRAWN_SKEWED = 0.25;
        const double memory = moving(tiling.pieces);
        const auto given = [&](double count) {
            const double rounds =
                ceil(count * tiling.pieces.count / processors) + (work.experts > 1) * UNEVEN;
            const double busy = rounds * tile(tiling, count);
            return sqrt(busy * busy + memory * memory);
        };
        const double copied = (shape.shifts_a != tiling.shifts_a) * work.left.elements +
                              (shape.shifts_b != tiling.shifts_b) * work.right.elements;
        tiling.microseconds = LAUNCH + (1 - DRAWN_SKEWED) * given(runs.even) +
                              DRAWN_SKEWED * given(runs.skewed) + Workload::copying(copied);
        if (tiling.microseconds < best.microseconds)
            best = tiling;
    }

    /* Only long experts repay a copy of the weight. */
    void consider_copies(const Pieces &pieces, const RunCount &runs) {
        constexpr double LONG = 500;
        for (int a = shape.shifts_a; a >= 0; a--)
            for (int b = shape.shifts_b; b >= (shape.shifts_b && mean <= LONG); b--)
                consider({runs.height, pieces, a > 0, b > 0}, runs);
    }

    /* The fewest pieces for three boxes or two, and as many as fill the blocks' last round. */
    void consider_pieces(const RunCount &runs, int overlap) {
        const auto fewest = [&](int boxes) {
            return most(ceil_div(shape.width - overlap, (boxes * BOX >> shape.paired) - overlap),
                        1);
        };
        const int wide = fewest(BOXES), narrow = fewest(BOXES - 1);
        const double filling = floor(ceil(runs.even * wide / processors) * processors / runs.even);
        int last = overlap > 0;
        for (const int count : {wide, int(least(filling, narrow)), narrow}) {
            if (count > last)
                consider_copies({shape.width, count, overlap}, runs);
            last = most(last, count);
        }
    }

  public:
    Tiling best = {0, {1, 1, 0}}; /* at first none, which would never end */

    Tilings(const gpu_device &device, const Workload &work, const Shape &shape)
        : processors(device.processors), work(work), shape(shape) {
        for (int height = EDGE; height > (mean > 2 * BOX ? BOX : 0); height -= BOX) {
            const RunCount runs = count_runs(height);
            consider_pieces(runs, 0);
            if (!shape.in_sectors)
                consider_pieces(runs, SECTOR);
        }
    }

    /* Whether the best should end before a kernel of this estimate. Those are too low at short
     * depths, and for results with h. An aligned activation would also have led a chain on the
     * GEMM. */
    bool beats(double rival) const {
        constexpr double MARGINS[] = {0.9, 0.86, 0.99}, USUAL_DEPTH = 256, POWER = -0.055;
        const bool leads = shape.paired && !shape.shifts_a && !shape.shifts_b;
        return best.microseconds + leads * (GemmTime::LAUNCH + GemmTime::SCHEDULE) <
               rival * MARGINS[work.finish] * pow(depth / USUAL_DEPTH, POWER);
    }
};

} // namespace stream_rows

#endif

/* Chooses the streamed gradient's tiles and shares, by the time that they would take. The constants
 * are fitted together, but for ADDED, which is about two waits for memory at each patch. */
#ifndef MOE_SM90_ESTIMATES_STREAM_TILES_CUH
#define MOE_SM90_ESTIMATES_STREAM_TILES_CUH

#include <initializer_list>

#include "../gemm_setup.cuh"
#include "../stream/layout.cuh"
#include "workload.cuh"

namespace stream {

struct Tiling {
    bool g_is_a, a_along_rows; /* of dw */
    TilePieces a, b;
    int n, shares, groups;
    double microseconds = INFINITY;

    int64_t tiles() const { return int64_t(a.count()) * b.count(); }
};

class Tilings {
    static constexpr double CACHED_BYTES = 3.3e7, BYTE = 2.9e-7;

    struct Operand {
        int width;
        bool aligned;
        bool splits_sectors;   /* every other row starts in the middle of one */
        double bytes, repeats; /* of each stored row, after the first */

        Operand(const moe_tensor &stored, double rows)
            : width(int(stored.shape[1])), aligned(rows_aligned(stored, VECTOR_BYTES)),
              splits_sectors(aligned && !in_sectors(stored)),
              bytes(least(double(stored.shape[0]), rows) * width * ELEMENT_BYTES),
              repeats(most(rows / double(most(stored.shape[0], 1)) - 1, 0)) {}

        double missed(double passes) const {
            return Workload::missed(repeats, bytes, CACHED_BYTES * passes);
        }
    };

    const int processors;
    const Workload work;
    const double rows = double(work.rows), experts = double(work.experts),
                 used = work.runs(INT32_MAX);
    const Operand g, x;
    const bool g_along_rows; /* of dw */
    const bool accumulates;

    /* A slice's way through a block. The math warps and the loads overlap in part. */
    static double slice(const Tiling &tiling, const Operand &a, const Operand &b) {
        constexpr double SLICE = 0.065, BAND_READ = 0.02, BY_ELEMENTS = 0.022, PRODUCT = 1.2e-4;
        constexpr double COPY = 2.8e-4, SHIFT = 6.7e-4;
        const double math =
            SLICE +
            ceil_div(tiling.a.length, BAND_COLUMNS) * (BAND_READ + !a.aligned * BY_ELEMENTS) +
            PRODUCT * ceil_div(tiling.a.length, BOX) * tiling.n;
        const double loads = COPY * tiling.a.length + (COPY + !b.aligned * SHIFT) * tiling.b.length;
        return sqrt(math * math + loads * loads);
    }

    /* The ends of a block's experts. Adding to dw waits for memory at every patch. */
    double finishing(const Tiling &tiling) const {
        constexpr double END = 0.055, SUM = 1.4e-4, SINGLE = 2.6e-5, SINGLE_ALONG_A = 4.8e-5,
                         ADDED = 5e-4;
        const double sums = double(tiling.a.length) * tiling.b.length, cuts = tiling.shares - 1;
        const double singles = tiling.a_along_rows ? SINGLE_ALONG_A : SINGLE;
        const double each = END + (SUM + !work.results.aligned * singles) * sums;
        return ((experts + cuts) * each + accumulates * most(used - cuts, 0) * ADDED * sums) /
               tiling.shares;
    }

    /* Blocks keep to the order of the tokens as far as each expert has several. Every pass of the
     * blocks over the rows reads some of A's columns, and all of B. */
    double memory(const Tiling &tiling, const Operand &a, const Operand &b, double passes) const {
        constexpr double ORDER = 1.9;
        const double each = tiling.shares / experts;
        const double missed = (a.missed(passes) + b.missed(passes)) / (1 + ORDER * each * each);
        return BYTE * (a.bytes + passes * b.bytes + missed + work.results.bytes());
    }

    void consider(Tiling tiling, const Operand &a, const Operand &b) {
        constexpr double LAUNCH = 6.8, STEP = 0.11, FIRST_COPY = 7.4e-5, ADD = 1.6,
                         PARTIAL = 1.7e-6;
        const double passes = double(ceil_div(tiling.tiles() * tiling.shares, processors));
        const double groups = (rows / GROUP_ROWS + used / 2) / tiling.shares;

        /* Longer steps are fewer, but the first is awaited. */
        const double first_group = FIRST_COPY * GROUP_ROWS * (tiling.a.length + tiling.b.length);
        tiling.groups =
            most(int(least(round(sqrt(STEP * passes * groups / first_group)),
                           StageLayout(tiling.a.length, tiling.b.length, b.aligned).most_groups())),
                 1);

        const double busy = first_group * tiling.groups +
                            passes * (groups * (2 * slice(tiling, a, b) + STEP / tiling.groups) +
                                      finishing(tiling));
        const double moving = memory(tiling, a, b, passes);
        const double partials = tiling.shares - 1 + least(experts, tiling.shares - 1);
        tiling.microseconds = LAUNCH + sqrt(busy * busy + moving * moving) +
                              (partials > 0 ? ADD + PARTIAL * partials * a.width * b.width : 0);
        if (tiling.microseconds < best.microseconds)
            best = tiling;
    }

    /* Several passes have more shares, and so keep to the order of the tokens. */
    void consider_passes(Tiling tiling, const Operand &a, const Operand &b) {
        if (tiling.tiles() > UINT16_MAX)
            return;
        for (const int passes : {1, 2, 3, 4, 8}) {
            const int shares = most(processors / int(ceil_div(tiling.tiles(), passes)), 1);
            if (shares > tiling.shares) {
                tiling.shares = shares;
                consider(tiling, a, b);
            }
            if (a.missed(1) == 0)
                return;
        }
    }

    static TilePieces even_pieces(int width, int64_t count, int unit) {
        return {width, int(ceil_div(width, count * unit)) * unit};
    }

    /* More tiles along A than it takes leave fewer partials. */
    void consider_as_a(const Operand &a, const Operand &b) {
        constexpr int FEWEST = 48; /* columns that either is cut to */
        const bool g_is_a = &a == &g, a_along_rows = g_is_a == g_along_rows;
        int last = 0;
        for (const int n : WIDTHS) {
            const TilePieces across = even_pieces(b.width, ceil_div(int64_t(b.width), n), CHUNK);
            if (across.length == last || (n < FEWEST && n < b.width))
                continue;
            last = across.length;
            const int64_t fewest = ceil_div(int64_t(a.width), most_columns(n));
            for (const int64_t count : {fewest, fewest + 1, most(2 * fewest, 3), 4 * fewest})
                if (count == fewest || a.width >= count * FEWEST)
                    consider_passes({g_is_a, a_along_rows,
                                     even_pieces(a.width, count, WARP_COLUMNS), across, n, 0, 0},
                                    a, b);
        }
    }

  public:
    Tiling best = {};

    Tilings(const void *device, const moe_matmul_wgrad_args &args)
        : processors(device_of(device).processors), work(Workload::of(args)), g(args.g, rows),
          x(args.x, rows), g_along_rows(is_transposed(args.dw)), accumulates(args.accumulate) {
        consider_as_a(g, x);
        consider_as_a(x, g);
    }

    /* Whether the best should end well before a kernel of this estimate. That leaves out what its
     * gather loses to tokens that miss L2, and to sectors that it reads twice. */
    bool beats(double rival) const {
        constexpr double MARGIN = 0.92, MISSED = 3.2e-7, SPLIT = 1.5e-7;
        const auto lost = [&](const Operand &factor) {
            const bool splits = factor.splits_sectors && factor.repeats > 0;
            return MISSED * factor.missed(1) + splits * SPLIT * (1 + factor.repeats) * factor.bytes;
        };
        return best.microseconds < MARGIN * hypot(rival, lost(g) + lost(x));
    }
};

} // namespace stream

#endif

/* A product as far as its time depends on it. The estimates that choose among Hopper's kernels, and
 * among their tiles, are in microseconds, and fitted to an H100. */
#ifndef MOE_SM90_ESTIMATES_WORKLOAD_CUH
#define MOE_SM90_ESTIMATES_WORKLOAD_CUH

#include "portable/products/activate.cuh"
#include "portable/products/bias_gradient.cuh"
#include "portable/products/differentiate.cuh"
#include "portable/products/store.cuh"

/* What an epilogue does with the sums. A cost that depends on it is an array of FINISHES. */
enum Finish { STORES, ACTIVATES, ACTIVATES_WITH_H, DIFFERENTIATES, FINISHES };

struct Workload {
    struct Stored {
        double elements;
        int element_bytes;
        bool aligned;

        explicit Stored(const moe_tensor &rows)
            : elements(double(moe_elements(&rows))), element_bytes(moe_dtype_bytes(rows.dtype)),
              aligned(rows_aligned(rows, VECTOR_BYTES)) {}

        double bytes() const { return elements * element_bytes; }
    };

    Finish finish;
    bool gradient; /* then an expert's rows are the depth, and else the left edge */
    const moe_tensor &offsets;
    int64_t rows, experts;
    int64_t height, width, depth; /* of the whole, but for the one that is the rows */
    Stored left, right, results;

    static Workload of(const moe_matmul_args &args) {
        return of_rows(STORES, Store::operands_of(args), Stored(args.out));
    }

    static Workload of(const moe_matmul_act_args &args) {
        return of_rows(moe_present(&args.h) ? ACTIVATES_WITH_H : ACTIVATES,
                       Activate::operands_of(args), Stored(args.a));
    }

    static Workload of(const moe_matmul_act_grad_args &args) {
        Stored dh(args.dh);
        dh.aligned = Differentiate::takes_vectors(args);
        return of_rows(DIFFERENTIATES, Differentiate::operands_of(args), dh);
    }

    /* The left factor gives the rows of dw as it is stored. */
    static Workload of(const moe_matmul_wgrad_args &args) {
        const bool swap = is_transposed(args.dw);
        const moe_tensor dw = as_stored(args.dw);
        const Stored left(swap ? args.x : args.g), right(swap ? args.g : args.x);
        return {STORES,      true, args.offsets, row_count(args), dw.shape[0], dw.shape[1],
                dw.shape[2], 0,    left,         right,           Stored(dw)};
    }

    double runs(int length) const {
        return double(most<int64_t>(runs_of(offsets, rows, length, false).likely(), 1));
    }

    /* About the most rows that one expert has, under chance and a little skew. */
    double busiest() const {
        constexpr double SKEW = 0.066, CHANCE = 1.9;
        const double mean = double(rows) / double(experts);
        return least(mean * (1 + SKEW * (sqrt(double(experts)) - 1)) + CHANCE * sqrt(mean),
                     double(rows));
    }

    static constexpr double ZIPF = 0.6; /* the power by which skewed loads fall with their rank */

    /* The same under Zipf's law, where the busiest of 64 experts has 5.5 times the mean. */
    double hottest() const {
        return double(rows) * (1 - ZIPF) / (pow(double(experts), 1 - ZIPF) - ZIPF);
    }

    static constexpr double SKEWED = 0.5; /* the chance of that */

    /* The matrices that are added if experts are cut to this length, given the rows of the busiest.
     * An expert that is no longer has none, but is looked at. */
    double partials(double length, double most_rows) const {
        constexpr double LOOK = 0.2;
        const double each = double(rows) / double(experts) / length;
        return most(double(experts) * (each >= 1 ? each + 0.5 : LOOK),
                    most_rows > length ? LOOK * double(experts) + 2 * most_rows / length : 0);
    }

    double sums() const { return double(gradient ? experts * height : rows) * double(width); }

    static constexpr double BYTES = 3.1e6; /* that memory moves in a microsecond */

    /* Reading the factors, and moving the results' bytes this many times. */
    double streaming(double times) const {
        const double used = gradient ? 1 : runs(INT32_MAX) / double(experts);
        return (left.bytes() + used * right.bytes() + times * results.bytes()) / BYTES;
    }

    /* Likewise, with the epilogue's own traffic. */
    double streaming() const {
        constexpr double TIMES[FINISHES] = {1, 1, 3, 2.5};
        return streaming(TIMES[finish]);
    }

    /* The bytes that miss L2, if it keeps so many of a factor that is read again in any order. */
    static double missed(double repeats, double bytes, double kept) {
        return repeats * most(bytes - kept, 0);
    }

    /* Reading those of the left factor. */
    double rereading() const {
        constexpr double KEPT = 2e7;
        const double repeats = double(rows * depth) / left.elements - 1;
        return missed(most(repeats, 0), left.bytes(), KEPT) / BYTES;
    }

    /* Finding a tile's rows among the offsets. */
    double finding() const {
        constexpr double OFFSETS = 0.33, EXPERT = 0.011, TABLES = 200;
        return moe_present(&offsets) ? OFFSETS + EXPERT * least(double(experts), TABLES) : 0;
    }

    /* The kernel that adds this many partial sums of a depth that is cut. */
    static double adding(double partials) {
        constexpr double LAUNCH = 2.4, PARTIAL = 2.4e-6;
        return LAUNCH + PARTIAL * partials;
    }

    /* The kernel that adds the parts of dscale. */
    double adding_dscale() const {
        constexpr double LAUNCH = 2.5;
        return finish == DIFFERENTIATES ? LAUNCH : 0;
    }

    /* The kernel that makes padded copies. */
    static double copying(double elements) {
        constexpr double LAUNCH = 1.7, ELEMENT = 1.7e-6;
        return elements > 0 ? LAUNCH + ELEMENT * elements : 0;
    }

  private:
    static Workload of_rows(Finish finish, const RowOperands &operands, Stored results) {
        const moe_tensor &w = operands.w;
        return {finish,     false,      operands.offsets,   operands.rows(),      w.shape[0], 0,
                w.shape[1], w.shape[2], Stored(operands.x), Stored(as_stored(w)), results};
    }
};

#endif

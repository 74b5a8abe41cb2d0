/* A product as far as its time depends on it. The estimates that choose between the GEMM and the
 * wgmma loop, and among the loop's tiles, are in microseconds, and fitted to an H100. */
#ifndef MOE_SM90_WORKLOAD_CUH
#define MOE_SM90_WORKLOAD_CUH

#include "portable/products/bias_gradient.cuh"
#include "portable/products/row_product.cuh"

/* What an epilogue does with the sums. */
enum class Finish { STORE, ACTIVATE, DIFFERENTIATE };

struct Workload {
    struct Factor {
        double elements;
        bool aligned;

        explicit Factor(const moe_tensor &stored)
            : elements(double(moe_elements(&stored))), aligned(rows_aligned(stored, VECTOR_BYTES)) {
        }
    };

    Finish finish;
    bool gradient; /* then an expert's rows are the depth, and else the left edge */
    const moe_tensor &offsets;
    int64_t rows, experts;
    int64_t height, width, depth; /* of the whole, but for the one that is the rows */
    Factor left, right;

    static Workload of_rows(const RowOperands &operands, Finish finish) {
        const moe_tensor &w = operands.w;
        return {finish, false,      operands.offsets, operands.rows(),    w.shape[0],
                0,      w.shape[1], w.shape[2],       Factor(operands.x), Factor(as_stored(w))};
    }

    /* The left factor gives the rows of dw as it is stored. */
    static Workload of_columns(const moe_matmul_wgrad_args &args) {
        const bool swap = is_transposed(args.dw);
        const moe_tensor dw = as_stored(args.dw);
        return {Finish::STORE,
                true,
                args.offsets,
                row_count(args),
                dw.shape[0],
                dw.shape[1],
                dw.shape[2],
                0,
                Factor(swap ? args.x : args.g),
                Factor(swap ? args.g : args.x)};
    }

    double runs(int length) const {
        return double(most<int64_t>(runs_of(offsets, rows, length, false).likely(), 1));
    }

    /* About the most rows that one expert has, under chance and a little skew. */
    double busiest() const {
        const double mean = double(rows) / double(experts);
        return least(mean * (0.9 + 0.1 * sqrt(double(experts))) + 3 * sqrt(mean), double(rows));
    }

    double sums() const { return double(gradient ? experts * height : rows) * double(width); }

    /* Reading the factors, and the epilogue's traffic. */
    double streaming() const {
        constexpr double ELEMENTS = 1.46e6, FOR_EACH_SUM[] = {1, 1.25, 5};
        const double used = gradient ? 1 : runs(INT32_MAX) / double(experts);
        return (left.elements + used * right.elements + FOR_EACH_SUM[int(finish)] * sums()) /
               ELEMENTS;
    }

    /* The kernel that adds this many partial sums of a depth that is cut. */
    static double adding(double partials) { return 2 + 2e-6 * partials; }

    /* The kernel that adds the parts of dscale. */
    double adding_dscale() const { return finish == Finish::DIFFERENTIATE ? 3 : 0; }

    /* The kernel that makes padded copies. */
    static double copying(double elements) { return elements > 0 ? 0.35 + elements / 6e5 : 0; }
};

#endif

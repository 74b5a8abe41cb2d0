/* The epilogue of matmul. */
#ifndef MOE_PORTABLE_PRODUCTS_STORE_CUH
#define MOE_PORTABLE_PRODUCTS_STORE_CUH

#include "row_product.cuh"
#include "write_sums.cuh"

struct Store : PlainEpilogue {
    using Args = moe_matmul_args;

    AnyFloats out;

    static RowOperands operands_of(const Args &args) {
        return {args.x, args.index, args.offsets, args.w, args.bias, !args.skip_unowned};
    }

    Store(const Args &args, int longest_edge, float *)
        : PlainEpilogue{{int(args.out.shape[1]), longest_edge}}, out(floats_of(args.out)) {}

    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        write_sums_as<THREADS, T>(out, run.rows, pieces[number]);
    }
};

#endif

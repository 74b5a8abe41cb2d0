/* w[e] x[r] for every row: what matmul, matmul_act and matmul_act_grad have in common. A block
 * takes one run of rows by one piece of the outputs. The epilogue says which, and what follows:
 *
 *     int width;                                 the outputs of a row
 *     int piece;                                 those that a block takes
 *     Edge weight_edge(Range outputs) const;      the rows of w that they need
 *     void finish<Loop>(Run, Range outputs) const;
 *
 * If the depth is cut, blockIdx.z says which cut a block takes.
 */
#ifndef MOE_PORTABLE_PRODUCTS_ROW_PRODUCT_CUH
#define MOE_PORTABLE_PRODUCTS_ROW_PRODUCT_CUH

#include "tensor_loop.cuh"

struct RowProduct {
    Matrices x, w;
    const int32_t *index;
    Runs runs;
    uint32_t *fault;
    int depth, cut_length;
};

template <class Loop, class Epilogue>
__global__ void __launch_bounds__(Loop::THREADS, Loop::BLOCKS)
    multiply_rows(RowProduct product, Epilogue epilogue, int pieces) {
    await_earlier_kernels();
    if (block_number() >= unsigned(product.runs.limit) * pieces)
        return;
    const Place place = place_in_bands(block_number(), product.runs.limit, pieces);
    const Run run = product.runs[place.row];
    if (run.rows.count == 0)
        return;
    const Range outputs = piece_of(epilogue.width, epilogue.piece, place.column);

    /* Unowned rows are a product of no depth, which reads no index. */
    const bool owned = run.expert >= 0;
    const Operand x = {product.x.first, owned ? product.index : nullptr,
                       product.x.rows,  product.x.columns,
                       product.fault,   Edge::of(run.rows)};
    const Operand w = {
        product.w[owned ? run.expert : 0], nullptr, product.w.rows, product.w.columns, nullptr,
        epilogue.weight_edge(outputs)};
    Loop::multiply(x, w, owned ? piece_of(product.depth, product.cut_length, blockIdx.z) : Range{});
    epilogue.template finish<Loop>(run, outputs);
}

/* The operands of a call, on the host. */
struct RowOperands {
    const moe_tensor &x, &index, &offsets, &w;
    bool with_unowned;
    int cuts = 1; /* of the depth, at most */

    Runs runs(int length = TILE) const {
        return runs_of(offsets, (moe_present(&index) ? index : x).shape[0], length, with_unowned);
    }

    bool suit_tensor_loop() const {
        return x.dtype != MOE_F32 && loads_in_vectors(x) && loads_in_vectors(as_stored(w));
    }

    /* Whole slices of any dtype. */
    int cut_length() const {
        return int(
            least(ceil_div(w.shape[2], int64_t(cuts) * SLICE<bf16>) * SLICE<bf16>, w.shape[2]));
    }
    int cut_count() const { return int(ceil_div(w.shape[2], cut_length())); }

    /* Enqueues the tables of runs, and describes the product for a kernel. */
    moe_status prepare(const moe_launch *launch, int run_length, RowProduct &product) const {
        product = {matrices_of(x),   matrices_of(as_stored(w)), data_of<int32_t>(index),
                   runs(run_length), device_of(launch).fault,   int(w.shape[2]),
                   cut_length()};
        return product.runs.tabulate(launch);
    }

    /* `Plain` and `Transposed` are the main loops for the two layouts of w. */
    template <class Plain, class Transposed, class Epilogue>
    moe_status multiply(const moe_launch *launch, const Epilogue &epilogue) const {
        RowProduct product;
        if (const moe_status status = prepare(launch, TILE, product))
            return status;
        const int64_t pieces = ceil_div(int64_t(epilogue.width), epilogue.piece);
        dim3 grid = grid_of(product.runs.limit * pieces);
        grid.z = cut_count();
        return enqueue(launch,
                       is_transposed(w) ? multiply_rows<Transposed, Epilogue>
                                        : multiply_rows<Plain, Epilogue>,
                       grid, Plain::THREADS, RING_BYTES, product, epilogue, int(pieces));
    }

    template <template <class, bool> class Loader = VectorLoader, class Epilogue>
    moe_status multiply_on_tensor_loop(const moe_launch *launch, const Epilogue &epilogue) const {
        return with_half_type(x.dtype, [&](auto tag) {
            using T = typename decltype(tag)::type;
            return multiply<TensorLoop<T, false, false, Loader>,
                            TensorLoop<T, false, true, Loader>>(launch, epilogue);
        });
    }
};

#endif

/* What the host side of every product has in common. */
#ifndef MOE_SM90_GEMM_SETUP_CUH
#define MOE_SM90_GEMM_SETUP_CUH

#include "gemm_shape.cuh"
#include "plain_swiglu.cuh"
#include "portable/products/halves.cuh"
#include "portable/products/padding.cuh"
#include "portable/products/partials.cuh"
#include "wide.cuh"

/* Enqueues the chain, after the kernel that writes its schedule if it has one. */
moe_status enqueue_chain(const moe_launch *launch, Chain &chain, const MapMaker &maps,
                         int32_t dtype);

/* Whether this many gathered rows repeat the rows of an x that L2 cannot hold. */
inline bool rereads_past_l2(const moe_tensor &x, int64_t rows) {
    constexpr int CACHED_BYTES = 24 << 20;
    return rows >= 2 * x.shape[0] && moe_elements(&x) * ELEMENT_BYTES > CACHED_BYTES;
}

/* Whether an epilogue can move this tensor's rows in whole chunks. An absent one needs nothing. */
inline bool chunked(const moe_tensor &tensor) {
    return !moe_present(&tensor) ||
           (mappable(tensor) && tensor.shape[tensor.rank - 1] % CHUNK == 0);
}

/* Whether a bias, or each half of a paired one, can be read in words. An absent one can. */
inline bool in_pairs(const moe_tensor &bias, bool paired) {
    return !moe_present(&bias) ||
           (rows_aligned(bias, sizeof(uint32_t)) && (bias.shape[1] >> paired) % 2 == 0);
}

inline bool has_unaligned_results(const moe_matmul_act_args &args) {
    return !chunked(args.h) || !chunked(args.a);
}

/* Under a short k, the epilogue's one warpgroup would outlast the product: soonest if its threads
 * must also store the rows. With an aligned h, memory is slower than either. */
inline bool teams_activate(const moe_matmul_act_args &args) {
    const int steps = has_unaligned_results(args) ? 8 : moe_present(&args.h) ? 0 : 2;
    return is_paired(args) && PlainSwiglu::serves(args.activation) &&
           args.w.shape[2] <= steps * BOX;
}

inline void set_a(Product &product, MapMaker &maps, const moe_tensor &x, const moe_tensor &index) {
    product.shifted = is_shifted(x, index);
    if (!moe_present(&index) && !product.shifted) {
        product.a_map = maps.ragged(x);
        return;
    }
    product.index = data_of<const int32_t>(index);
    product.source = data_of<const char>(x);
    product.source_stride = uint32_t(x.stride[0] * ELEMENT_BYTES);
    product.source_rows = int(x.shape[0]);
}

/* The schedule starts the scratch. */
inline Schedule *schedule_in(const moe_launch *launch, bool wanted) {
    return wanted ? static_cast<Schedule *>(moe_address(launch->scratch)) : nullptr;
}

inline int64_t schedule_bytes(bool grouped, int64_t bands) {
    return grouped ? int64_t(sizeof(Schedule) + bands * sizeof(Band)) : 0;
}

/* What enqueue_into needs, given the bands of a schedule if k is not cut. */
inline int64_t scratch_bytes_of(const GemmShape &shape, const GemmCut &cut, int64_t bands) {
    if (!shape.has_runs(cut))
        return schedule_bytes(moe_present(&shape.work.offsets), bands);
    const Runs runs = shape.runs_of_k(cut);
    const int64_t rows = shape.c.shape[shape.c.rank - 2], columns = shape.c.shape[shape.c.rank - 1];
    return schedule_bytes(runs.grouped, runs.limit) + runs.table_bytes() +
           runs.limit * rows * in_quads(columns) * int64_t(sizeof(float));
}

/* The copy engine writes a row box by box, which splits a sector at each of them if the row does
 * not start on one. Threads write it whole, and under a short k that decides. */
inline bool threads_are_sooner(const Product &product, const moe_tensor &c) {
    const int64_t depth = product.weight_gradient ? product.rows / c.shape[0] : product.k_width;
    return !rows_aligned(c, SECTOR_BYTES) && c.shape[c.rank - 1] >= TILE_M && depth <= TILE_M;
}

inline bool is_rounded(const moe_tensor &c, bool accumulate) { return is_16_bit(c) && !accumulate; }

/* `c` is C, or its transpose, with contiguous rows. */
inline Target target_of(const moe_tensor &c, bool accumulate) {
    return {{data_of(c), c.stride[c.rank - 2], c.dtype},
            c.rank == 3 ? c.stride[0] : 0,
            rows_aligned(c, QUAD * moe_dtype_bytes(c.dtype)) && c.shape[c.rank - 1] % QUAD == 0,
            accumulate};
}

inline void set_c(Product &product, MapMaker &maps, const moe_tensor &c, bool accumulate,
                  bool prefers_threads = false) {
    const bool rounds = is_rounded(c, accumulate);
    product.first_rounded = rounds ? 0 : INT32_MAX;
    product.c = target_of(c, accumulate);
    product.stores = rounds ? chunked(c) && !prefers_threads
                            : c.dtype == MOE_F32 && product.c.quads && mappable(c);
    product.output = !rounds ? WIDE : product.stores ? STORE : UNALIGNED;
    if (product.stores)
        product.c_maps[0] = c.rank == 3 ? maps.stack(c) : maps.ragged(c);
}

/* Enqueues a chain whose first product has this shape and cut. Any runs of k go to the scratch
 * first, after any schedule and its table of runs. */
inline moe_status enqueue_into(const moe_launch *launch, Chain &chain, MapMaker &maps,
                               const GemmShape &shape, const GemmCut &cut, bool accumulate,
                               int32_t dtype) {
    const moe_tensor &c = shape.c;
    Product &product = chain.links[0];
    if (product.runs == 1) {
        set_c(product, maps, c, accumulate, threads_are_sooner(product, c));
        return enqueue_chain(launch, chain, maps, dtype);
    }
    Runs runs = shape.runs_of_k(cut);
    const int64_t rows = c.shape[c.rank - 2], columns = c.shape[c.rank - 1];
    moe_mem partials = launch->scratch;
    partials.offset += uint64_t(schedule_bytes(runs.grouped, runs.limit));
    if (chain.schedule) {
        runs.place_tables(partials);
        chain.row_runs = runs;
    }
    partials.offset += uint64_t(runs.table_bytes());
    set_c(product, maps, moe_matrices(partials, MOE_F32, product.runs, rows, in_quads(columns)),
          false);
    chain.whole = target_of(c, accumulate);
    if (is_rounded(c, accumulate))
        product.first_rounded = product.runs;
    const moe_status status = enqueue_chain(launch, chain, maps, dtype);
    return status != MOE_OK
               ? status
               : add_partials(launch, static_cast<const float *>(product.c.rows.data),
                              int(in_quads(columns)), runs, matrices_of(c), accumulate);
}

#endif

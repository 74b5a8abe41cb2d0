/* How the GEMM sees a product whose m runs along rows. */
#ifndef MOE_SM90_ROW_FACTORS_CUH
#define MOE_SM90_ROW_FACTORS_CUH

#include "estimates/gemm_time.cuh"

struct RowFactors {
    const moe_tensor &x, &index, &offsets, &w, &bias;
    int64_t rows;
    bool paired;
    int runs = 1;

    static RowFactors of(const void *device, const moe_matmul_args &args) {
        const bool cuts = args.out.dtype == MOE_F32 && !moe_present(&args.offsets) &&
                          !moe_present(&args.index); /* as runs end in f32 */
        const int64_t rows = args.out.shape[0];
        const int runs =
            cuts ? run_count(rows, args.w.shape[1], args.w.shape[2], clusters_of(device)) : 1;
        return {args.x, args.index, args.offsets, args.w, args.bias, rows, false, runs};
    }

    static RowFactors of(const void *, const moe_matmul_act_args &args) {
        return {args.x,    args.index,      args.offsets,   args.w,
                args.bias, args.a.shape[0], is_paired(args)};
    }

    static RowFactors of(const void *, const moe_matmul_act_grad_args &args) {
        static const moe_tensor no_bias = {};
        return {args.g, args.index, args.offsets, args.w, no_bias, args.h.shape[0], false};
    }

    int experts() const { return int(w.shape[0]); }

    bool within_limits() const {
        return countable(rows, experts(), 1, w.shape[1]) && w.shape[2] <= INT32_MAX / 4;
    }

    bool acceptable(const void *device) const {
        return is_hopper(device) && loads_in_place(x, index, w) && mappable(as_stored(w)) &&
               within_limits() && in_pairs(bias, paired) && halves_aligned(w, paired);
    }

    int64_t bands() const { return rows / TILE_M + experts() + 2; }

    int64_t scratch_bytes() const {
        return runs > 1 ? cut_scratch_bytes(dense_runs(runs), rows, w.shape[1])
                        : schedule_bytes(moe_present(&offsets), bands());
    }

    template <class T>
    T *after_scratch(const moe_launch *launch) const {
        return reinterpret_cast<T *>(static_cast<char *>(moe_address(launch->scratch)) +
                                     scratch_bytes());
    }

    /* An expert's rows are in the order of their tokens. So if each pass over the experts takes a
     * share of their rows, its tokens stay in L2 for all that read them. It reads the weights
     * again, which only narrow and long experts repay. */
    int passes() const {
        constexpr int PASSES = 32, WIDEST = 6 * BOX, ROWS_PER_COLUMN = 24;
        const bool repays = rereads_past_l2(x, rows) && w.shape[1] <= WIDEST &&
                            rows / experts() >= ROWS_PER_COLUMN * most<int64_t>(w.shape[1], BOX);
        return repays ? PASSES : 1;
    }

    Product cut(const void *device) const {
        Product product = {};
        product.rows = int(rows);
        product.n_width = int(w.shape[1]) >> paired;
        product.k_width = int(w.shape[2]);
        product.paired = paired;
        product.runs = runs;
        product.passes = passes();
        product.run_steps = ceil_div(ceil_div(product.k_width, BOX), runs);
        product.m_tiles = int(ceil_div(rows, TILE_M));
        cut_n(product, most<int64_t>(product.m_tiles * runs, least(rows, experts()) / 2),
              clusters_of(device));
        return product;
    }

    double microseconds(const void *device, const Workload &work, const moe_tensor &out) const {
        if (!within_limits())
            return INFINITY;
        const Product product = cut(device);
        const double depth = double(work.depth) / runs;
        const bool w_in_place = work.right.aligned && halves_aligned(w, paired);
        GemmTime time = {device,
                         work,
                         product,
                         out,
                         double(runs),
                         depth,
                         w_in_place ? 0 : work.right.elements,
                         double(runs)};
        time.add_a(x, index, loads_in_place(x, index, w));
        return time.microseconds(depth);
    }

    /* All but where the result goes. */
    Product describe(const void *device, MapMaker &maps) const {
        Product product = cut(device);
        set_a(product, maps, x, index);
        product.b_map = maps.stack(as_stored(w));
        product.b_major = w.stride[2] == 1 ? K_MAJOR : MN_MAJOR;
        product.bias = rows_of<const uint16_t>(bias);
        product.bias_width = int(bias.shape[1]) >> paired;
        return product;
    }

    Groups groups(bool zero_unowned = false) const {
        return {data_of<const int32_t>(offsets), experts(), zero_unowned, dense_runs(runs)};
    }
};

#endif

/* The weight gradient: a product whose k runs along an expert's rows. */
#include "gemm_setup.cuh"

namespace {

struct WeightGradient {
    const moe_tensor &a, &index, &b;
    moe_tensor c; /* dw as [experts, m, n] */
    int64_t rows;

    /* A is the gathered operand. Or else B runs along the rows of a dw that threads must store, or
     * else A is the wider one, since a tile can be narrow only along n. */
    static WeightGradient of(const moe_matmul_wgrad_args &args) {
        const bool g_suits = chunked(as_stored(args.dw)) || !moe_present(&args.offsets)
                                 ? args.g.shape[1] > args.x.shape[1]
                                 : args.dw.stride[2] == 1;
        if (moe_present(&args.g_index) || (!moe_present(&args.x_index) && g_suits))
            return {args.g, args.g_index, args.x, args.dw, args.x.shape[0]};
        return {args.x, args.x_index, args.g, moe_transposed(args.dw), args.g.shape[0]};
    }

    Product cut(const void *device, bool dense) const {
        Product product = {};
        product.weight_gradient = true;
        product.rows = int(rows);
        product.m_width = int(c.shape[1]);
        product.n_width = int(c.shape[2]);
        product.m_tiles = ceil_div(product.m_width, TILE_M);
        product.runs = dense ? run_count(c.shape[1], c.shape[2], rows, clusters_of(device)) : 1;
        cut_n(product, c.shape[0] * product.m_tiles * product.runs, clusters_of(device));
        return product;
    }
};

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    if (!is_hopper(device) || !moe_present(&args.dw) || moe_present(&args.dbias) ||
        (moe_present(&args.g_index) && moe_present(&args.x_index)))
        return MOE_DECLINE;
    const WeightGradient gradient = WeightGradient::of(args);
    const moe_tensor stored = as_stored(args.dw);
    if (!loadable(gradient.a, gradient.index) || !mappable(gradient.b) ||
        !countable(gradient.rows, stored.shape[0], gradient.c.shape[1], gradient.c.shape[2]))
        return MOE_DECLINE;
    const int runs = gradient.cut(device, !moe_present(&args.offsets)).runs;
    return runs > 1 ? runs * moe_elements(&stored) * int64_t(sizeof(float))
                    : schedule_bytes(args.offsets, stored.shape[0]);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    const WeightGradient gradient = WeightGradient::of(args);
    const moe_tensor stored = as_stored(gradient.c);
    Chain chain = {{gradient.cut(launch->device, !moe_present(&args.offsets))}, 1};
    Product &product = chain.links[0];

    MapMaker maps(launch);
    set_a(product, maps, gradient.a, gradient.index);
    product.b_map = maps.ragged(gradient.b);
    product.transpose = gradient.c.stride[2] != 1;
    if (launch->rider) {
        const auto &combine = args_of<moe_combine_args>(launch->rider);
        chain.rider = combine_of<uint16_t>(combine, device_of(launch));
        chain.rider_tokens = int(combine.out.shape[0]);
    }
    return enqueue_into(launch, chain, maps, stored, args.accumulate, gradient.a.dtype,
                        {data_of<const int32_t>(args.offsets), int(stored.shape[0]), false});
}

} // namespace

const moe_kernel sm90_matmul_wgrad = {"sm90.gemm", sizeof(moe_matmul_wgrad_args), accepts, run};

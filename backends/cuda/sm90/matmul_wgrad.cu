/* The weight gradient: a product whose k runs along an expert's rows.
 *
 * A dense one, such as the router's, has many rows and few tiles. Its rows are cut into runs, whose
 * f32 results a second kernel adds in order. */
#include "gemm_setup.cuh"

namespace {

constexpr int SHORTEST_RUN = 8 * BOX; /* rows; shorter runs cost more to add than they save */

struct WeightGradient {
    const moe_tensor &a, &index, &b;
    moe_tensor c; /* dw as [experts, m, n] */
    int64_t rows;

    /* A is the gathered operand, or else the wider one, since a tile can be narrow only along n. */
    static WeightGradient of(const moe_matmul_wgrad_args &args) {
        if (moe_present(&args.g_index) || (!moe_present(&args.x_index) && args.g.shape[1] > args.x.shape[1]))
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
        const int tiles = product.m_tiles * ceil_div(product.n_width, TILE_BOXES * BOX);
        product.splits = dense ? most(least(clusters_of(device) / tiles, product.rows / SHORTEST_RUN), 1) : 1;
        cut_n(product, c.shape[0] * product.m_tiles * product.splits, clusters_of(device));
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
        !countable(gradient.rows, stored.shape[0], gradient.c.shape[1], gradient.c.shape[2]) ||
        (stored.dtype != MOE_F32 && !(mappable(stored) && stored.shape[2] % CHUNK == 0)))
        return MOE_DECLINE;
    const int splits = gradient.cut(device, !moe_present(&args.offsets)).splits;
    return splits > 1 ? splits * moe_elements(&stored) * int64_t(sizeof(float))
                      : schedule_bytes(args.offsets, stored.shape[0]);
}

__global__ void add_runs(AnyFloats dw, const float *runs, int run_count, int size, int columns,
                         bool accumulate) {
    await_earlier_kernels();
    const int at = int(blockIdx.x * blockDim.x + threadIdx.x);
    if (at >= size)
        return;
    float sum = accumulate ? dw.get(at / columns, at % columns) : 0.0f;
#pragma unroll 8
    for (int run = 0; run < run_count; run++)
        sum += runs[int64_t(run) * size + at];
    dw.set(at / columns, at % columns, sum);
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    constexpr int THREADS = 256;
    const auto &args = args_of<moe_matmul_wgrad_args>(op);
    const WeightGradient gradient = WeightGradient::of(args);
    const moe_tensor stored = as_stored(gradient.c);
    Product product = gradient.cut(launch->device, !moe_present(&args.offsets));

    MapMaker maps(launch);
    set_a(product, maps, gradient.a, gradient.index);
    product.b_map = maps.ragged(gradient.b);
    product.transpose = gradient.c.stride[2] != 1;
    const moe_tensor runs = moe_matrices(launch->scratch, MOE_F32, product.splits, stored.shape[1], stored.shape[2]);
    if (product.splits > 1) {
        set_wide(product, runs, false);
    } else if (stored.dtype == MOE_F32 || args.accumulate) {
        set_wide(product, stored, args.accumulate);
    } else {
        product.stores = true;
        product.c_maps[0] = maps.stack(stored);
    }
    moe_status status = maps.finish(launch->error);
    if (status == MOE_OK)
        status = enqueue_product(launch, product, gradient.a.dtype,
                                 {data_of<const int32_t>(args.offsets), int(stored.shape[0]), false});
    if (status != MOE_OK || product.splits == 1)
        return status;
    return enqueue(launch, add_runs, unsigned(ceil_div(runs.stride[0], THREADS)), THREADS, 0,
                   AnyFloats{data_of(stored), stored.stride[1], stored.dtype}, data_of<const float>(runs),
                   product.splits, int(runs.stride[0]), int(stored.shape[2]), args.accumulate);
}

} // namespace

const moe_kernel sm90_matmul_wgrad = {"sm90.gemm", sizeof(moe_matmul_wgrad_args), accepts, run};

/* The products whose m runs along rows: matmul, and the two with an activation fused. */
#include "gemm_setup.cuh"
#include "portable/products/differentiate.cuh"

namespace {

/* The operands that all three have. */
struct RowFactors {
    const moe_tensor &x, &index, &offsets, &w, &bias;
    int64_t rows;
    bool paired;
    int runs = 1;

    int experts() const { return int(w.shape[0]); }

    bool acceptable(const void *device) const {
        return is_hopper(device) && loads_in_place(x, index, w) && mappable(as_stored(w)) &&
               countable(rows, experts(), 1, w.shape[1]) && w.shape[2] <= INT32_MAX / 4 &&
               in_pairs(bias, paired) && halves_aligned(w, paired);
    }

    int64_t bands() const { return rows / TILE_M + experts() + 2; }

    int64_t scratch_bytes() const {
        return runs > 1 ? runs * rows * w.shape[1] * int64_t(sizeof(float))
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
        constexpr int PASSES = 16, WIDEST = 3 * BOX, FEWEST_ROWS = 2048, CACHED_BYTES = 24 << 20;
        const bool repays = rows >= 2 * x.shape[0] && w.shape[1] <= WIDEST &&
                            rows / experts() >= FEWEST_ROWS &&
                            moe_elements(&x) * ELEMENT_BYTES > CACHED_BYTES;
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

/* ---- matmul ---- */

RowFactors operands(const void *device, const moe_matmul_args &args) {
    return {args.x,       args.index,
            args.offsets, args.w,
            args.bias,    args.out.shape[0],
            false,        row_runs(device, args.index, args.offsets, args.w, args.out)};
}

int64_t accepts_matmul(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    const RowFactors rows = operands(device, args);
    return rows.acceptable(device) ? rows.scratch_bytes() : MOE_DECLINE;
}

moe_status run_matmul(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    MapMaker maps(launch);
    const RowFactors rows = operands(launch->device, args);
    Chain chain = {{rows.describe(launch->device, maps)}, 1};
    return enqueue_into(launch, chain, maps, args.out, false, args.x.dtype,
                        rows.groups(!args.skip_unowned));
}

/* ---- matmul_act: its rider is the product that reads a ---- */

RowFactors operands(const moe_matmul_act_args &args) {
    return {args.x, args.index, args.offsets, args.w, args.bias, args.a.shape[0], is_paired(args)};
}

int64_t accepts_matmul_act(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_args>(op);
    const RowFactors rows = operands(args);
    if (!rows.acceptable(device))
        return MOE_DECLINE;
    return rows.scratch_bytes() + rows.bands() * int64_t(sizeof *Chain::finished);
}

moe_status run_matmul_act(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_args>(op);
    const RowFactors rows = operands(args);
    MapMaker maps(launch);
    Chain chain = {{rows.describe(launch->device, maps)}, 1};
    Product &product = chain.links[0];
    product.output = teams_activate(args) ? TEAMS_ACTIVATE : ACTIVATE;
    product.activation = args.activation;
    product.width = int(args.a.shape[1]);
    product.a = rows_of<uint16_t>(args.a);
    product.h = rows_of<uint16_t>(args.h);
    product.unaligned = has_unaligned_results(args);
    product.stores = moe_present(&args.h) && !product.unaligned;
    moe_tensor half = args.h;
    half.shape[1] = product.n_width;
    for (int i = 0; product.stores && i <= int(product.paired); i++) {
        product.c_maps[i] = maps.ragged(half);
        half.mem.offset += uint64_t(product.n_width) * ELEMENT_BYTES;
    }
    if (product.output == TEAMS_ACTIVATE && !product.unaligned)
        chain.activated_map = maps.ragged(args.a);
    if (launch->rider) {
        const auto &down = args_of<moe_matmul_args>(launch->rider);
        chain.links[1] = operands(launch->device, down).describe(launch->device, maps);
        set_c(chain.links[chain.length++], maps, down.out, false);
        chain.finished = rows.after_scratch<uint32_t>(launch);
    }
    return enqueue_chain(launch, chain, maps, args.x.dtype, rows.groups());
}

/* ---- matmul_act_grad: each tile along n leaves a part of dscale, for add_parts ---- */

RowFactors operands(const moe_matmul_act_grad_args &args) {
    static const moe_tensor no_bias = {};
    return {args.g, args.index, args.offsets, args.w, no_bias, args.h.shape[0], false};
}

int64_t accepts_matmul_act_grad(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_grad_args>(op);
    const RowFactors rows = operands(args);
    if (!rows.acceptable(device) || !Differentiate::takes_vectors(args))
        return MOE_DECLINE;
    return rows.scratch_bytes() +
           rows.cut(device).n_tiles * moe_elements(&args.dscale) * int64_t(sizeof(float));
}

__global__ void add_parts(float *dscale, const float *parts, int part_count, int rows,
                          Groups groups) {
    await_earlier_kernels();
    const int row = int(blockIdx.x * blockDim.x + threadIdx.x);
    if (row >= rows)
        return;
    float sum = 0;
    if (!groups.offsets || (row >= groups.offsets[0] && row < groups.offsets[groups.experts]))
        for (int part = 0; part < part_count; part++)
            sum += parts[int64_t(part) * rows + row];
    dscale[row] = sum;
}

moe_status run_matmul_act_grad(const moe_launch *launch, const moe_op *op) {
    constexpr int THREADS = 512;
    const auto &args = args_of<moe_matmul_act_grad_args>(op);
    const RowFactors rows = operands(args);
    float *parts = moe_present(&args.dscale) ? rows.after_scratch<float>(launch) : nullptr;
    MapMaker maps(launch);
    Chain chain = {{rows.describe(launch->device, maps)}, 1};
    Product &product = chain.links[0];
    product.output = DEACTIVATE;
    product.activation = args.activation;
    product.width = product.n_width;
    product.h = rows_of<uint16_t>(args.h);
    product.dh = rows_of<uint16_t>(args.dh);
    product.a = rows_of<uint16_t>(args.scaled_a);
    product.scale = data_of<const float>(args.scale);
    product.dscale_parts = parts;
    const moe_status status = enqueue_chain(launch, chain, maps, args.g.dtype, rows.groups());
    if (status != MOE_OK || !parts)
        return status;
    return enqueue(launch, add_parts, unsigned(ceil_div(rows.rows, THREADS)), THREADS, 0,
                   data_of<float>(args.dscale), parts, product.n_tiles, int(rows.rows),
                   rows.groups());
}

} // namespace

const moe_kernel sm90_matmul = {"sm90.gemm", sizeof(moe_matmul_args), accepts_matmul, run_matmul};
const moe_kernel sm90_matmul_act = {"sm90.gemm", sizeof(moe_matmul_act_args), accepts_matmul_act,
                                    run_matmul_act};
const moe_kernel sm90_matmul_act_grad = {"sm90.gemm", sizeof(moe_matmul_act_grad_args),
                                         accepts_matmul_act_grad, run_matmul_act_grad};

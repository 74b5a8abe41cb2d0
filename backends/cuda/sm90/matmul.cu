/* The products whose m runs along rows: matmul, and the two with an activation fused. */
#include "row_factors.cuh"

namespace {

/* ---- matmul ---- */

int64_t accepts_matmul(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    const RowFactors rows = RowFactors::of(device, args);
    return rows.acceptable() ? rows.scratch_bytes() : MOE_DECLINE;
}

moe_status run_matmul(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    MapMaker maps(launch);
    const RowFactors rows = RowFactors::of(launch->device, args);
    Chain chain = rows.lead(launch, maps);
    return enqueue_into(launch, chain, maps, rows.shape, rows.cut, false, args.x.dtype);
}

/* ---- matmul_act: its rider is the product that reads a ---- */

int64_t accepts_matmul_act(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_args>(op);
    const RowFactors rows = RowFactors::of(device, args);
    if (!rows.acceptable())
        return MOE_DECLINE;
    return rows.scratch_bytes() + rows.bands() * int64_t(sizeof *Chain::finished);
}

moe_status run_matmul_act(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_args>(op);
    const RowFactors alone = RowFactors::of(launch->device, args);
    const RowFactors rows = launch->rider ? alone.chained(launch->device) : alone;
    MapMaker maps(launch);
    Chain chain = rows.lead(launch, maps);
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
        chain.links[1] =
            RowFactors::of(launch->device, down).chained(launch->device).describe(maps);
        set_c(chain.links[chain.length++], maps, down.out, false);
        chain.finished = rows.after_scratch<uint32_t>(launch);
    }
    return enqueue_chain(launch, chain, maps, args.x.dtype);
}

/* ---- matmul_act_grad: each tile along n leaves a part of dscale, for add_parts ---- */

int64_t accepts_matmul_act_grad(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_grad_args>(op);
    const RowFactors rows = RowFactors::of(device, args);
    if (!rows.acceptable() || !Differentiate::takes_vectors(args))
        return MOE_DECLINE;
    return rows.scratch_bytes() +
           rows.cut.n_tiles * moe_elements(&args.dscale) * int64_t(sizeof(float));
}

__global__ void add_parts(float *dscale, const float *parts, int part_count, Runs runs) {
    await_earlier_kernels();
    const int row = int(blockIdx.x * blockDim.x + threadIdx.x);
    if (row >= runs.rows)
        return;
    float sum = 0;
    if (!runs.grouped || (row >= runs.offsets[0] && row < runs.offsets[runs.experts]))
        for (int part = 0; part < part_count; part++)
            sum += parts[int64_t(part) * runs.rows + row];
    dscale[row] = sum;
}

moe_status run_matmul_act_grad(const moe_launch *launch, const moe_op *op) {
    constexpr int THREADS = 512;
    const auto &args = args_of<moe_matmul_act_grad_args>(op);
    const RowFactors rows = RowFactors::of(launch->device, args);
    float *parts = moe_present(&args.dscale) ? rows.after_scratch<float>(launch) : nullptr;
    MapMaker maps(launch);
    Chain chain = rows.lead(launch, maps);
    Product &product = chain.links[0];
    product.output = DEACTIVATE;
    product.activation = args.activation;
    product.width = product.n_width;
    product.h = rows_of<uint16_t>(args.h);
    product.dh = rows_of<uint16_t>(args.dh);
    product.a = rows_of<uint16_t>(args.scaled_a);
    product.scale = data_of<const float>(args.scale);
    product.dscale_parts = parts;
    const moe_status status = enqueue_chain(launch, chain, maps, args.g.dtype);
    if (status != MOE_OK || !parts)
        return status;
    return enqueue(launch, add_parts, unsigned(ceil_div(chain.row_runs.rows, THREADS)), THREADS, 0,
                   data_of<float>(args.dscale), parts, product.n_tiles, chain.row_runs);
}

} // namespace

const moe_kernel sm90_matmul = {"sm90.gemm", sizeof(moe_matmul_args), accepts_matmul, run_matmul};
const moe_kernel sm90_matmul_act = {"sm90.gemm", sizeof(moe_matmul_act_args), accepts_matmul_act,
                                    run_matmul_act};
const moe_kernel sm90_matmul_act_grad = {"sm90.gemm", sizeof(moe_matmul_act_grad_args),
                                         accepts_matmul_act_grad, run_matmul_act_grad};

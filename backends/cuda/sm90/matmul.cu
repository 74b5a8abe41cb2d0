/* The products whose m runs along rows: matmul, and the two with an activation fused. */
#include "gemm_setup.cuh"

namespace {

/* The operands that all three have. */
struct RowProduct {
    const moe_tensor &x, &index, &offsets, &w, &bias;
    int64_t rows;
    bool paired;
    int runs = 1;

    int experts() const { return int(w.shape[0]); }

    bool acceptable(const void *device) const {
        return is_hopper(device) && loadable(x, index) && mappable(as_stored(w)) &&
               countable(rows, experts(), 1, w.shape[1]) && w.shape[2] <= INT32_MAX / 2 &&
               in_pairs(bias);
    }

    int64_t scratch_bytes() const {
        return runs > 1 ? runs * rows * w.shape[1] * int64_t(sizeof(float))
                        : schedule_bytes(offsets, rows / TILE_M + experts() + 2);
    }

    Product cut(const void *device) const {
        Product product = {};
        product.rows = int(rows);
        product.n_width = int(w.shape[1]) >> paired;
        product.k_width = int(w.shape[2]);
        product.paired = paired;
        product.runs = runs;
        product.run_steps = ceil_div(ceil_div(product.k_width, BOX), runs);
        product.m_tiles = int(ceil_div(rows, TILE_M));
        cut_n(product, most<int64_t>(product.m_tiles * runs, least(rows, experts()) / 2),
              clusters_of(device));
        return product;
    }

    /* set_output(product, maps) says where the result goes. */
    template <class SetOutput>
    moe_status run(const moe_launch *launch, bool zero_unowned, SetOutput set_output) const {
        Product product = cut(launch->device);
        MapMaker maps(launch);
        set_a(product, maps, x, index);
        product.b_map = maps.stack(as_stored(w));
        product.b_major = w.stride[2] == 1 ? K_MAJOR : MN_MAJOR;
        product.bias = rows_of<const uint16_t>(bias);
        set_output(product, maps);
        const moe_status status = maps.finish(launch->error);
        return status != MOE_OK
                   ? status
                   : enqueue_product(launch, product, x.dtype,
                                     {data_of<const int32_t>(offsets), experts(), zero_unowned});
    }
};

/* ---- matmul ---- */

RowProduct operands(const void *device, const moe_matmul_args &args) {
    const int64_t rows = args.out.shape[0];
    const bool cuts =
        args.out.dtype == MOE_F32 && !moe_present(&args.offsets) && !moe_present(&args.index);
    return {args.x,
            args.index,
            args.offsets,
            args.w,
            args.bias,
            rows,
            false,
            cuts ? runs_of(rows, args.w.shape[1], args.w.shape[2], clusters_of(device)) : 1};
}

int64_t accepts_matmul(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    const RowProduct rows = operands(device, args);
    return rows.acceptable(device) ? rows.scratch_bytes() : MOE_DECLINE;
}

moe_status run_matmul(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_args>(op);
    return operands(launch->device, args)
        .run(launch, !args.skip_unowned, [&](Product &product, MapMaker &maps) {
            product.stores = args.out.dtype != MOE_F32 && chunked(args.out);
            if (product.stores)
                product.c_maps[0] = maps.ragged(args.out);
            else
                set_wide(product, args.out, false);
        });
}

/* ---- matmul_act ---- */

RowProduct operands(const moe_matmul_act_args &args) {
    return {args.x,
            args.index,
            args.offsets,
            args.w,
            args.bias,
            args.a.shape[0],
            args.activation.gate_layout == MOE_GATE_CONCATENATED};
}

int64_t accepts_matmul_act(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_args>(op);
    const bool fits = operands(args).acceptable(device) && chunked(args.h) && chunked(args.a);
    return fits ? operands(args).scratch_bytes() : MOE_DECLINE;
}

moe_status run_matmul_act(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_args>(op);
    return operands(args).run(launch, false, [&](Product &product, MapMaker &maps) {
        product.output = ACTIVATE;
        product.activation = args.activation;
        product.width = int(args.a.shape[1]);
        product.a = rows_of<uint16_t>(args.a);
        product.stores = moe_present(&args.h);
        moe_tensor half = args.h;
        half.shape[1] = product.n_width;
        for (int i = 0; product.stores && i <= int(product.paired); i++) {
            product.c_maps[i] = maps.ragged(half);
            half.mem.offset += uint64_t(product.n_width) * ELEMENT_BYTES;
        }
    });
}

/* ---- matmul_act_grad: each tile along n leaves a part of dscale, for add_parts ---- */

RowProduct operands(const moe_matmul_act_grad_args &args) {
    static const moe_tensor no_bias = {};
    return {args.g, args.index, args.offsets, args.w, no_bias, args.h.shape[0], false};
}

int64_t accepts_matmul_act_grad(void *device, const moe_op *op) {
    const auto &args = args_of<moe_matmul_act_grad_args>(op);
    const RowProduct rows = operands(args);
    if (!rows.acceptable(device) || args.w.shape[1] % CHUNK || !chunked(args.h) ||
        !chunked(args.dh) || !chunked(args.scaled_a))
        return MOE_DECLINE;
    return rows.scratch_bytes() +
           rows.cut(device).n_tiles * moe_elements(&args.dscale) * int64_t(sizeof(float));
}

__global__ void add_parts(float *dscale, const float *parts, int part_count, int rows,
                          const Schedule *schedule) {
    await_earlier_kernels();
    const int row = int(blockIdx.x * blockDim.x + threadIdx.x);
    if (row >= rows)
        return;
    float sum = 0;
    if (!schedule || (schedule->count > 0 && row >= schedule->bands[0].begin &&
                      row < schedule->bands[schedule->count - 1].end))
        for (int part = 0; part < part_count; part++)
            sum += parts[int64_t(part) * rows + row];
    dscale[row] = sum;
}

moe_status run_matmul_act_grad(const moe_launch *launch, const moe_op *op) {
    constexpr int THREADS = 512;
    const auto &args = args_of<moe_matmul_act_grad_args>(op);
    const RowProduct rows = operands(args);
    char *scratch = static_cast<char *>(moe_address(launch->scratch));
    float *parts = moe_present(&args.dscale)
                       ? reinterpret_cast<float *>(scratch + rows.scratch_bytes())
                       : nullptr;
    const moe_status status = rows.run(launch, false, [&](Product &product, MapMaker &) {
        product.output = DEACTIVATE;
        product.activation = args.activation;
        product.width = product.n_width;
        product.h = rows_of<uint16_t>(args.h);
        product.dh = rows_of<uint16_t>(args.dh);
        product.a = rows_of<uint16_t>(args.scaled_a);
        product.scale = data_of<const float>(args.scale);
        product.dscale_parts = parts;
    });
    if (status != MOE_OK || !parts)
        return status;
    return enqueue(launch, add_parts, unsigned(ceil_div(rows.rows, THREADS)), THREADS, 0,
                   data_of<float>(args.dscale), parts, rows.cut(launch->device).n_tiles,
                   int(rows.rows),
                   moe_present(&args.offsets) ? reinterpret_cast<Schedule *>(scratch) : nullptr);
}

} // namespace

const moe_kernel sm90_matmul = {"sm90.gemm", sizeof(moe_matmul_args), accepts_matmul, run_matmul};
const moe_kernel sm90_matmul_act = {"sm90.gemm", sizeof(moe_matmul_act_args), accepts_matmul_act,
                                    run_matmul_act};
const moe_kernel sm90_matmul_act_grad = {"sm90.gemm", sizeof(moe_matmul_act_grad_args),
                                         accepts_matmul_act_grad, run_matmul_act_grad};

/* The gradient of scale[r] * activation(h[r]). dscale is f32 whatever the dtype, so the activation
 * never takes its fast form. */
#include "activation.cuh"
#include "gates.cuh"
#include "kernels.h"
#include "row_sums.cuh"

namespace {

template <class T>
struct ActGrad {
    moe_activation activation;
    int width;
    Rows<T> h, da, dh, scaled_a;
    const float *scale;
    OwnedRows owned;
    uint32_t *fault;
};

/* Single elements go one to a spot, so that a warp writes a run of them. Spread over the row, they
 * would split more sectors between warps, which costs more than their addresses do. */
__host__ __device__ constexpr int count_for(int length) { return length > 1 ? 1 : 4; }

/* Leaves the spots' terms of dscale in `terms`. */
template <class T, int N>
DEVICE void differentiate(const ActGrad<T> &call, const Patch &patch, float *terms) {
    using Outputs = OutputsFor<T, N, 1>;
    constexpr int COUNT = count_for(N);
    /* A spot's outputs are neighbours, so they lie like the first of a row that starts there. */
    const Outputs outputs = Outputs::of_row(call.activation.gate_layout, call.width, 0);
    const int of_h = call.activation.gate_layout == MOE_GATE_INTERLEAVED ? 2 * N : N;
    const PatchRows<T> h = patch.rows_of(call.h, of_h), dh = patch.rows_of(call.dh, of_h);
    const PatchRows<T> da = patch.rows_of(call.da, N), scaled_a = patch.rows_of(call.scaled_a, N);
    patch.for_each_batch<COUNT>([&](const auto &spots) {
        typename Outputs::Inputs inputs[COUNT];
        typename Outputs::Elements given[COUNT];
        float scale[COUNT], scaled[COUNT][N], term[COUNT] = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scale[i] = call.scale ? call.scale[patch.first_row + spots[i].row] : 1.0f;
            inputs[i] = outputs.read_h(h.at(spots[i].row, spots[i].column * of_h));
            given[i] = outputs.read_a(da.at(spots[i].row, spots[i].column * N));
        }
        /* Only now, as a load after this would not start until those before it had returned. */
        Gates<N> gates[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            gates[i] = outputs.gates_of(inputs[i]);
        with_activation<false>(call.activation, [&](auto activation) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
#pragma unroll
                for (int j = 0; j < N; j++) {
                    const auto [a, dg, du] =
                        activation.gradient(gates[i].g[j], gates[i].u[j], scale[i] * given[i][j]);
                    gates[i].g[j] = dg;
                    gates[i].u[j] = du;
                    scaled[i][j] = scale[i] * a;
                    term[i] = fmaf(given[i][j], a, term[i]);
                }
        });
#pragma unroll
        for (int i = 0; i < COUNT && spots[i].exists; i++) {
            outputs.write_h(dh.at(spots[i].row, spots[i].column * of_h), gates[i]);
            if (call.scaled_a.data)
                outputs.write_a(scaled_a.at(spots[i].row, spots[i].column * N), scaled[i]);
            terms[spots[i].index] = term[i];
        }
    });
}

template <class T, int N>
__global__ void __launch_bounds__(FILLING_THREADS, 1)
    act_grad(ActGrad<T> call, Patches patches, RowSums dscale) {
    auto *terms = reinterpret_cast<float *>(dynamic_shared());
    await_earlier_kernels();
    const Span owned = call.owned.find(call.fault);
    patches.for_each([&](Patch whole) {
        const Patch patch = whole.within(owned);
        differentiate<T, N>(call, patch, terms);
        dscale.write(whole, patch, terms);
    });
}

bool has_vectors(const moe_act_grad_args &args) {
    return in_vectors(args.da.shape[1], args.da, args.h, args.dh, args.scaled_a);
}

Patches patches_of(const moe_act_grad_args &args, int length, const gpu_device &device) {
    const PatchNeeds needs = {count_for(length),
                              rows_within_reach(args.h, args.da, args.dh, args.scaled_a),
                              moe_present(&args.dscale)};
    return {args.da.shape[0], args.da.shape[1] / length, needs, device};
}

template <class T, int N>
struct Job {
    static moe_status run(const moe_launch *launch, const moe_act_grad_args &args) {
        const ActGrad<T> call = {args.activation,
                                 int(args.da.shape[1]),
                                 rows_of<T>(args.h),
                                 rows_of<T>(args.da),
                                 rows_of<T>(args.dh),
                                 rows_of<T>(args.scaled_a),
                                 data_of<float>(args.scale),
                                 owned_rows_of(args.offsets, args.da.shape[0]),
                                 device_of(launch).fault};
        const Patches patches = patches_of(args, N, device_of(launch));
        return RowSums::run(launch, patches, data_of<float>(args.dscale), [&](RowSums dscale) {
            return enqueue(launch, act_grad<T, N>, patches.grid(), patches.threads,
                           RowSums::shared_bytes(patches), call, patches, dscale);
        });
    }
};

/* Enough whether or not the rows turn out to be in vectors. */
int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_act_grad_args>(op);
    const auto bytes = [&](int length) {
        return RowSums::scratch_bytes(patches_of(args, length, device_of(device)));
    };
    return moe_present(&args.dscale)
               ? most(bytes(1), bytes(VECTOR_BYTES / moe_dtype_bytes(args.da.dtype)))
               : 0;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_act_grad_args>(op);
    return run_in_vectors<Job>(args.da.dtype, has_vectors(args), launch, args);
}

} // namespace

moe_kernel portable_act_grad = {"portable.by_row", sizeof(moe_act_grad_args), accepts, run};

/* da = w[e] g[r], and from it dh, scaled_a and dscale, in one kernel on the tensor loop. da never
 * reaches global memory. A row's dscale spans its tiles, so add_partials completes it. */
#include "activation.cuh"
#include "kernels.h"
#include "products/gate.cuh"
#include "products/partials.cuh"
#include "products/row_product.cuh"
#include "warp.cuh"

namespace {

using Args = moe_matmul_act_grad_args;

struct Differentiate {
    int width, piece;
    moe_activation options;
    Rows<uint16_t> h, dh, scaled_a;
    const float *scale;
    Rows<float> partials; /* of dscale: [pieces,R] ? */

    /* What a thread reads from global memory for one row. */
    template <class T>
    struct Inputs {
        Vector<T, OCTET> low, high;
        float scale;
    };

    DEVICE Edge weight_edge(Range outputs) const { return Edge::of(outputs); }

    template <class T>
    DEVICE Inputs<T> read(int row, int column) const {
        const GateOctets gate = {options.gate_layout};
        const T *const from = reinterpret_cast<const T *>(h[row]);
        return {Vector<T, OCTET>::load(from + gate.first(column)),
                gate.gated() ? Vector<T, OCTET>::load(from + gate.second(column, width))
                             : ones<T>(),
                scale ? scale[row] : 1.0f};
    }

    /* Writes an octet's dh and scaled_a, and returns its part of dscale. */
    template <class T, class Activation>
    DEVICE float write(const Activation &activation, const Inputs<T> &inputs,
                       const float (&da)[OCTET], int row, int column) const {
        const GateOctets gate = {options.gate_layout};
        float dg[OCTET], du[OCTET], a[OCTET], dscale = 0.0f;
#pragma unroll
        for (int i = 0; i < OCTET; i++) {
            const float2 pair = gate.pick(inputs.low, inputs.high, i);
            const auto gradient = activation.gradient(pair.x, pair.y, inputs.scale * da[i]);
            dg[i] = gradient.dg;
            du[i] = gradient.du;
            a[i] = inputs.scale * gradient.a;
            dscale = fmaf(da[i], gradient.a, dscale);
        }
        float low[OCTET], high[OCTET];
#pragma unroll
        for (int i = 0; i < OCTET; i++) {
            low[i] = gate.place(dg, du, 0, i);
            high[i] = gate.place(dg, du, 1, i);
        }
        T *const to = reinterpret_cast<T *>(dh[row]);
        Vector<T, OCTET>::of(low).store(to + gate.first(column));
        if (gate.gated())
            Vector<T, OCTET>::of(high).store(to + gate.second(column, width));
        if (scaled_a.data)
            Vector<T, OCTET>::of(a).store(reinterpret_cast<T *>(scaled_a[row]) + column);
        return dscale;
    }

    template <class Loop>
    DEVICE void finish(Run run, Range outputs) const {
        using T = typename Loop::Element;
        const Spread<Loop::THREADS> spread(outputs.count);
        const GateOctets gate = {options.gate_layout};
        const int in_tile = spread.column, top = spread.top, step = spread.step;
        const int column = outputs.begin + in_tile;
        const int rows = run.expert >= 0 && in_tile < outputs.count ? run.rows.count : 0;

        /* The loop below reads only one row ahead, which hides the cache but not memory. */
#pragma unroll 1
        for (int row = top + step; row < rows; row += step) {
            prefetch(h[run.rows.begin + row] + gate.first(column));
            if (gate.gated())
                prefetch(h[run.rows.begin + row] + gate.second(column, width));
        }
        Inputs<T> next = {};
        if (top < rows)
            next = read<T>(run.rows.begin + top, column);

        with_activation<true>(options, [&](auto activation) {
        /* Whole warps take each turn, as they share the sum. */
#pragma unroll 1
            for (int row = top; row - top < run.rows.count; row += step) {
                const Inputs<T> inputs = next;
                if (row + step < rows)
                    next = read<T>(run.rows.begin + row + step, column);
                float dscale = 0.0f;
                if (row < rows) {
                    float da[OCTET];
                    read_sums(row, in_tile, da);
                    dscale = write(activation, inputs, da, run.rows.begin + row, column);
                }
                if (!partials.data)
                    continue;
                dscale = warp_sum(dscale, spread.lanes);
                if (in_tile == 0 && row < run.rows.count)
                    partials[outputs.begin / TILE][run.rows.begin + row] = dscale;
            }
        });
    }
};

RowOperands operands_of(const Args &args) {
    return {args.g, args.index, args.offsets, args.w, moe_present(&args.dscale)};
}

int64_t pieces_of(const Args &args) { return ceil_div(args.w.shape[1], TILE); }

int64_t accepts(void *, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    const RowOperands operands = operands_of(args);
    if (!operands.suit_tensor_loop() || args.w.shape[1] % OCTET != 0 || !in_vectors(args.h) ||
        !in_vectors(args.dh) || !in_vectors(args.scaled_a))
        return MOE_DECLINE;
    return operands.runs().table_bytes() +
           pieces_of(args) * moe_elements(&args.dscale) * int64_t(sizeof(float));
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    const RowOperands operands = operands_of(args);
    float *const partials =
        moe_present(&args.dscale) ? operands.runs().after_tables(launch) : nullptr;
    const Differentiate epilogue = {int(args.w.shape[1]),
                                    TILE,
                                    args.activation,
                                    rows_of<uint16_t>(args.h),
                                    rows_of<uint16_t>(args.dh),
                                    rows_of<uint16_t>(args.scaled_a),
                                    data_of<float>(args.scale),
                                    {partials, args.h.shape[0]}};
    const moe_status status = operands.multiply_on_tensor_loop(launch, epilogue);
    if (status != MOE_OK || !partials)
        return status;
    const Runs pieces = runs_of(moe_tensor{}, args.w.shape[1], TILE, false);
    return add_partials(launch, partials, pieces, vectors_of(args.dscale), false);
}

} // namespace

moe_kernel portable_matmul_act_grad_tensor = {"portable.tensor", sizeof(Args), accepts, run};

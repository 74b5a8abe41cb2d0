/* h = w[e] x[r] + bias[e] and a = activation(h), in one kernel on the tensor loop.
 *
 * With a gate, a tile holds the gates and the ups of half a tile of outputs. The activation sees h
 * as it is stored, rounded, so that the gradient belongs to the same function. */
#include "activation.cuh"
#include "kernels.h"
#include "products/gate.cuh"
#include "products/row_product.cuh"
#include "products/store.cuh"

namespace {

using Args = moe_matmul_act_args;

struct Activate {
    int width, piece;
    moe_activation options;
    AnyFloats bias;
    Rows<uint16_t> h, a;

    DEVICE Edge weight_edge(Range outputs) const {
        if (options.gate_layout == MOE_GATE_CONCATENATED)
            return {outputs, {width + outputs.begin, outputs.count}};
        const int each = TILE / piece;
        return Edge::of({each * outputs.begin, each * outputs.count});
    }

    template <class T>
    DEVICE static Vector<T, OCTET> rounded(int row, int column, const float (&biases)[OCTET]) {
        float sums[OCTET];
        read_sums(row, column, sums);
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            sums[i] += biases[i];
        return Vector<T, OCTET>::of(sums);
    }

    template <class Loop>
    DEVICE void finish(Run run, Range outputs) const {
        using T = typename Loop::Element;
        using Octet = Vector<T, OCTET>;
        const GateOctets gate = {options.gate_layout};
        const Spread<Loop::THREADS> spread(outputs.count);
        const int in_tile = spread.column;
        if (in_tile >= outputs.count)
            return;
        const int column = outputs.begin + in_tile;
        const int first = gate.first(column), second = gate.second(column, width);
        float first_bias[OCTET], second_bias[OCTET];
        read_bias(bias, run.expert, first, first + OCTET, first_bias);
        read_bias(bias, gate.gated() ? run.expert : -1, second, second + OCTET, second_bias);

        with_activation<true>(options, [&](auto activation) {
#pragma unroll 1
            for (int row = spread.top; row < run.rows.count; row += spread.step) {
                const Octet low = rounded<T>(row, gate.first(in_tile), first_bias);
                const Octet high = gate.gated()
                                       ? rounded<T>(row, gate.second(in_tile, piece), second_bias)
                                       : ones<T>();
                if (h.data) {
                    T *const to = reinterpret_cast<T *>(h[run.rows.begin + row]);
                    low.store(to + first);
                    if (gate.gated())
                        high.store(to + second);
                }
                float values[OCTET];
#pragma unroll
                for (int i = 0; i < OCTET; i++) {
                    const float2 pair = gate.pick(low, high, i);
                    values[i] = activation.value(pair.x, pair.y);
                }
                Octet::of(values).store(reinterpret_cast<T *>(a[run.rows.begin + row]) + column);
            }
        });
    }
};

RowOperands operands_of(const Args &args) {
    return {args.x, args.index, args.offsets, args.w, false};
}

int64_t accepts(void *, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    const RowOperands operands = operands_of(args);
    const bool suits = operands.suit_tensor_loop() && in_vectors(args.h) && in_vectors(args.a);
    return suits ? operands.runs().table_bytes() : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<Args>(op);
    const Activate epilogue = {
        int(args.a.shape[1]),      args.activation.gate_layout == MOE_GATE_NONE ? TILE : HALF_TILE,
        args.activation,           floats_of(args.bias),
        rows_of<uint16_t>(args.h), rows_of<uint16_t>(args.a)};
    return operands_of(args).multiply_on_tensor_loop(launch, epilogue);
}

} // namespace

moe_kernel portable_matmul_act_tensor = {"portable.tensor", sizeof(Args), accepts, run};

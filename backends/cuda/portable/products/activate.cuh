/* The epilogue of matmul_act.
 *
 * With a gate, a tile holds the gates and the ups of half a tile of outputs. The activation sees h
 * as it is stored, rounded, so that the gradient belongs to the same function. */
#ifndef MOE_PORTABLE_PRODUCTS_ACTIVATE_CUH
#define MOE_PORTABLE_PRODUCTS_ACTIVATE_CUH

#include "../activation.cuh"
#include "gate_shares.cuh"
#include "row_product.cuh"

struct Activate : PlainEpilogue {
    using Args = moe_matmul_act_args;

    moe_activation options;
    AnyFloats h, a;
    bool vectors;

    static RowOperands operands_of(const Args &args) {
        return {args.x, args.index, args.offsets, args.w, args.bias, false};
    }

    static bool takes_vectors(const Args &args) { return in_vectors(args.h) && in_vectors(args.a); }

    static bool is_sooner_apart(const Args &args) {
        return !takes_vectors(args) && many_singles(args.a);
    }

    Activate(const Args &args, int longest, float *)
        : PlainEpilogue{{int(args.a.shape[1]),
                         args.activation.gate_layout == MOE_GATE_NONE ? longest : longest / 2}},
          options(args.activation), h(floats_of(args.h)), a(floats_of(args.a)),
          vectors(takes_vectors(args)) {}

    DEVICE Edge weight_edge(int number) const {
        const Range outputs = pieces[number];
        if (options.gate_layout == MOE_GATE_CONCATENATED)
            return {outputs, {pieces.width + outputs.begin, outputs.count}};
        const int each = options.gate_layout == MOE_GATE_INTERLEAVED ? 2 : 1;
        return Edge::of({outputs.begin * each, outputs.count * each});
    }

    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        if (vectors)
            finish_in<THREADS, T, VectorShare<T>>(run, number);
        else
            finish_in<THREADS, T, SinglesShare<T>>(run, number);
    }

    template <int THREADS, class T, class Share>
    DEVICE void finish_in(Run run, int number) const {
        const Share share(options.gate_layout, pieces.width, pieces[number]);
        const RowLanes lanes = share.lanes;
        const int step = lanes.step<THREADS>();
        const int turns = share.exists ? lanes.turns<THREADS>(run.rows.count) : 0;
        T *h_row = row_of<T>(h, run.rows.begin + lanes.top);
        T *a_row = row_of<T>(a, run.rows.begin + lanes.top);
        with_activation<sizeof(T) == 2>(options, [&](auto activation) {
#pragma unroll 1
            for (int turn = 0; turn < turns; turn++) {
                const auto inputs = share.round_sums(turn * step);
                if (h.data)
                    share.write_h(h_row, inputs);
                const auto gates = share.gates_of(inputs);
                float values[Share::N];
#pragma unroll
                for (int i = 0; i < Share::N; i++)
                    values[i] = activation.value(gates.g[i], gates.u[i]);
                share.write_a(a_row, values);
                h_row += step * h.stride, a_row += step * a.stride;
            }
        });
    }
};

#endif

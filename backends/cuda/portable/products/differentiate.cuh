/* The epilogue of matmul_act_grad: dh, scaled_a and dscale from da, which never reaches global
 * memory. A row's dscale may span several tiles, and add_partials then completes it. */
#ifndef MOE_PORTABLE_PRODUCTS_DIFFERENTIATE_CUH
#define MOE_PORTABLE_PRODUCTS_DIFFERENTIATE_CUH

#include "../activation.cuh"
#include "gate.cuh"
#include "matrix.h"
#include "partials.cuh"
#include "row_product.cuh"

struct Differentiate : PlainEpilogue {
    using Args = moe_matmul_act_grad_args;

    moe_activation options;
    Rows<uint16_t> h, dh, scaled_a;
    const float *scale;
    Rows<float> partials; /* of dscale: [pieces,R] ? */

    static RowOperands operands_of(const Args &args) {
        static const moe_tensor no_bias = {};
        return {args.g, args.index, args.offsets, args.w, no_bias, moe_present(&args.dscale)};
    }

    static bool can_write(const Args &args) {
        return args.w.shape[1] % OCTET == 0 && in_vectors(args.h) && in_vectors(args.dh) &&
               in_vectors(args.scaled_a);
    }

    Differentiate(const Args &args, int, float *scratch)
        : PlainEpilogue{{int(args.w.shape[1]), TILE, 0}}, options(args.activation),
          h(rows_of<uint16_t>(args.h)), dh(rows_of<uint16_t>(args.dh)),
          scaled_a(rows_of<uint16_t>(args.scaled_a)),
          scale(data_of<float>(args.scale)), partials{scratch_floats(args)
                                                          ? scratch
                                                          : data_of<float>(args.dscale),
                                                      args.h.shape[0]} {}

    int64_t scratch_floats(const Args &args) const {
        return pieces.count() > 1 ? pieces.count() * moe_elements(&args.dscale) : 0;
    }

    moe_status conclude(const moe_launch *launch, const Args &args) const {
        if (scratch_floats(args) == 0)
            return MOE_OK;
        return add_partials(launch, partials.data, runs_of(moe_tensor{}, pieces.count(), 1, false),
                            vectors_of(args.dscale), false);
    }

    /* What a thread reads from global memory for one row. */
    template <class T>
    struct Inputs {
        Vector<T, OCTET> low, high;
        float scale;
    };

    template <class T>
    DEVICE Inputs<T> read(int row, int column) const {
        const GateOctets gate = {options.gate_layout};
        const T *const from = reinterpret_cast<const T *>(h[row]);
        return {Vector<T, OCTET>::load(from + gate.first(column)),
                gate.gated() ? Vector<T, OCTET>::load(from + gate.second(column, pieces.width))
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
            Vector<T, OCTET>::of(high).store(to + gate.second(column, pieces.width));
        if (scaled_a.data)
            Vector<T, OCTET>::of(a).store(reinterpret_cast<T *>(scaled_a[row]) + column);
        return dscale;
    }

    /* A thread takes an octet of outputs. Narrow rows share a warp. */
    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        const Range outputs = pieces[number].columns;
        const GateOctets gate = {options.gate_layout};
        const int shift = 32 - __clz((outputs.count - 1) / OCTET), lanes = 1 << shift;
        const int in_tile = int(threadIdx.x & (lanes - 1)) * OCTET;
        const int top = int(threadIdx.x >> shift), step = THREADS >> shift;
        const int column = outputs.begin + in_tile;
        const int rows = run.expert >= 0 && in_tile < outputs.count ? run.rows.count : 0;

        /* The loop below reads only one row ahead, which hides the cache but not memory. */
#pragma unroll 1
        for (int row = top + step; row < rows; row += step) {
            prefetch(h[run.rows.begin + row] + gate.first(column));
            if (gate.gated())
                prefetch(h[run.rows.begin + row] + gate.second(column, pieces.width));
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
                    read_sums(row, in_tile, true, da);
                    dscale = write(activation, inputs, da, run.rows.begin + row, column);
                }
                if (!partials.data)
                    continue;
                dscale = warp_sum(dscale, lanes);
                if (in_tile == 0 && row < run.rows.count)
                    partials[number][run.rows.begin + row] = dscale;
            }
        });
    }
};

#endif

/* The epilogue of matmul_act_grad: dh, scaled_a and dscale from da, which never reaches global
 * memory. A row's dscale may span several tiles, and add_partials then completes it. */
#ifndef MOE_PORTABLE_PRODUCTS_DIFFERENTIATE_CUH
#define MOE_PORTABLE_PRODUCTS_DIFFERENTIATE_CUH

#include "../activation.cuh"
#include "gate_shares.cuh"
#include "partials.cuh"
#include "row_product.cuh"

struct Differentiate : PlainEpilogue {
    using Args = moe_matmul_act_grad_args;

    moe_activation options;
    AnyFloats h, dh, scaled_a;
    const float *scale;
    Rows<float> partials; /* of dscale: [pieces,R] ? */
    bool vectors;

    static RowOperands operands_of(const Args &args) {
        static const moe_tensor no_bias = {};
        return {args.g, args.index, args.offsets, args.w, no_bias, moe_present(&args.dscale)};
    }

    /* A padded w may have more. */
    static int outputs_of(const Args &args) {
        return int(args.h.shape[1] / (args.activation.gate_layout == MOE_GATE_NONE ? 1 : 2));
    }

    /* In 16 bits. Single elements of f32 move fast enough. */
    static bool takes_vectors(const Args &args) {
        return outputs_of(args) % OCTET == 0 && in_vectors(args.h) && in_vectors(args.dh) &&
               in_vectors(args.scaled_a);
    }

    static bool is_sooner_apart(const Args &args) {
        return !takes_vectors(args) && many_singles(args.dh);
    }

    Differentiate(const Args &args, int longest, float *scratch)
        : PlainEpilogue{{outputs_of(args), longest}}, options(args.activation),
          h(floats_of(args.h)), dh(floats_of(args.dh)), scaled_a(floats_of(args.scaled_a)),
          scale(data_of<float>(args.scale)), partials{data_of<float>(args.dscale), args.h.shape[0]},
          vectors(takes_vectors(args)) {
        if (scratch_floats(args) > 0)
            partials.data = scratch;
    }

    int64_t scratch_floats(const Args &args) const {
        return pieces.count() > 1 ? pieces.count() * moe_elements(&args.dscale) : 0;
    }

    moe_status conclude(const moe_launch *launch, const Args &args) const {
        if (scratch_floats(args) == 0)
            return MOE_OK;
        return add_partials(launch, partials.data, runs_of(moe_tensor{}, pieces.count(), 1, false),
                            vectors_of(args.dscale), false);
    }

    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        if constexpr (sizeof(T) < sizeof(float))
            if (vectors)
                return finish_in<THREADS, T, VectorShare<T>>(run, number);
        finish_in<THREADS, T, SinglesShare<T>>(run, number);
    }

    template <int THREADS, class T, class Share>
    DEVICE void finish_in(Run run, int number) const {
        constexpr int N = Share::N;
        const Share share(options.gate_layout, pieces.width, pieces[number]);
        const RowLanes lanes = share.lanes;
        const int top = lanes.top, step = lanes.step<THREADS>();
        const int rows = run.expert >= 0 && share.exists ? run.rows.count : 0;

        /* The loop below reads only one row ahead, which hides the cache but not memory. */
#pragma unroll 1
        for (int row = top + step; row < rows; row += step)
            share.request(row_of<T>(h, run.rows.begin + row));
        typename Share::Inputs next = {};
        float next_scale = 1.0f;
        const auto read = [&](int row) {
            if (row >= rows)
                return;
            next = share.read(row_of<T>(h, run.rows.begin + row));
            next_scale = scale ? scale[run.rows.begin + row] : 1.0f;
        };
        read(top);

        with_activation<sizeof(T) == 2>(options, [&](auto activation) {
        /* Whole warps take each turn, as they share the sum. */
#pragma unroll 1
            for (int row = top; row - top < run.rows.count; row += step) {
                const auto inputs = next;
                const float row_scale = next_scale;
                read(row + step);
                float dscale = 0.0f;
                if (row < rows) {
                    const Gates<N> gates = share.gates_of(inputs);
                    Gates<N> d;
                    float da[N], a[N];
                    share.read_sums(row - top, da);
#pragma unroll
                    for (int i = 0; i < N; i++) {
                        const auto gradient =
                            activation.gradient(gates.g[i], gates.u[i], row_scale * da[i]);
                        d.g[i] = gradient.dg;
                        d.u[i] = gradient.du;
                        a[i] = row_scale * gradient.a;
                        dscale = share.has(i) ? fmaf(da[i], gradient.a, dscale) : dscale;
                    }
                    share.write_h(row_of<T>(dh, run.rows.begin + row), d);
                    if (scaled_a.data)
                        share.write_a(row_of<T>(scaled_a, run.rows.begin + row), a);
                }
                if (!partials.data)
                    continue;
                dscale = warp_sum(dscale, 1 << lanes.shift);
                if (lanes.own == 0 && row < run.rows.count)
                    partials[number][run.rows.begin + row] = dscale;
            }
        });
    }
};

#endif

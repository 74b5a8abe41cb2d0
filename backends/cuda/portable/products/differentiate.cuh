/* The epilogue of matmul_act_grad: dh, scaled_a and dscale from da, which never reaches global
 * memory. A row's dscale may span several tiles, and add_partials then completes it. */
#ifndef MOE_PORTABLE_PRODUCTS_DIFFERENTIATE_CUH
#define MOE_PORTABLE_PRODUCTS_DIFFERENTIATE_CUH

#include "../activation.cuh"
#include "../gates.cuh"
#include "matrix.h"
#include "partials.cuh"
#include "row_product.cuh"

struct Differentiate : PlainEpilogue {
    using Args = moe_matmul_act_grad_args;

    moe_activation options;
    AnyFloats h, dh, scaled_a;
    const float *scale;
    Rows<float> partials; /* of dscale: [pieces,R] ? */

    static RowOperands operands_of(const Args &args) {
        static const moe_tensor no_bias = {};
        return {args.g, args.index, args.offsets, args.w, no_bias, moe_present(&args.dscale)};
    }

    static bool can_write(const Args &args) {
        return args.h.dtype == MOE_F32 || (args.w.shape[1] % OCTET == 0 && in_vectors(args.h) &&
                                           in_vectors(args.dh) && in_vectors(args.scaled_a));
    }

    /* A padded w may have more. */
    static int outputs_of(const Args &args) {
        return int(args.h.shape[1] / (args.activation.gate_layout == MOE_GATE_NONE ? 1 : 2));
    }

    Differentiate(const Args &args, int longest, float *scratch)
        : PlainEpilogue{{outputs_of(args), longest, 0}}, options(args.activation),
          h(floats_of(args.h)), dh(floats_of(args.dh)), scaled_a(floats_of(args.scaled_a)),
          scale(data_of<float>(args.scale)), partials{data_of<float>(args.dscale),
                                                      args.h.shape[0]} {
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

    template <class T>
    DEVICE static T *row_of(const AnyFloats &matrix, int row) {
        return static_cast<T *>(matrix.data) + row * matrix.stride;
    }

    /* The N outputs of a row that a thread takes, in 16 bits: an aligned octet. */
    template <class T>
    struct Octet {
        static constexpr int N = OCTET;
        using Inputs = typename GateLayout<T, N>::Vectors;

        GateLayout<T, N> layout;
        int in_tile, column, in_h;

        DEVICE Octet(int32_t gate_layout, int width, Range outputs, int lane, int)
            : layout(gate_layout, width), in_tile(lane * N), column(outputs.begin + in_tile),
              in_h(column << layout.interleaved) {}

        DEVICE void request(const T *h) const {
            prefetch(h + in_h);
            if (layout.gated)
                prefetch(h + in_h + layout.to_other);
        }

        DEVICE Inputs read(const T *h) const { return layout.load(h + in_h); }
        DEVICE bool has(int) const { return true; }
        DEVICE Gates<N> gates_of(const Inputs &h) const { return layout.gates_of(h); }
        DEVICE void read_da(int row, float (&da)[N]) const { read_sums(row, in_tile, true, da); }
        DEVICE void write_dh(T *to, const Gates<N> &d) const { layout.store(to + in_h, d); }

        DEVICE void write_a(T *to, const float (&a)[N]) const {
            Vector<T, N>::of(a).store(to + column);
        }
    };

    /* Likewise in f32, where single elements move fast enough, and need no alignment: every
     * `lanes`th one. */
    struct Singles {
        static constexpr int N = TILE / WARP;
        using Inputs = Gates<N>;

        int each, to_up; /* h's columns from one gate to the next, and to its up if there is one */
        Range outputs;
        int in_tile, lanes;

        DEVICE Singles(int32_t layout, int width, Range outputs, int lane, int lanes)
            : each(layout == MOE_GATE_INTERLEAVED ? 2 : 1),
              to_up(layout == MOE_GATE_CONCATENATED ? width : each - 1), outputs(outputs),
              in_tile(lane), lanes(lanes) {}

        DEVICE int column(int i) const { return outputs.begin + in_tile + i * lanes; }

        DEVICE void request(const float *h) const {
            const float *const gate =
                h + each * (outputs.begin + least(in_tile * N, outputs.count - 1));
            prefetch(gate);
            prefetch(gate + to_up);
        }

        DEVICE Inputs read(const float *h) const {
            Inputs inputs;
#pragma unroll
            for (int i = 0; i < N; i++) {
                inputs.g[i] = has(i) ? h[each * column(i)] : 0.0f;
                inputs.u[i] = has(i) && to_up ? (h + to_up)[each * column(i)] : 1.0f;
            }
            return inputs;
        }

        DEVICE bool has(int i) const { return in_tile + i * lanes < outputs.count; }
        DEVICE Gates<N> gates_of(const Inputs &h) const { return h; }

        DEVICE void read_da(int row, float (&da)[N]) const {
#pragma unroll
            for (int i = 0; i < N; i++)
                da[i] = *sum_at(row, in_tile + i * lanes);
        }

        DEVICE void write_dh(float *to, const Gates<N> &d) const {
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (has(i))
                    to[each * column(i)] = d.g[i];
                if (has(i) && to_up)
                    (to + to_up)[each * column(i)] = d.u[i];
            }
        }

        DEVICE void write_a(float *to, const float (&a)[N]) const {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (has(i))
                    to[column(i)] = a[i];
        }
    };

    /* Narrow rows share a warp. */
    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        using Part = std::conditional_t<sizeof(T) == sizeof(float), Singles, Octet<T>>;
        constexpr int N = Part::N;
        const Range outputs = pieces[number].columns;
        const int shift = 32 - __clz((outputs.count - 1) / N), lanes = 1 << shift;
        const Part part(options.gate_layout, pieces.width, outputs, threadIdx.x & (lanes - 1),
                        lanes);
        const int top = int(threadIdx.x >> shift), step = THREADS >> shift;
        const int rows = run.expert >= 0 && part.in_tile < outputs.count ? run.rows.count : 0;

        /* The loop below reads only one row ahead, which hides the cache but not memory. */
#pragma unroll 1
        for (int row = top + step; row < rows; row += step)
            part.request(row_of<T>(h, run.rows.begin + row));
        typename Part::Inputs next = {};
        float next_scale = 1.0f;
        const auto read = [&](int row) {
            if (row >= rows)
                return;
            next = part.read(row_of<T>(h, run.rows.begin + row));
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
                    const Gates<N> gates = part.gates_of(inputs);
                    Gates<N> d;
                    float da[N], a[N];
                    part.read_da(row, da);
#pragma unroll
                    for (int i = 0; i < N; i++) {
                        const auto gradient =
                            activation.gradient(gates.g[i], gates.u[i], row_scale * da[i]);
                        d.g[i] = gradient.dg;
                        d.u[i] = gradient.du;
                        a[i] = row_scale * gradient.a;
                        dscale = part.has(i) ? fmaf(da[i], gradient.a, dscale) : dscale;
                    }
                    part.write_dh(row_of<T>(dh, run.rows.begin + row), d);
                    if (scaled_a.data)
                        part.write_a(row_of<T>(scaled_a, run.rows.begin + row), a);
                }
                if (!partials.data)
                    continue;
                dscale = warp_sum(dscale, lanes);
                if (part.in_tile == 0 && row < run.rows.count)
                    partials[number][run.rows.begin + row] = dscale;
            }
        });
    }
};

#endif

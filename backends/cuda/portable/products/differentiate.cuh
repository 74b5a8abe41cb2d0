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

    template <class T>
    DEVICE static T *row_of(const AnyFloats &matrix, int row) {
        return static_cast<T *>(matrix.data) + row * matrix.stride;
    }

    /* The N outputs of a row that a thread takes, in 16 bits: an aligned octet. */
    template <class T>
    struct Octet {
        static constexpr int N = OCTET;
        struct Inputs {
            Vector<T, N> low, high;
        };

        GateOctets gate;
        int width, in_tile, column;

        DEVICE Octet(int32_t layout, int width, Range outputs, int lane, int)
            : gate{layout}, width(width), in_tile(lane * N), column(outputs.begin + in_tile) {}

        DEVICE void request(const T *h) const {
            prefetch(h + gate.first(column));
            if (gate.gated())
                prefetch(h + gate.second(column, width));
        }

        DEVICE Inputs read(const T *h) const {
            return {Vector<T, N>::load(h + gate.first(column)),
                    gate.gated() ? Vector<T, N>::load(h + gate.second(column, width)) : ones<T>()};
        }

        DEVICE bool has(int) const { return true; }
        DEVICE float2 pick(const Inputs &h, int i) const { return gate.pick(h.low, h.high, i); }
        DEVICE void read_da(int row, float (&da)[N]) const { read_sums(row, in_tile, true, da); }

        DEVICE void write_dh(T *to, const float (&dg)[N], const float (&du)[N]) const {
            float low[N], high[N];
#pragma unroll
            for (int i = 0; i < N; i++) {
                low[i] = gate.place(dg, du, 0, i);
                high[i] = gate.place(dg, du, 1, i);
            }
            Vector<T, N>::of(low).store(to + gate.first(column));
            if (gate.gated())
                Vector<T, N>::of(high).store(to + gate.second(column, width));
        }

        DEVICE void write_a(T *to, const float (&a)[N]) const {
            Vector<T, N>::of(a).store(to + column);
        }
    };

    /* Likewise in f32, where single elements move fast enough, and need no alignment: every
     * `lanes`th one. */
    struct Singles {
        static constexpr int N = TILE / WARP;
        struct Inputs {
            float g[N], u[N];
        };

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
        DEVICE float2 pick(const Inputs &h, int i) const { return make_float2(h.g[i], h.u[i]); }

        DEVICE void read_da(int row, float (&da)[N]) const {
#pragma unroll
            for (int i = 0; i < N; i++)
                da[i] = *sum_at(row, in_tile + i * lanes);
        }

        DEVICE void write_dh(float *to, const float (&dg)[N], const float (&du)[N]) const {
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (has(i))
                    to[each * column(i)] = dg[i];
                if (has(i) && to_up)
                    (to + to_up)[each * column(i)] = du[i];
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
                    float da[N], dg[N], du[N], a[N];
                    part.read_da(row, da);
#pragma unroll
                    for (int i = 0; i < N; i++) {
                        const float2 pair = part.pick(inputs, i);
                        const auto gradient =
                            activation.gradient(pair.x, pair.y, row_scale * da[i]);
                        dg[i] = gradient.dg;
                        du[i] = gradient.du;
                        a[i] = row_scale * gradient.a;
                        dscale = part.has(i) ? fmaf(da[i], gradient.a, dscale) : dscale;
                    }
                    part.write_dh(row_of<T>(dh, run.rows.begin + row), dg, du);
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

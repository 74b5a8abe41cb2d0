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
        return add_partials(launch, partials.data, int(partials.stride),
                            runs_of(moe_tensor{}, pieces.count(), 1, false),
                            vectors_of(args.dscale), false);
    }

    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        if constexpr (sizeof(T) < sizeof(float))
            if (vectors)
                return finish_in<THREADS, T, VectorShare<T>>(run, number);
        finish_in<THREADS, T, SinglesShare<T>>(run, number);
    }

    /* Brings the tile's h into the cache: finish_in reads too little ahead to hide memory. */
    template <int THREADS, class T>
    DEVICE void request_h(Range rows, Range outputs) const {
        constexpr int LINE = 64 / sizeof(T);
        const int each = options.gate_layout == MOE_GATE_INTERLEAVED ? 2 : 1;
        const int halves = options.gate_layout == MOE_GATE_CONCATENATED ? 2 : 1;
        const int last = each * outputs.count - 1, half = int(threadIdx.x) % halves;
#pragma unroll 1
        for (int row = int(threadIdx.x) / halves; row < rows.count; row += THREADS / halves) {
            const T *from =
                row_of<T>(h, rows.begin + row) + each * outputs.begin + half * pieces.width;
#pragma unroll 1
            for (int at = 0; at < last + LINE; at += LINE)
                prefetch(from + least(at, last));
        }
    }

    /* Each thread leaves its term of a row's dscale in place of its first sum there. */
    template <int THREADS, class T, class Share>
    DEVICE void finish_in(Run run, int number) const {
        constexpr int N = Share::N;
        const Share share(options.gate_layout, pieces.width, pieces[number]);
        const RowLanes lanes = share.lanes;
        const int step = lanes.step<THREADS>(), first_row = run.rows.begin + lanes.top;
        const int turns =
            run.expert >= 0 && share.exists ? lanes.turns<THREADS>(run.rows.count) : 0;
        if (run.expert >= 0 && run.rows.count > step)
            request_h<THREADS, T>(run.rows, pieces[number]);

        const T *h_row = row_of<T>(h, first_row);
        T *dh_row = row_of<T>(dh, first_row), *a_row = row_of<T>(scaled_a, first_row);
        float *const terms = sum_at(lanes.top, Share::first_sum(lanes.own));
        typename Share::Inputs next = {};
        float next_scale = 1.0f;
        const auto read = [&](int turn) {
            if (turn >= turns)
                return;
            next = share.read_h(h_row);
            next_scale = scale ? scale[first_row + turn * step] : 1.0f;
            h_row += step * h.stride;
        };
        read(0);
        with_activation<sizeof(T) == 2>(options, [&](auto activation) {
#pragma unroll 1
            for (int turn = 0; turn < turns; turn++) {
                const Gates<N> gates = share.gates_of(next);
                const float row_scale = next_scale;
                read(turn + 1);
                Gates<N> d;
                float da[N], a[N], dscale = 0.0f;
                share.read_sums(turn * step, da);
#pragma unroll
                for (int i = 0; i < N; i++) {
                    const auto gradient =
                        activation.gradient(gates.g[i], gates.u[i], row_scale * da[i]);
                    d.g[i] = gradient.dg;
                    d.u[i] = gradient.du;
                    a[i] = row_scale * gradient.a;
                    dscale = share.has(i) ? fmaf(da[i], gradient.a, dscale) : dscale;
                }
                terms[turn * step * TILE] = dscale;
                share.write_h(dh_row, d);
                if (scaled_a.data)
                    share.write_a(a_row, a);
                dh_row += step * dh.stride, a_row += step * scaled_a.stride;
            }
        });
        if (partials.data)
            add_terms<THREADS, Share>(run, number, run.expert >= 0 ? share.busy_lanes() : 0);
    }

    /* Four lanes take a row. */
    template <int THREADS, class Share>
    DEVICE void add_terms(Run run, int number, int terms) const {
        constexpr int LANES = 4;
        __syncthreads();
#pragma unroll 1
        for (int top = 0; top < run.rows.count; top += THREADS / LANES) {
            const int row = top + int(threadIdx.x) / LANES, own = int(threadIdx.x) % LANES;
            float sum = 0.0f;
#pragma unroll
            for (int i = 0; i < TILE / Share::N; i += LANES)
                if (row < run.rows.count && own + i < terms)
                    sum += *sum_at(row, Share::first_sum(own + i));
            sum = warp_sum(sum, LANES);
            if (own == 0 && row < run.rows.count)
                partials[number][run.rows.begin + row] = sum;
        }
    }
};

#endif

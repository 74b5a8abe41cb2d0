/* The epilogue of matmul_act.
 *
 * With a gate, a tile holds the gates and the ups of half a tile of outputs. The activation sees h
 * as it is stored, rounded, so that the gradient belongs to the same function. */
#ifndef MOE_PORTABLE_PRODUCTS_ACTIVATE_CUH
#define MOE_PORTABLE_PRODUCTS_ACTIVATE_CUH

#include <initializer_list>

#include "../activation.cuh"
#include "row_product.cuh"
#include "write_rows.cuh"

struct Activate : PlainEpilogue {
    using Args = moe_matmul_act_args;

    moe_activation options;
    AnyFloats h, a;

    static RowOperands operands_of(const Args &args) {
        return {args.x, args.index, args.offsets, args.w, args.bias, false};
    }

    static moe_tensor ups_of(const Args &args) {
        moe_tensor ups = args.h;
        if (args.activation.gate_layout == MOE_GATE_CONCATENATED)
            ups.mem.offset += uint64_t(args.a.shape[1]) * moe_dtype_bytes(args.a.dtype);
        return ups;
    }

    /* In 16 bits, unaligned rows take longer to write from here than in a kernel of their own. */
    static bool can_write(const Args &args) {
        constexpr int FEW = 1 << 18; /* outputs, which take less than that kernel's launch */
        return args.a.dtype == MOE_F32 || moe_elements(&args.a) <= FEW ||
               (rows_aligned(args.a, VECTOR_BYTES) && rows_aligned(args.h, VECTOR_BYTES) &&
                rows_aligned(ups_of(args), VECTOR_BYTES));
    }

    static TilePieces pieces_of(const Args &args, int longest) {
        const int32_t layout = args.activation.gate_layout;
        int overlap = 0;
        for (const moe_tensor &output : {args.a, args.h, ups_of(args)})
            overlap = most(overlap, overlap_for(output, args.w.shape[2]));
        return {int(args.a.shape[1]), layout == MOE_GATE_NONE ? longest : longest / 2, overlap};
    }

    Activate(const Args &args, int longest, float *)
        : PlainEpilogue{pieces_of(args, longest)}, options(args.activation), h(floats_of(args.h)),
          a(floats_of(args.a)) {}

    DEVICE bool concatenated() const { return options.gate_layout == MOE_GATE_CONCATENATED; }
    DEVICE bool interleaved() const { return options.gate_layout == MOE_GATE_INTERLEAVED; }

    DEVICE Edge weight_edge(int number) const {
        const Range outputs = pieces[number].columns;
        if (concatenated())
            return {outputs, {pieces.width + outputs.begin, outputs.count}};
        return Edge::of({outputs.begin << interleaved(), outputs.count << interleaved()});
    }

    /* The gates and ups of N outputs, as h holds them. */
    template <class T, int N>
    DEVICE void read_h(int row, int column, bool aligned, float (&g)[N], float (&u)[N]) const {
        if (interleaved()) {
            float mixed[2 * N];
            read_sums(row, 2 * column, aligned, mixed);
#pragma unroll
            for (int i = 0; i < N; i++)
                g[i] = mixed[2 * i], u[i] = mixed[2 * i + 1];
        } else {
            read_sums(row, column, aligned, g);
#pragma unroll
            for (float &up : u)
                up = 1.0f;
            if (concatenated())
                read_sums(row, HALF_TILE + column, aligned, u);
        }
        const auto gates = Vector<T, N>::of(g), ups = Vector<T, N>::of(u);
#pragma unroll
        for (int i = 0; i < N; i++)
            g[i] = gates[i], u[i] = ups[i];
    }

    template <int THREADS, class T>
    DEVICE void finish(Run run, int number) const {
        const TilePiece piece = pieces[number];
        const auto corner = [&](const AnyFloats &out, int column) {
            return Rows<T>{static_cast<T *>(out.data) + column, out.stride}.from(run.rows.begin);
        };
        const int each = 1 + interleaved();
        const TilePiece of_h = {{each * piece.columns.begin, each * piece.columns.count},
                                each * piece.own,
                                piece.follows};
#pragma unroll 1
        for (int half = 0; h.data && half <= concatenated(); half++)
            write_sums<THREADS>(corner(h, half * pieces.width + of_h.columns.begin), run.rows.count,
                                of_h, half * HALF_TILE);

        with_activation<sizeof(T) == 2>(options, [&](auto activation) {
            write_rows<THREADS>(corner(a, piece.columns.begin), run.rows.count, piece,
                                [&](int row, int column, bool aligned, auto &values) {
                                    constexpr int N = sizeof values / sizeof(float);
                                    float g[N], u[N];
                                    read_h<T>(row, column, aligned, g, u);
#pragma unroll
                                    for (int i = 0; i < N; i++)
                                        values[i] = activation.value(g[i], u[i]);
                                });
        });
    }
};

#endif

/* What a math warp does with a strip's sums, once they are rounded.
 *
 * A finisher is made from its Args and the width of its outputs. It has suits(args), the portable
 * Epilogue that does the same, its chief RESULT, and finish<T>(strip, sums). */
#ifndef MOE_SM90_STREAM_ROWS_FINISHES_CUH
#define MOE_SM90_STREAM_ROWS_FINISHES_CUH

#include "../plain_swiglu.cuh"
#include "image.cuh"
#include "portable/products/activate.cuh"
#include "portable/products/halves.cuh"
#include "portable/products/store.cuh"

namespace stream_rows {

constexpr int CHUNKS = EDGE / CHUNK;

struct Storing {
    using Epilogue = Store;
    using Args = Epilogue::Args;
    static constexpr auto RESULT = &Args::out;

    Results out;

    static bool suits(const Args &args) { return Results::can_be(args.out); }

    Storing(const Args &args, int width) : out(args.out, width) {}

    template <class T>
    DEVICE void finish(const Strip &strip, const Words<CHUNKS> &sums) const {
        write_lines(Line<CHUNKS>(out, strip, 0, sums));
    }
};

/* For gates that are concatenated. The activation sees h as it is stored. */
struct Activating {
    using Epilogue = Activate;
    using Args = Epilogue::Args;
    static constexpr auto RESULT = &Args::a;
    static constexpr int COUNT = CHUNKS / 2;

    moe_activation options;
    bool plain;
    Results h, a;

    static bool suits(const Args &args) {
        return is_paired(args) && Results::can_be(args.h) && Results::can_be(args.a);
    }

    Activating(const Args &args, int width)
        : options(args.activation), plain(PlainSwiglu::serves(options)), h(args.h, width),
          a(args.a, width) {}

    template <class T>
    DEVICE void finish(const Strip &strip, const Words<CHUNKS> &sums) const {
        Words<COUNT> gates, ups;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int at = i / HALF_LINE_CHUNKS * BOX_CHUNKS + i % HALF_LINE_CHUNKS;
            gates[i] = sums[at], ups[i] = sums[at + HALF_LINE_CHUNKS];
        }
        if (h.first)
            write_lines(Line<COUNT>(h, strip, 0, gates), Line<COUNT>(h, strip, 1, ups));
        const auto activate = [&](auto activation) {
            strip.for_each_word<COUNT>([&](int i) {
                const float2 g = unpack_pair<T>(opaque(gates[i])), u = unpack_pair<T>(ups[i]);
                gates[i] = pack_pair<T>(activation.value(g.x, u.x), activation.value(g.y, u.y));
            });
        };
        plain ? activate(PlainSwiglu()) : with_activation<true>(options, activate);
        write_lines(Line<COUNT>(a, strip, 0, gates));
    }
};

} // namespace stream_rows

#endif

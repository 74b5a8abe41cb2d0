/* How a math warp's sums reach dw or a partial, whose rows may have any alignment. They go through
 * shared memory in patches of 16 along A by 32 along B, whose lines run along those rows. */
#ifndef MOE_SM90_STREAM_RESULTS_CUH
#define MOE_SM90_STREAM_RESULTS_CUH

#include "layout.cuh"
#include "ptx/ampere.cuh"

namespace stream {

constexpr int PATCH_N = 32;

class Patch {
    /* These keep the banks apart. */
    static constexpr int PITCH_ALONG_A = WARP_COLUMNS + 4, PITCH_ALONG_B = PATCH_N + 8;
    static_assert(PATCH_FLOATS == PATCH_N * PITCH_ALONG_A &&
                  PATCH_FLOATS == WARP_COLUMNS * PITCH_ALONG_B);

    float *const floats;
    const bool along_a, accumulate;
    const Matrices &matrices;
    const AnyFloats out;
    /* Behind a shuffle, an element's address takes one instruction. */
    const uint32_t stride = shuffle(uint32_t(out.stride), lane_id());

    /* N elements at a time, to this corner. */
    template <int N, bool ALONG_A, class Element>
    DEVICE void write_lines(Element *corner, int lines, int length) const {
        constexpr int LANES = (ALONG_A ? WARP_COLUMNS : PATCH_N) / N, STEP = WARP / LANES;
        constexpr int PITCH = ALONG_A ? PITCH_ALONG_A : PITCH_ALONG_B;
        constexpr int BATCH = N == 1 ? 8 : N == 4 ? 2 : 1;
        const uint32_t lane = opaque(lane_id()), top = lane / LANES, at = lane % LANES * N;
        const uint32_t apart = STEP * stride * uint32_t(sizeof(Element));
        const float *from = floats + top * PITCH + at;
        const char *first = reinterpret_cast<char *>(corner + (top * stride + at));
        const auto place = [&](uint32_t turn) {
            return (Element *)(first + uint64_t(apart) * turn);
        };
#pragma unroll 1
        for (int left = int(at) < length ? lines - int(top) : 0; left > 0; left -= BATCH * STEP) {
            float values[BATCH][N];
            first = settled(first);
#pragma unroll
            for (int i = 0; i < BATCH * N; i++) {
                const float *const line = from + i / N * STEP * PITCH;
                values[i / N][i % N] = N == 1 ? *line : Quad::load(line + i % N / 4 * 4)[i % 4];
            }
            if (accumulate) {
#pragma unroll
                for (int turn = 0; turn < BATCH; turn++) {
                    const auto old = turn * STEP < left ? Vector<Element, N>::load(place(turn))
                                                        : Vector<Element, N>();
#pragma unroll
                    for (int i = 0; i < N; i++)
                        values[turn][i] += old[i];
                }
            }
#pragma unroll
            for (int turn = 0; turn < BATCH; turn++)
                if (turn * STEP < left)
                    Vector<Element, N>::of(values[turn]).store(place(turn));
            from += BATCH * STEP * PITCH, first += uint64_t(apart) * BATCH;
        }
    }

    template <bool ALONG_A, class Element>
    DEVICE void write_as(Range rows, Range columns) const {
        Element *const corner =
            static_cast<Element *>(out.data) + rows.begin * out.stride + columns.begin;
        const int lines = least(rows.count, ALONG_A ? PATCH_N : WARP_COLUMNS);
        matrices.vectors
            ? write_lines<VECTOR_LENGTH<Element>, ALONG_A>(corner, lines, columns.count)
            : write_lines<1, ALONG_A>(corner, lines, columns.count);
    }

  public:
    /* The target is a step's. */
    DEVICE Patch(const Gradient &call, float *floats, int target)
        : floats(floats), along_a(call.a_along_rows), accumulate(target >= 0 && call.accumulate),
          matrices(target >= 0 ? call.dw : call.partials),
          out(matrices[target >= 0 ? target : ~target]) {}

    /* From a thread's sums for COUNT columns of B. */
    template <int COUNT>
    DEVICE void fill(const float *sums) const {
        const uint32_t lane = opaque(lane_id()), m = lane / 4, n = lane % 4 * 2;
        if (along_a) {
            float *const own = floats + n * PITCH_ALONG_A + m;
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++)
                own[(i / 4 * 8 + i % 2) * PITCH_ALONG_A + i / 2 % 2 * 8] = sums[i];
        } else {
            float2 *const own = reinterpret_cast<float2 *>(floats + m * PITCH_ALONG_B + n);
#pragma unroll
            for (int i = 0; i < COUNT / 4; i++)
                own[i % 2 * 4 * PITCH_ALONG_B + i / 2 * 4] = {sums[2 * i], sums[2 * i + 1]};
        }
    }

    /* As the sums of the first of these columns of A and B. */
    template <class T>
    DEVICE void write(Range a, Range b) const {
        if (out.dtype == MOE_F32)
            along_a ? write_as<true, float>(b, a) : write_as<false, float>(a, b);
        else
            along_a ? write_as<true, T>(b, a) : write_as<false, T>(a, b);
    }
};

} // namespace stream

#endif

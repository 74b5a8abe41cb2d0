/* The outputs of a tile's row that one thread takes, in the epilogues that have an activation. */
#ifndef MOE_PORTABLE_PRODUCTS_GATE_SHARES_CUH
#define MOE_PORTABLE_PRODUCTS_GATE_SHARES_CUH

#include "../gates.cuh"
#include "tile.cuh"

/* Both are made from (the gate layout, I, the tile's outputs). They find sums by how far they lie
 * below the thread's first. */

template <class T>
struct VectorShare : VectorOutputs<T> {
    using Outputs = VectorOutputs<T>;
    using Outputs::N, Outputs::write_h, typename Outputs::Inputs;

    RowLanes lanes;
    bool exists;
    int count, in_tile;

    DEVICE VectorShare(int32_t layout, int width, Range outputs)
        : VectorShare(layout, width, outputs, RowLanes(outputs.count / N)) {}

    DEVICE VectorShare(int32_t layout, int width, Range outputs, RowLanes lanes)
        : Outputs(layout, width, outputs.begin + lanes.own * N), lanes(lanes),
          exists(lanes.own * N < outputs.count), count(outputs.count), in_tile(lanes.own * N) {}

    DEVICE static int first_sum(int lane) { return lane * N; }
    DEVICE int busy_lanes() const { return count / N; }

    /* Where the tile's sums are one for each output. */
    DEVICE void read_sums(int down, float (&sums)[N]) const {
        SumsColumn<N>(lanes.top, in_tile).read(down, sums);
    }

    /* Where they are h: interleaved, or with the ups in the tile's second half. */
    DEVICE Inputs round_sums(int down) const {
        const int first = in_tile << this->interleaved;
        float one[N], other[N];
        SumsColumn<N>(lanes.top, first).read(down, one);
#pragma unroll
        for (float &up : other)
            up = 1.0f;
        if (this->gated)
            SumsColumn<N>(lanes.top, first + (this->interleaved ? N : HALF_TILE)).read(down, other);
        return {Vector<T, N>::of(one), Vector<T, N>::of(other)};
    }

    DEVICE void write_h(T *to, const Inputs &h) const {
        h.one.stream(to + this->in_h);
        if (this->gated)
            h.other.stream(to + this->in_h + this->to_other);
    }
};

template <class T>
struct SinglesShare : SingleOutputs<T, TILE / WARP> {
    using Outputs = SingleOutputs<T, TILE / WARP>;
    using Outputs::N, typename Outputs::Elements, typename Outputs::Inputs;

    RowLanes lanes;
    bool exists;

    DEVICE SinglesShare(int32_t layout, int width, Range outputs)
        : SinglesShare(layout, width, outputs, RowLanes(ceil_div(outputs.count, N))) {}

    DEVICE SinglesShare(int32_t layout, int width, Range outputs, RowLanes lanes)
        : Outputs(layout, width, outputs.begin, outputs.count, lanes.own, 1 << lanes.shift),
          lanes(lanes), exists(this->has(0)) {}

    DEVICE static int first_sum(int lane) { return lane; }
    DEVICE int busy_lanes() const { return least(this->count, this->threads); }

    DEVICE void read_sums(int down, float (&values)[N]) const {
#pragma unroll
        for (int i = 0; i < N; i++)
            SumsColumn<1>(lanes.top, this->number(i)).read(down, values + i);
    }

    DEVICE Inputs round_sums(int down) const {
        const int pitch = this->pitch, up_in_tile = pitch > 1 ? 1 : this->to_up ? HALF_TILE : 0;
        Gates<N> h;
#pragma unroll
        for (int i = 0; i < N; i++) {
            SumsColumn<1>(lanes.top, pitch * this->number(i)).read(down, h.g + i);
            SumsColumn<1>(lanes.top, pitch * this->number(i) + up_in_tile).read(down, h.u + i);
        }
        return {Elements::of(h.g), Elements::of(h.u)};
    }
};

/* Whether an epilogue would write so many single 16-bit elements of a matrix like this one, that a
 * launch is worth a kernel whose blocks do nothing else. */
inline bool many_singles(const moe_tensor &matrix) {
    return matrix.dtype != MOE_F32 && moe_elements(&matrix) > 1 << 19;
}

/* A matrix's row of T. */
template <class T>
DEVICE T *row_of(const AnyFloats &matrix, int row) {
    return static_cast<T *>(matrix.data) + row * matrix.stride;
}

#endif

/* The gates and ups of a patch, in h or in its gradient. */
#ifndef MOE_PORTABLE_GATE_ROWS_CUH
#define MOE_PORTABLE_GATE_ROWS_CUH

#include "gates.cuh"
#include "patches.cuh"

template <class T, int N>
struct GateRows {
    GateLayout<T, N> layout;
    PatchRows<T> rows;

    DEVICE GateRows(Rows<T> h, const Patch &patch, int32_t gate_layout, int width)
        : layout(gate_layout, width), rows(patch.rows_of(h, layout.length)) {}

    DEVICE T *at(Spot spot) const {
        return rows.at(spot.row, uint32_t(spot.column * layout.length));
    }
    DEVICE Gates<N> load(Spot spot) const { return layout.gates_of(layout.load(at(spot))); }
    DEVICE void store(Spot spot, const Gates<N> &gates) const { layout.store(at(spot), gates); }
};

#endif

/* The operands of combine_wgrad, for its kernels. */
#ifndef MOE_PORTABLE_COMBINE_WGRAD_CUH
#define MOE_PORTABLE_COMBINE_WGRAD_CUH

#include "divisor.cuh"
#include "slots.cuh"
#include "tiling.cuh"

template <class T>
struct Dots {
    Rows<T> src, dout;
    SlotMap map;
    Divisor top_k;
    float *dweights;
    int tokens, rows, vectors;
    uint32_t *fault;
};

/* For vectors of `length` elements. */
template <class T>
Dots<T> dots_of(const moe_combine_wgrad_args &args, int length, const gpu_device &device) {
    return {rows_of<T>(args.src),
            rows_of<T>(args.dout),
            slot_map_of(args.row_of_slot, args.slot_offsets),
            Divisor(args.row_of_slot.shape[1]),
            data_of<float>(args.dweights),
            int(args.dout.shape[0]),
            int(args.src.shape[0]),
            int(args.dout.shape[1] / length),
            device.fault};
}

inline bool has_vectors(const moe_combine_wgrad_args &args) {
    return in_vectors(args.dout.shape[1], args.dout, args.src);
}

#endif

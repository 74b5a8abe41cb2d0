/* The operands of gather, for its kernels. */
#ifndef MOE_PORTABLE_GATHER_CUH
#define MOE_PORTABLE_GATHER_CUH

#include "slots.cuh"

struct Source {
    int token = -1;
    float weight = 0.0f;
};

/* The inverse map lets a kernel read each token once, but is not trusted: a row that it misses,
 * such as padding, must be copied too. */
struct Gather {
    Rows<char> src, out; /* strides in bytes */
    const int32_t *index, *slot_of_row;
    const float *weights;
    SlotMap inverse;
    OwnedRows owned_rows;
    AnyInts row_count;
    int tokens, slots, rows;
    uint32_t *fault;

    DEVICE void count_rows() { rows = least(rows - 1, last_counted_row(row_count)) + 1; }
    DEVICE bool has_row(int64_t row) const { return row >= 0 && row < rows; }

    DEVICE int entry_of(int row) const { return index ? index[row] : row; }

    DEVICE Source source_of(int row) const { return source_of(row, entry_of(row)); }
    DEVICE Source source_of(int row, int entry) const {
        const int slot = slot_of_row ? checked_index(slot_of_row[row], slots, fault) : row;
        const int token = checked_index(entry, tokens, fault);
        if (token < 0 || slot < 0 || !owned_rows.bounds(fault).holds(row))
            return {};
        return {token, weights ? weights[slot] : 1.0f};
    }

    DEVICE bool inverse_misses(int row, Source source) const {
        const Span owned = source.token < 0 ? Span() : inverse.hinted_slots(source.token);
        bool reached = false;
#pragma unroll 4
        for (int slot = owned.begin; slot < owned.end; slot++)
            reached |= inverse.rows[slot] == row;
        return !reached;
    }
};

inline int64_t row_bytes(const moe_gather_args &args) {
    return args.out.shape[1] * moe_dtype_bytes(args.out.dtype);
}

inline bool moves_in(int bytes, const moe_gather_args &args) {
    return row_bytes(args) % bytes == 0 && rows_aligned(args.src, bytes) &&
           rows_aligned(args.out, bytes);
}

/* Whether to follow the inverse map. Narrow rows are best written in order, above all those that
 * share sectors. A token with one row is read once anyway, and a few stay in the cache. */
inline bool reads_once(const moe_gather_args &args) {
    constexpr int64_t MIN_ALIGNED_BYTES = 128, MIN_BYTES = 512, WIDE_BYTES = 1024;
    const int64_t bytes = row_bytes(args);
    const bool aligned = moves_in(VECTOR_BYTES, args);
    const int64_t cached = aligned && bytes >= WIDE_BYTES ? 4 << 20 : 24 << 20;
    return bytes >= (aligned ? MIN_ALIGNED_BYTES : MIN_BYTES) &&
           args.src.shape[0] * bytes > cached &&
           moe_elements(&args.row_of_slot) > args.src.shape[0];
}

inline Gather gather_of(const moe_gather_args &args, const gpu_device &device) {
    const auto byte_rows_of = [](const moe_tensor &tensor) {
        return Rows<char>{data_of<char>(tensor), tensor.stride[0] * moe_dtype_bytes(tensor.dtype)};
    };
    const int64_t slots = moe_present(&args.weights)       ? moe_elements(&args.weights)
                          : moe_present(&args.row_of_slot) ? moe_elements(&args.row_of_slot)
                                                           : INT32_MAX;
    return {byte_rows_of(args.src),
            byte_rows_of(args.out),
            data_of<int32_t>(args.index),
            data_of<int32_t>(args.slot_of_row),
            data_of<float>(args.weights),
            slot_map_of(args.row_of_slot, args.slot_offsets),
            owned_rows_of(args.offsets, args.out.shape[0]),
            ints_of(args.row_count),
            int(args.src.shape[0]),
            int(slots),
            int(args.out.shape[0]),
            device.fault};
}

/* Rows of single bytes have no weights. */
template <class T, int N>
DEVICE Vector<T, N> weighted(Vector<T, N> vector, float weight) {
    if constexpr (sizeof(T) > 1) {
        float values[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = vector[i] * weight;
        return Vector<T, N>::of(values);
    } else {
        return vector;
    }
}

#endif

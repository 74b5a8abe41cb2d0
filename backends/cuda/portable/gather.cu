/* out[r] = src[index[r]] * weight, at any width and alignment.
 *
 * A block looks up the sources of some rows, and then copies them as one patch. It takes
 * consecutive rows or, so that each token comes from memory once, those of consecutive slots. */
#include "gather.cuh"
#include "kernels.h"
#include "patches.cuh"

namespace {

/* Zeros without `from`, and nothing without `to`. */
struct __align__(16) Copy {
    const char *from;
    char *to;
};

/* A patch's copies, in shared memory. */
constexpr int MAX_ROWS = 1024;
struct Copies {
    const Copy *rows;
    const float *weights; /* or null */
};

/* Copies the vectors of a patch. Enough loads are in flight to cover the latency of memory. */
template <class T, int N, int COUNT, class Form>
DEVICE void copy_spots(const Patch &patch, Copies copies, Form form) {
    patch.for_each_batch<COUNT>([&](const auto &spots) {
        Vector<T, N> vectors[COUNT] = {};
        char *to[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const Copy copy = copies.rows[spots[i].row];
            const int64_t offset = form.offset(copy, spots[i].column);
            to[i] = copy.to && spots[i].exists ? copy.to + offset : nullptr;
            if (copy.from)
                vectors[i] = form.load(copy.from + offset);
        }
#pragma unroll
        for (int i = 0; i < COUNT && copies.weights; i++)
            vectors[i] = weighted(vectors[i], copies.weights[spots[i].row]);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (to[i])
                vectors[i].store(reinterpret_cast<T *>(to[i]));
    });
}

/* Rows that are whole vectors of N elements. */
template <class T, int N>
struct Aligned {
    static constexpr int COUNT = N > 1 ? 4 : 8;
    int vectors;

    explicit Aligned(int64_t bytes) : vectors(int(bytes / int64_t(N * sizeof(T)))) {}

    DEVICE int64_t offset(Copy, int column) const { return column * int64_t(N * sizeof(T)); }
    DEVICE Vector<T, N> load(const char *from) const {
        return Vector<T, N>::load(reinterpret_cast<const T *>(from));
    }
    DEVICE void copy(const Patch &patch, Copies copies) const {
        copy_spots<T, N, COUNT>(patch, copies, *this);
    }
};

/* Wide rows that are not. Their middle is written in aligned vectors, each cut from five words of
 * the source. The ends, which keep those words inside the row, go an element at a time. */
template <class T>
struct Shifted {
    static constexpr int COUNT = 4, N = VECTOR_LENGTH<T>, WORD = sizeof(uint32_t);
    static constexpr int MIN_ROW_BYTES = 256;

    DEVICE static int head_bytes(Copy copy) {
        return WORD + int(-reinterpret_cast<uintptr_t>(copy.to + WORD) % VECTOR_BYTES);
    }

    struct Ends : Aligned<T, 1> {
        int64_t middle_bytes;

        DEVICE int64_t offset(Copy copy, int column) const {
            const int bytes = column * int(sizeof(T));
            return bytes < head_bytes(copy) ? bytes : bytes + middle_bytes;
        }
    };

    int vectors;
    Ends ends;

    explicit Shifted(int64_t bytes)
        : vectors(int((bytes - 2 * WORD + 1) / VECTOR_BYTES - 1)),
          ends{Aligned<T, 1>(bytes - int64_t(vectors) * VECTOR_BYTES),
               int64_t(vectors) * VECTOR_BYTES} {}

    DEVICE int64_t offset(Copy copy, int column) const {
        return head_bytes(copy) + column * int64_t(VECTOR_BYTES);
    }

    DEVICE Vector<T, N> load(const char *from) const {
        const auto skipped = uint32_t(reinterpret_cast<uintptr_t>(from) % WORD);
        const auto *words = reinterpret_cast<const uint32_t *>(from - skipped);
        const auto cut = [&](int i) {
            return __funnelshift_r(words[i], words[i + 1], 8 * skipped);
        };
        return {make_uint4(cut(0), cut(1), cut(2), cut(3))};
    }

    DEVICE void copy(const Patch &patch, Copies copies) const {
        copy_spots<T, N, COUNT>(patch, copies, *this);
        if (patch.part == 0)
            copy_spots<T, 1, COUNT>(patch.with_width(ends.vectors), copies, ends);
    }
};

/* What is to do for a slot, or else for a row. */
DEVICE Copy copy_for(const Gather &call, int at, bool is_slot, float &weight) {
    const int row = !is_slot ? at : at < call.inverse.count ? call.inverse.rows[at] : -1;
    if (!call.has_row(row))
        return {};
    const Source source = call.source_of(row);
    weight = source.weight;
    if (is_slot ? source.token < 0 : call.inverse.count > 0 && !call.inverse_misses(row, source))
        return {};
    return {source.token < 0 ? nullptr : call.src[source.token], call.out[row]};
}

/* A patch's rows stand for rows of out and, with an inverse map, for the slots of the same numbers
 * too. Half of the block then looks up each kind. */
template <class Form>
__global__ void __launch_bounds__(FILLING_THREADS, 1)
    gather(Gather call, Patches patches, Form form) {
    const int kinds = call.inverse.count > 0 ? 2 : 1, lookers = TILE_THREADS / kinds;
    auto *copies = reinterpret_cast<Copy *>(dynamic_shared());
    auto *weights = reinterpret_cast<float *>(copies + kinds * patches.patch_rows);
    await_earlier_kernels();
    call.count_rows();
    patches.for_each([&](Patch patch) {
        const bool is_slot = int(threadIdx.x) >= lookers;
        bool has_row = false;
#pragma unroll 1
        for (int i = int(threadIdx.x) - is_slot * lookers; i < patch.rows; i += lookers) {
            float weight = 0.0f;
            const Copy copy = copy_for(call, patch.first_row + i, is_slot, weight);
            copies[is_slot * patch.rows + i] = copy;
            weights[is_slot * patch.rows + i] = weight;
            has_row |= !is_slot && copy.to;
        }
#pragma unroll 1
        for (int kind = __syncthreads_or(has_row) ? 0 : 1; kind < kinds; kind++)
            form.copy(patch, {copies + kind * patch.rows,
                              call.weights ? weights + kind * patch.rows : nullptr});
    });
}

template <class Form>
moe_status run_in(const moe_launch *launch, const moe_gather_args &args) {
    Gather call = gather_of(args, device_of(launch));
    call.inverse.count = reads_once(args) ? call.inverse.count : 0;
    const Form form(row_bytes(args));
    const Patches patches(most(call.rows, call.inverse.count), form.vectors,
                          {Form::COUNT, MAX_ROWS}, device_of(launch));
    const size_t shared =
        (1 + reads_once(args)) * (sizeof(Copy) + sizeof(float)) * patches.patch_rows;
    return enqueue(launch, gather<Form>, patches.grid(), TILE_THREADS, shared, call, patches, form);
}

template <class T>
moe_status run_unaligned(const moe_launch *launch, const moe_gather_args &args) {
    return row_bytes(args) >= Shifted<T>::MIN_ROW_BYTES ? run_in<Shifted<T>>(launch, args)
                                                        : run_in<Aligned<T, 1>>(launch, args);
}

/* Without weights the dtype does not matter: rows move as the widest type that they align to. */
moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_gather_args>(op);
    if (!moves_in(2, args))
        return run_unaligned<uint8_t>(launch, args);
    const int32_t dtype = moe_present(&args.weights) ? args.src.dtype
                          : moves_in(4, args)        ? MOE_F32
                                                     : MOE_BF16;
    return with_float_type(dtype, [&](auto tag) {
        using T = typename decltype(tag)::type;
        return moves_in(VECTOR_BYTES, args) ? run_in<Aligned<T, VECTOR_LENGTH<T>>>(launch, args)
                                            : run_unaligned<T>(launch, args);
    });
}

} // namespace

moe_kernel portable_gather = {"portable.patches", sizeof(moe_gather_args), accepts_all, run};

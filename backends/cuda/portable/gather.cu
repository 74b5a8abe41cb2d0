/* out[r] = src[index[r]] * weight, at any width and alignment.
 *
 * A block looks up the sources of some rows, and then copies them as one patch. It takes
 * consecutive rows or, so that each token comes from memory once, those of consecutive slots. */
#include "gather.cuh"
#include "kernels.h"
#include "staging.cuh"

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
    void *spare;          /* the form's own shared bytes */
};

/* The loads that a thread has in flight, enough to cover the latency of memory. */
constexpr int COUNT = 4;

/* With more, the blocks that run together write further apart, and the parts of a sector that two
 * rows share may not meet in the cache. */
constexpr PatchNeeds ONE_BATCH = {COUNT, MAX_ROWS, false, 1, 1};

template <class T, int N, class Form>
DEVICE void copy_spots(const Patch &patch, Copies copies, Form form) {
    patch.for_each_batch<COUNT>([&](const auto &spots) {
        Vector<T, N> vectors[COUNT] = {};
        char *to[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const Copy copy = copies.rows[spots[i].row];
            const auto offset = form.offset(copy, spots[i].column);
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
    static constexpr int BYTES = N * sizeof(T);
    int vectors;

    explicit Aligned(int64_t bytes) : vectors(int(bytes / BYTES)) {}

    PatchNeeds needs() const { return ONE_BATCH; }
    size_t shared_bytes(const Patches &) const { return 0; }
    DEVICE uint32_t offset(Copy, uint32_t column) const { return column * BYTES; }
    DEVICE Vector<T, N> load(const char *from) const {
        return Vector<T, N>::load(reinterpret_cast<const T *>(from));
    }
    DEVICE void copy(const Gather &, const Patch &patch, Copies copies) const {
        copy_spots<T, N>(patch, copies, *this);
    }
};

/* Narrow rows that are not. A patch has consecutive ones, all of each, and no slots. */
template <class T>
struct Staged {
    static constexpr int STRAND = 4, MOST_BYTES = 16 << 10;
    int columns, vectors;

    explicit Staged(int64_t bytes)
        : columns(int(bytes / sizeof(T))), vectors(ceil_div(columns, STRAND)) {}

    PatchNeeds needs() const {
        return {COUNT, least(MOST_BYTES / int(most(vectors, 1) * STRAND * sizeof(T)), MAX_ROWS)};
    }
    size_t shared_bytes(const Patches &patches) const { return Staging<T>::bytes(patches, STRAND); }

    DEVICE void copy(const Gather &call, Patch patch, Copies copies) const {
        patch.rows = least(patch.rows, call.rows - patch.first_row);
        const Rows<T> out = {reinterpret_cast<T *>(call.out.data),
                             call.out.stride / int64_t(sizeof(T))};
        const Staging<T> staging(patch, STRAND, out, columns, copies.spare);
        patch.for_each_batch<COUNT>([&](const auto &spots) {
            Held<T, 1, STRAND> strands[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                const auto *from = reinterpret_cast<const T *>(copies.rows[spots[i].row].from);
                strands[i].load(from, staging.piece_of(patch, spots[i]), from);
            }
#pragma unroll
            for (int i = 0; i < COUNT && copies.weights; i++)
#pragma unroll
                for (auto &element : strands[i].vectors)
                    element = weighted(element, copies.weights[spots[i].row]);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                staging.set(spots[i], staging.piece_of(patch, spots[i]), strands[i]);
        });
        staging.write();
    }
};

/* Wider ones. Their middle is written in aligned vectors, each cut from five words of
 * the source. The ends, which keep those words inside the row, go an element at a time. */
template <class T>
struct Shifted {
    static constexpr int N = VECTOR_LENGTH<T>, WORD = sizeof(uint32_t);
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

    PatchNeeds needs() const { return ONE_BATCH; }
    size_t shared_bytes(const Patches &) const { return 0; }
    DEVICE uint32_t offset(Copy copy, uint32_t column) const {
        return head_bytes(copy) + column * VECTOR_BYTES;
    }

    DEVICE Vector<T, N> load(const char *from) const {
        const auto skipped = uint32_t(reinterpret_cast<uintptr_t>(from) % WORD);
        const auto *words = reinterpret_cast<const uint32_t *>(from - skipped);
        const auto cut = [&](int i) {
            return __funnelshift_r(words[i], words[i + 1], 8 * skipped);
        };
        return {make_uint4(cut(0), cut(1), cut(2), cut(3))};
    }

    DEVICE void copy(const Gather &, const Patch &patch, Copies copies) const {
        copy_spots<T, N>(patch, copies, *this);
        if (patch.part == 0)
            copy_spots<T, 1>(Patch::of(patch.rows, ends.vectors), copies, ends);
    }
};

/* What is to do for a slot, given its row, or else for a row, given its entry of the index. */
DEVICE Copy copy_for(const Gather &call, int at, bool is_slot, int entry, int64_t start,
                     float &weight) {
    const int row = is_slot ? entry : at;
    if (!call.has_row(row))
        return {};
    const Source source = call.source_of(row, is_slot ? call.entry_of(row) : entry);
    weight = source.weight;
    if (is_slot ? source.token < 0 : call.inverse.count > 0 && !call.inverse_misses(row, source))
        return {};
    return {source.token < 0 ? nullptr : call.src[source.token] + start, call.out[row] + start};
}

/* Those of every `step`th row or slot from `first` on, with several loads in flight. */
DEVICE void read_entries(const Gather &call, const Patch &patch, bool is_slot, int first, int step,
                         int *entries) {
    const int count =
        least(patch.rows, (is_slot ? call.inverse.count : call.rows) - patch.first_row);
    const int32_t *map = is_slot ? call.inverse.rows : call.index;
#pragma unroll 1
    for (; first < patch.rows; first += COUNT * step) {
        int read[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int at = first + i * step;
            read[i] = at >= count ? -1 : map ? map[patch.first_row + at] : patch.first_row + at;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (first + i * step < patch.rows)
                entries[first + i * step] = read[i];
    }
}

/* A patch's rows stand for rows of out and, with an inverse map, for the slots of the same numbers
 * too. Half of the block then looks up each kind. */
template <class Form>
__global__ void __launch_bounds__(FILLING_THREADS, 1)
    gather(Gather call, Patches patches, Form form, uint32_t spare_bytes) {
    const int kinds = call.inverse.count > 0 ? 2 : 1, lookers = TILE_THREADS / kinds;
    auto *copies = reinterpret_cast<Copy *>(dynamic_shared() + spare_bytes);
    auto *weights = reinterpret_cast<float *>(copies + kinds * patches.patch_rows);
    await_earlier_kernels();
    call.count_rows();
    patches.for_each([&](Patch patch) {
        const bool is_slot = int(threadIdx.x) >= lookers;
        const int own = int(threadIdx.x) - is_slot * lookers;
        int *entries = reinterpret_cast<int *>(weights) + is_slot * patch.rows;
        /* Each entry then makes way for its weight. */
        read_entries(call, patch, is_slot, own, lookers, entries);
        bool has_row = false;
#pragma unroll 1
        for (int i = own; i < patch.rows; i += lookers) {
            float weight = 0.0f;
            const Copy copy = copy_for(call, patch.first_row + i, is_slot, entries[i],
                                       int64_t(patch.first_column) * VECTOR_BYTES, weight);
            copies[is_slot * patch.rows + i] = copy;
            entries[i] = __float_as_uint(weight);
            has_row |= !is_slot && copy.to;
        }
#pragma unroll 1
        for (int kind = __syncthreads_or(has_row) ? 0 : 1; kind < kinds; kind++)
            form.copy(call, patch,
                      {copies + kind * patch.rows,
                       call.weights ? weights + kind * patch.rows : nullptr, dynamic_shared()});
    });
    call.owned_rows.check_bounds(call.fault);
}

/* Rows of so few elements, such as weights, are not worth a patch: each looks its row up. */
constexpr int FEW_ELEMENTS = 3;
template <class T>
__global__ void __launch_bounds__(TILE_THREADS) gather_elements(Gather call, Divisor columns) {
    await_earlier_kernels();
    call.count_rows();
    const auto at = [](int i) { return (blockIdx.x * COUNT + i) * TILE_THREADS + threadIdx.x; };
    const auto row = [&](int i) { return int(columns.quotient(at(i))); };
    const auto column = [&](int i) { return at(i) - row(i) * columns.value; };
    int entries[COUNT];
    Source sources[COUNT];
    Vector<T, 1> elements[COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        entries[i] = row(i) < call.rows ? call.entry_of(row(i)) : -1;
#pragma unroll
    for (int i = 0; i < COUNT && row(i) < call.rows; i++) {
        sources[i] = call.source_of(row(i), entries[i]);
        if (sources[i].token >= 0)
            elements[i].element =
                reinterpret_cast<const T *>(call.src[sources[i].token])[column(i)];
    }
#pragma unroll
    for (int i = 0; i < COUNT && row(i) < call.rows; i++) {
        const auto element = call.weights ? weighted(elements[i], sources[i].weight) : elements[i];
        element.store(reinterpret_cast<T *>(call.out[row(i)]) + column(i));
    }
    call.owned_rows.check_bounds(call.fault);
}

template <class Form>
moe_status run_in(const moe_launch *launch, const moe_gather_args &args) {
    Gather call = gather_of(args, device_of(launch));
    call.inverse.count = reads_once(args) ? call.inverse.count : 0;
    const Form form(row_bytes(args));
    PatchNeeds needs = form.needs();
    needs.max_rows = least(needs.max_rows, rows_within_reach(args.out));
    const Patches patches(most(call.rows, call.inverse.count), form.vectors, needs,
                          device_of(launch));
    const size_t spare = ceil_div(form.shared_bytes(patches), VECTOR_BYTES) * VECTOR_BYTES;
    const size_t shared =
        spare + (1 + reads_once(args)) * (sizeof(Copy) + sizeof(float)) * patches.patch_rows;
    return enqueue(launch, gather<Form>, patches.grid(), TILE_THREADS, shared, call, patches, form,
                   uint32_t(spare));
}

template <class T>
moe_status run_unaligned(const moe_launch *launch, const moe_gather_args &args) {
    const int64_t columns = row_bytes(args) / int64_t(sizeof(T)),
                  count = args.out.shape[0] * columns;
    if (columns > 0 && columns <= FEW_ELEMENTS && count <= INT32_MAX)
        return enqueue(launch, gather_elements<T>, unsigned(ceil_div(count, COUNT * TILE_THREADS)),
                       TILE_THREADS, 0, gather_of(args, device_of(launch)), Divisor(columns));
    return row_bytes(args) >= Shifted<T>::MIN_ROW_BYTES ? run_in<Shifted<T>>(launch, args)
                                                        : run_in<Staged<T>>(launch, args);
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

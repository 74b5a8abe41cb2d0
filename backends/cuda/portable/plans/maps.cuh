/* The operands of plan, and how its kernels write the maps. */
#ifndef MOE_PORTABLE_PLANS_MAPS_CUH
#define MOE_PORTABLE_PLANS_MAPS_CUH

#include "../divisor.cuh"
#include "../search.cuh"
#include "source.cuh"

struct PlanCall {
    SlotSource source;
    int32_t *counts, *offsets, *row_of_slot, *slot_of_row, *token_of_row, *slot_offsets;
    AnyInts offsets_copy;
    Divisor top_k;
    int slots, rows, align, capacity;

    /* Beside the slots, there may be many rows to pad or many tokens to find. */
    int64_t work() const { return most(slots, most(rows, source.token_count)); }

    __host__ __device__ bool packed() const { return align == 1 && capacity == 0; }

    DEVICE int rows_for(int count) const {
        return capacity > 0 ? capacity : int(ceil_div(uint32_t(count), align) * align);
    }

    DEVICE void set_offset(int expert, int row) const {
        if (expert > source.owners)
            return;
        offsets[expert] = row;
        if (offsets_copy.data)
            offsets_copy.set(expert, row);
    }

    DEVICE void set_row(uint32_t row, int slot, int token) const {
        if (slot_of_row)
            slot_of_row[row] = slot;
        if (token_of_row)
            token_of_row[row] = token;
    }

    /* For the whole grid, given the rows that experts own. */
    DEVICE void write_end(uint32_t used) const {
        const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
        if (thread == 0)
            set_offset(source.local_experts, int(used));
#pragma unroll 1
        for (uint32_t row = used + thread; row < uint32_t(rows); row += gridDim.x * blockDim.x)
            set_row(row, -1, -1);
    }

    /* For the whole grid. */
    DEVICE void write_slot_offsets() const {
        if (slot_offsets)
            search_all(
                0, uint32_t(source.token_count) + 1, blockIdx.x, gridDim.x, slots,
                [&](int slot) { return least(source.tokens.get(slot), INT32_MAX) + 1; },
                [&](uint32_t token, int earlier) { slot_offsets[token] = earlier; });
    }
};

inline PlanCall plan_call_of(const moe_plan_args &args, const gpu_device &device) {
    const moe_maps &maps = args.maps;
    const int64_t local_experts = maps.offsets.shape[0] - 1;
    const int64_t experts =
        moe_present(&args.expert_map) ? args.expert_map.shape[0] : local_experts;
    const int64_t strays = !args.keep_unrouted             ? 0
                           : moe_present(&args.expert_map) ? most(experts, 1)
                                                           : 1;
    return {{ints_of(args.ids), ints_of(args.tokens), ints_of(args.expert_map),
             int(moe_elements(&maps.slot_offsets) - 1), int(experts), int(local_experts + strays),
             int(local_experts), device.fault},
            data_of<int32_t>(maps.counts),
            data_of<int32_t>(maps.offsets),
            data_of<int32_t>(maps.row_of_slot),
            data_of<int32_t>(maps.slot_of_row),
            data_of<int32_t>(maps.token_of_row),
            data_of<int32_t>(maps.slot_offsets),
            ints_of(args.offsets_copy),
            Divisor(args.ids.shape[1]),
            int(moe_elements(&args.ids)),
            int(most(moe_elements(&maps.slot_of_row), moe_elements(&maps.token_of_row))),
            args.align,
            args.capacity};
}

/* The pass that gives slots their rows, but for `read`. Its keys are a window of the experts, and
 * it is made by one of the `blocks` that share their slots. */
struct Placing {
    const PlanCall &call;
    int first_expert, experts;
    uint32_t block, blocks;

    DEVICE int keys() const { return experts; }

    /* Calls note(what row_of_slot is to hold), if that is wanted. */
    template <class Note>
    DEVICE uint32_t give_row(uint32_t item, int key, uint32_t row, Note note) const {
        /* Without a capacity no row is past this. */
        const uint32_t last_row = uint32_t(first_expert + 1 + key) * call.capacity - 1;
        row = key < 0 || row > last_row ? NO_ROW : row;
        if (item != NO_ITEM && call.row_of_slot)
            note(row);
        return key < call.source.owners - first_expert ? row : NO_ROW;
    }

    DEVICE uint32_t assign(uint32_t item, uint32_t slot, int key, uint32_t row) const {
        return give_row(item, key, row, [&](uint32_t own) { call.row_of_slot[slot] = int(own); });
    }

    template <int N>
    DEVICE void put(const uint2 (&sorted)[N]) const {
        const auto has = [&](int i) { return sorted[i].x != NO_ROW; };
        int tokens[N];
        if (call.source.tokens.data) {
            get_ints(call.source.tokens, tokens, has,
                     [&](auto *all, int i) { return all + sorted[i].y; });
        } else {
#pragma unroll
            for (int i = 0; i < N; i++)
                tokens[i] = int(call.top_k.quotient(sorted[i].y));
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            if (has(i))
                call.set_row(sorted[i].x, int(sorted[i].y), tokens[i]);
    }

    /* Thread k gives the slots of key k, and gets its rows. */
    DEVICE int rows_for(int slots) const {
        return call.packed() ? slots : int(threadIdx.x) < experts ? call.rows_for(slots) : 0;
    }

    /* Thread k writes the offset, the count and the padding of key k. */
    DEVICE void write_expert(int first_row, int slots) const {
        if (int(threadIdx.x) < experts && block == 0) {
            const int expert = first_expert + int(threadIdx.x);
            call.set_offset(expert, first_row);
            if (call.counts && expert < call.source.owners)
                call.counts[expert] = slots;
        }
        if (!call.packed())
            share_spans(first_row + least(slots, rows_for(slots)), first_row + rows_for(slots),
                        block, blocks, [&](uint32_t row) { call.set_row(row, -1, -1); });
    }
};

#endif

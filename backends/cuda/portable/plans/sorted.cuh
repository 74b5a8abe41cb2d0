/* The operands of plan_sorted, for its kernels. */
#ifndef MOE_PORTABLE_PLANS_SORTED_CUH
#define MOE_PORTABLE_PLANS_SORTED_CUH

#include "../divisor.cuh"
#include "../slots.cuh"

/* Places of the order that get consecutive rows. */
struct Stretch {
    Span places;
    int first_row;

    DEVICE int row_at(int place) const {
        return places.holds(place) ? first_row + (place - places.begin) : -1;
    }
    DEVICE int end_row() const { return first_row + (places.end - places.begin); }
};

struct Sort {
    AnyInts order, ends, row_ends;
    int32_t *row_of_slot, *slot_of_row, *token_of_row;
    Divisor top_k;
    int slots, rows, experts, capacity;
    uint32_t *fault;

    /* Run number `run`, given where each run ends. */
    DEVICE Span run_of(AnyInts run_ends, int run) const {
        const int64_t begin = run > 0 ? run_ends.get(run - 1) : 0, end = run_ends.get(run);
        if (begin >= 0 && begin <= end && end <= INT32_MAX)
            return {int(begin), int(end)};
        raise_fault(fault);
        return {0, 0};
    }

    DEVICE Span places_of(int expert) const { return run_of(ends, expert); }
    DEVICE Span rows_of(int expert) const {
        return capacity ? Span{expert * capacity, (expert + 1) * capacity}
                        : run_of(row_ends, expert);
    }

    /* Of the first expert that ends past a place, which may be none. */
    DEVICE Stretch stretch_of(int expert) const {
        if (!ends.data || expert == experts)
            return {{0, ends.data ? 0 : slots}, 0};
        const Span places = places_of(expert), own = rows_of(expert);
        const int count = least(least(places.end, slots) - places.begin, own.end - own.begin);
        return {{places.begin, places.begin + most(count, 0)}, own.begin};
    }

    DEVICE void set_row(uint32_t row, int slot) const {
        if (slot_of_row && row < uint32_t(rows))
            slot_of_row[row] = slot;
        if (token_of_row && row < uint32_t(rows))
            token_of_row[row] = slot < 0 ? -1 : int(top_k.quotient(slot));
    }
};

inline Sort sort_of(const moe_plan_sorted_args &args, const gpu_device &device) {
    return {ints_of(args.order),
            ints_of(args.ends),
            ints_of(args.row_ends),
            data_of<int32_t>(args.row_of_slot),
            data_of<int32_t>(args.slot_of_row),
            data_of<int32_t>(args.token_of_row),
            Divisor(args.row_of_slot.shape[1]),
            int(args.order.shape[0]),
            int(most(moe_elements(&args.slot_of_row), moe_elements(&args.token_of_row))),
            int(moe_elements(&args.ends)),
            args.capacity,
            device.fault};
}

#endif

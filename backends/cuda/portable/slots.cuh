/* Which slots a token owns, and which rows the experts own. */
#ifndef MOE_PORTABLE_SLOTS_CUH
#define MOE_PORTABLE_SLOTS_CUH

#include "elements.cuh"

struct Span {
    int begin, end;

    DEVICE bool holds(int at) const { return at >= begin && at < end; }
};

/* An index from memory if it lies in the span, else -1 for "none". */
DEVICE int checked_within(int index, Span span, uint32_t *fault) {
    const bool held = uint32_t(index) - span.begin < uint32_t(span.end - span.begin);
    if (!held && index != -1)
        raise_fault(fault);
    return held ? index : -1;
}

/* Two offsets, made to ascend within 0..limit. */
DEVICE Span clamped_span(int begin, int end, int limit) {
    begin = least(most(begin, 0), limit);
    return {begin, least(most(end, begin), limit)};
}

/* Likewise, with a fault if they did not. */
DEVICE Span checked_span(int begin, int end, int limit, uint32_t *fault) {
    Span span = {begin, end};
    if (begin < 0 || end < begin || end > limit) {
        raise_fault(fault);
        span = clamped_span(begin, end, limit);
    }
    return span;
}

/* For every thread of the grid, which checks `count` spans that follow each other. */
DEVICE void check_spans(const int32_t *offsets, int count, int limit, uint32_t *fault) {
    for (uint32_t at = blockIdx.x * blockDim.x + threadIdx.x; offsets && at < uint32_t(count);
         at += gridDim.x * blockDim.x)
        checked_span(offsets[at], offsets[at + 1], limit, fault);
}

/* row_of_slot, in either form: [T,K], or [S] with slot_offsets. */
struct SlotMap {
    const int32_t *rows;
    const int32_t *offsets;
    int top_k, count;

    DEVICE Span slots_of(int token, uint32_t *fault, int tokens = 1) const {
        if (offsets)
            return checked_span(offsets[token], offsets[token + tokens], count, fault);
        return {token * top_k, (token + tokens) * top_k};
    }

    /* For a map that is only a hint, and so has no faults. */
    DEVICE Span hinted_slots(int token) const {
        if (offsets)
            return clamped_span(offsets[token], offsets[token + 1], count);
        return {token * top_k, (token + 1) * top_k};
    }
};

inline SlotMap slot_map_of(const moe_tensor &row_of_slot, const moe_tensor &slot_offsets) {
    return {data_of<int32_t>(row_of_slot), data_of<int32_t>(slot_offsets),
            int(row_of_slot.shape[1]), int(moe_elements(&row_of_slot))};
}

/* The last row that a row_count leaves in use. */
DEVICE int last_counted_row(AnyInts row_count) {
    return row_count.data ? int(least(most(row_count.get(0), 0) - 1, INT32_MAX)) : INT32_MAX;
}

/* The rows from offsets[0] up to offsets[L], or all of them without offsets. */
struct OwnedRows {
    const int32_t *offsets;
    int experts, rows;

    /* Looks at the two ends alone. */
    DEVICE Span bounds(uint32_t *fault) const {
        return offsets ? checked_span(offsets[0], offsets[experts], rows, fault) : Span{0, rows};
    }

    /* For every thread of a grid that may have no row to look at them for. */
    DEVICE void check_bounds(uint32_t *fault) const {
        if (blockIdx.x == 0 && threadIdx.x == 0)
            bounds(fault);
    }

    /* For every thread of the grid, which checks the offsets in between as well. */
    DEVICE Span find(uint32_t *fault) const {
        check_spans(offsets, experts, rows, fault);
        return bounds(fault);
    }
};

inline OwnedRows owned_rows_of(const moe_tensor &offsets, int64_t rows) {
    return {data_of<int32_t>(offsets), int(offsets.shape[0] - 1), int(rows)};
}

#endif

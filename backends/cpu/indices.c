#include "indices.h"

#include "elements.h"
#include "reference.h"

void raise_index_fault(const moe_launch *launch) {
    cpu_device *device = launch->device;
    atomic_store(&device->index_fault, true);
}

int64_t lookup(const moe_launch *launch, const moe_tensor *map, int64_t at, int64_t limit) {
    const int64_t index = moe_present(map) ? load_int(map, at) : at;
    if (index >= -1 && index < limit)
        return index;
    raise_index_fault(launch);
    return -1;
}

int64_t lookup_expert(const moe_launch *launch, const moe_tensor *ids, int64_t slot,
                      int64_t experts) {
    const int64_t id = lookup(launch, ids, slot, experts + 1);
    return id == experts ? -1 : id;
}

static int64_t clamped(const moe_launch *launch, int64_t offset, int64_t low, int64_t high) {
    if (offset >= low && offset <= high)
        return offset;
    raise_index_fault(launch);
    return offset < low ? low : high;
}

/* Whatever the offsets hold, consecutive runs lie end to end within 0..limit. */
static span next_run(const moe_launch *launch, const moe_tensor *offsets, int64_t run, span before,
                     int64_t limit) {
    const int64_t begin = clamped(launch, load_int(offsets, run), before.end, limit);
    return (span){begin, clamped(launch, load_int(offsets, run + 1), begin, limit)};
}

span expert_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t expert, span before,
                 int64_t rows) {
    const span bounds = bounded_rows(launch, offsets, rows);
    return moe_present(offsets) ? next_run(launch, offsets, expert, before, bounds.end) : bounds;
}

span owned_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t rows) {
    span last = {0, 0};
    for (int64_t expert = 0; expert + 1 < offsets->shape[0]; expert++)
        last = expert_rows(launch, offsets, expert, last, rows);
    return bounded_rows(launch, offsets, rows);
}

span bounded_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t rows) {
    if (!moe_present(offsets))
        return (span){0, rows};
    const int64_t begin = clamped(launch, load_int(offsets, 0), 0, rows);
    return (span){begin, clamped(launch, load_int(offsets, offsets->shape[0] - 1), begin, rows)};
}

span token_slots(const moe_launch *launch, const moe_tensor *row_of_slot,
                 const moe_tensor *slot_offsets, int64_t token, span before) {
    if (moe_present(slot_offsets))
        return next_run(launch, slot_offsets, token, before, moe_elements(row_of_slot));
    const int64_t top_k = row_of_slot->shape[1];
    return (span){token * top_k, (token + 1) * top_k};
}

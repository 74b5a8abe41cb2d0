/* Candidates in shared memory, and their exact ranks: each counts the ones above it. */
#ifndef MOE_PORTABLE_ROUTING_ENTRY_CUH
#define MOE_PORTABLE_ROUTING_ENTRY_CUH

#include "select.cuh"

/* A candidate as a number that is the larger the better it is. A difference keeps its sign. */
struct Entry {
    static constexpr uint32_t ID_BITS = MOE_MAX_EXPERTS - 1;
    uint64_t bits;

    DEVICE static Entry of(uint32_t key, int id) {
        return {uint64_t(key) * MOE_MAX_EXPERTS + (ID_BITS - id)};
    }
    DEVICE int id() const { return int(~uint32_t(bits) & ID_BITS); }
    DEVICE uint32_t key() const { return uint32_t(bits / MOE_MAX_EXPERTS); }
    DEVICE int count_if_below(Entry other) const { return int((bits - other.bits) >> 63); }
};

/* Entries that are read together. A list is padded to whole batches. */
struct __align__(16) EntryBatch {
    static constexpr int LENGTH = 4;
    Entry entries[LENGTH];
};

/* Of the batches from `next` on, `step` entries apart, while they start before `end`. */
template <int IN_FLIGHT>
DEVICE int count_above(Entry mine, const Entry *next, int step, const Entry *end) {
    int above = 0;
#pragma unroll IN_FLIGHT
    do {
        const EntryBatch batch = *reinterpret_cast<const EntryBatch *>(next);
#pragma unroll
        for (Entry other : batch.entries)
            above += mine.count_if_below(other);
    } while ((next += step) < end);
    return above;
}

#endif

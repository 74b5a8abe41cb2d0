/* Runs of rows, columns or slots. */
#ifndef MOE_CPU_SPAN_H
#define MOE_CPU_SPAN_H

#include <stdbool.h>
#include <stdint.h>

typedef struct span {
    int64_t begin, end;
} span;

static inline int64_t length_of(span range) { return range.end - range.begin; }
static inline bool within(span range, int64_t at) { return at >= range.begin && at < range.end; }

/* Sums advance in tiles of this length, which stay in the first cache whatever the shape. */
enum { TILE = 32 };

static inline span tile_at(int64_t begin, int64_t end) {
    return (span){begin, begin + TILE < end ? begin + TILE : end};
}

#endif

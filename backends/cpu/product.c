#include "product.h"

#include "elements.h"
#include "indices.h"

#include <string.h>

/* A sum waits for its last addition, so this many advance side by side. It divides TILE. */
enum { ABREAST = 16 };

/* values[k][p] = the factor at a term and a position, both counted from their span's start. */
static void load_tile(const moe_launch *launch, const factor *from, span positions, span terms,
                      tile values) {
    const span rows = from->deep ? positions : terms;
    for (int64_t i = 0; i < length_of(rows); i++) {
        const int64_t row = lookup(launch, &from->index, rows.begin + i, from->matrix.shape[0]);
        if (from->deep)
            load_run(&from->matrix, row, terms, (double *)values + i, TILE);
        else
            load_run(&from->matrix, row, positions, values[i], 1);
    }
}

void multiply_tile(const moe_launch *launch, const factor *a, span rows, const factor *b,
                   span columns, span terms, tile sums) {
    tile left, right = {0};
    memset(sums, 0, length_of(rows) * sizeof sums[0]);
    for (int64_t first = terms.begin; first < terms.end; first += TILE) {
        const span some = tile_at(first, terms.end);
        load_tile(launch, a, rows, some, left);
        load_tile(launch, b, columns, some, right);
        for (int64_t m = 0; m < length_of(rows); m++)
            for (int64_t n = 0; n < length_of(columns); n += ABREAST)
                for (int64_t k = 0; k < length_of(some); k++)
                    for (int i = 0; i < ABREAST; i++)
                        sums[m][n + i] += left[k][m] * right[k][n + i];
    }
}

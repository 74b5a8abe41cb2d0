/* One tile of a product, for matmul and matmul_wgrad. */
#ifndef MOE_CPU_PRODUCT_H
#define MOE_CPU_PRODUCT_H

#include "span.h"

#include <moe/backend.h>

typedef double tile[TILE][TILE];

/* Term k of position p is matrix[index[p]][k] if the factor is deep, else matrix[index[k]][p]. */
typedef struct factor {
    moe_tensor matrix, index;
    bool deep;
} factor;

/* sums[m][n] = the sum over the terms k, in order, of a(rows.begin + m, k) * b(columns.begin + n,
 * k). The rows and the columns are at most a tile each. */
void multiply_tile(const moe_launch *launch, const factor *a, span rows, const factor *b,
                   span columns, span terms, tile sums);

#endif

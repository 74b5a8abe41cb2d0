/* The routing of a case, made and sorted on the host: the source of every index that a call reads.
 */
#ifndef HARNESS_ROUTING_H
#define HARNESS_ROUTING_H

#include "case.h"

/* The arrays are named as in moe/ops.h. */
typedef struct routing {
    int64_t slots, rows;
    int32_t *ids, *tokens, *expert_map;
    int32_t *counts, *offsets, *row_of_slot, *slot_of_row, *token_of_row, *slot_offsets;
} routing;

/* Draws ids by the case's pattern, or copies the T*K that are given, and sorts them. A ragged
 * case's tokens are drawn too, unless given. */
routing routing_make(const test_case *spec, const int32_t *ids, const int32_t *tokens);
void routing_free(routing *plan);

/* The array that an operand holds, or NULL. */
const int32_t *routing_array(const routing *plan, const moe_operand *operand);

#endif

/* Every index that a kernel reads from memory passes through here, and comes out safe to use. */
#ifndef MOE_CPU_INDICES_H
#define MOE_CPU_INDICES_H

#include "span.h"

#include <moe/backend.h>

void raise_index_fault(const moe_launch *launch);

/* map[at] if it is below `limit`, else -1 for "none". An absent map is the identity. */
int64_t lookup(const moe_launch *launch, const moe_tensor *map, int64_t at, int64_t limit);

/* The same for ids, where `experts` itself also means "none". */
int64_t lookup_expert(const moe_launch *launch, const moe_tensor *ids, int64_t slot,
                      int64_t experts);

/* An expert's rows, given those of the expert before it ({0, 0} for the first). Without offsets,
 * all the rows. */
span expert_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t expert, span before,
                 int64_t rows);

/* The rows that have an expert: those from offsets[0] up to offsets[L]. The second also checks the
 * offsets in between. */
span bounded_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t rows);
span owned_rows(const moe_launch *launch, const moe_tensor *offsets, int64_t rows);

/* A token's slots, given those of the token before it ({0, 0} for the first). */
span token_slots(const moe_launch *launch, const moe_tensor *row_of_slot,
                 const moe_tensor *slot_offsets, int64_t token, span before);

#endif

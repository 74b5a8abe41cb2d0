/* The data of a case: seeded, of unit scale, and NaN wherever a kernel must not look. */
#ifndef HARNESS_INPUTS_H
#define HARNESS_INPUTS_H

#include "call.h"

/* Fills in an image with every operand that the call reads. Where the call picks experts, no
 * token's choice hangs on a rounding error. */
bool fill_inputs(const call *of, char *image);

/* The parts of fill_inputs, for calls whose image is too large for the host. */
void fill_operand(const call *of, const operand *which, const moe_tensor *tensor, uint64_t seed);
float deviation_of(const operand *which);

/* Whether the case has a routing pattern for a call that picks the experts itself. */
bool needs_steering(const call *of);

/* Moves x, or logits if there is no router, so that each token picks the experts in call->plan. */
void steer(const call *of, const moe_tensor *rows, const moe_tensor *router);

/* Sets weights to what route gives for these logits and ids. */
bool weigh_slots(const call *of, const moe_tensor *logits, const moe_tensor *ids,
                 const moe_tensor *weights);

/* Marks the tokens of an image whose experts a rounding error could change. */
bool find_near_ties(const call *of, const char *image, bool *marked);

#endif

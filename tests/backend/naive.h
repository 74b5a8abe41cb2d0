/* A layer as a paper states it: one slot at a time, in double, with no plan and no backward pass.
 * All backends share core's recipes, so only something this different can judge those. */
#ifndef MOE_TEST_NAIVE_H
#define MOE_TEST_NAIVE_H

#include <moe/ops.h>

/* Arrays are row-major, and NULL where their tensor is absent. */
typedef struct naive {
    int64_t tokens, hidden, width, experts, slots;
    moe_routing routing; /* without groups */
    moe_activation activation;
    double *x, *router, *router_bias, *bias, *w1, *b1, *w2, *b2;
    double *token_of_slot, *ids, *expert_map;
    double *weights; /* with a router, an output */
    double *dout, *dlogits;
    double *logits, *out; /* outputs */
} naive;

/* Sets the ids from the router. */
void naive_choose(naive *layer);

/* Runs the layer with its ids as they are, and returns dot(out, dout) + dot(logits, dlogits). */
double naive_loss(naive *layer);

/* The central difference of the loss in one of the layer's numbers. */
double naive_slope(naive *layer, double *parameter);

#endif

/* A layer in f32, once whole and once dealt out to the ranks of a job. */
#ifndef TEST_CLUSTER_PROBLEM_H
#define TEST_CLUSTER_PROBLEM_H

#include "threads.h"

enum { HIDDEN = 5, WIDTH = 3, MAX_EXPERTS = 16 };
enum routed_by { BY_ROUTER, BY_IDS, BY_RAGGED_IDS };

typedef struct problem {
    job cluster;
    int32_t tokens[MAX_RANKS];
    int32_t experts, top_k, chunks;
    int32_t placement[MAX_EXPERTS];
    enum routed_by routed_by;
    int32_t id_pool; /* if not 0, given ids are below this, and none is skipped */
    bool wide_ids, biases, unweighted, inference, no_dx, accumulate;
    uint64_t seed;

    /* The plain layer's inputs and results. */
    moe_parallel_args whole;
    moe_parallel_grad_args whole_grad;
    int64_t first_token[MAX_RANKS + 1], first_slot[MAX_RANKS + 1];
} problem;

/* Makes the data, solves it whole, gives each rank its part, and opens the job. */
void problem_open(problem *task);
void problem_close(problem *task);

/* Runs the job, and requires the plain layer's results. */
void problem_solve(problem *task);

/* Memory that lasts until problem_close. */
moe_tensor fresh(moe_tensor like, double value);

#endif

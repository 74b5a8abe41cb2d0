/* A cluster in one process: a thread and a cpu device for each rank, and a transport of the
 * caller's own. A message of the wrong size fails, and a hang ends in Check's timeout. */
#ifndef TEST_CLUSTER_THREADS_H
#define TEST_CLUSTER_THREADS_H

#include "harness/host.h"

#include <check.h>
#include <moe/parallel.h>

enum { MAX_RANKS = 7 };

typedef struct rank {
    int32_t number;
    moe_device *device;
    moe_cluster *cluster;
    moe_parallel_args args;
    moe_parallel_grad_args grad; /* the call is inference if dout is absent */
    moe_status status;
    text message;
    moe_traffic traffic;   /* of the forward call */
    int takes_left;        /* its allocator fails when this counts down to 0 */
    int exchanges_left;    /* it dies when this does */
    int blocks;            /* that it has taken and not given back */
    int64_t bytes_carried; /* as the transport saw them */
} rank;

typedef struct job {
    int32_t count;
    bool device_memory; /* the transport takes the backend's addresses, as NCCL does */
    bool own_allocator; /* whose blocks are full of NaN, misaligned and guarded */
    rank ranks[MAX_RANKS];
} job;

void job_open(job *all);
void job_close(job *all);

/* Calls `work` on every rank at once, and notes each one's status and message. */
void job_run(job *all, moe_status (*work)(rank *self));

/* Forward, and backward if there is a dout. */
moe_status train(rank *self);

#endif

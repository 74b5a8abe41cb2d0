/* The processes of one `mpirun moe ... --transport NAME`. They keep in step over MPI, whichever
 * transport carries the rows. Only rank 0 has a standard output. */
#ifndef MOE_TEAM_H
#define MOE_TEAM_H

#include "command.h"

#include "harness/bench.h"
#include "harness/case_file.h"

#include <moe/parallel.h>

typedef struct team {
    moe_transport world, rows;
    moe_device *device;
    moe_cluster *cluster; /* NULL for a process that works alone */
    text name;            /* "2 ranks over mpi: cuda:0 cpu:0" */
    moe_mem allocations[64];
    int allocation_count;
} team;

/* Opens MOE_BACKEND, and with a transport joins the other ranks. Close the team either way. */
bool team_open(team *ranks, const char *transport);
void team_close(team *ranks);

/* True if it is on every rank. Otherwise all fail with the first message. */
bool everyone(const team *ranks, bool ok);

/* succeeded, for a call on the cluster. It ends the process if that has lost a device or a rank. */
bool cluster_succeeded(const team *ranks, moe_status status);

/* Gives every rank the `bytes` of each, in the order of the ranks. The caller frees them. */
void *team_share(const team *ranks, const void *mine, size_t bytes);

void team_send(const team *ranks, int32_t to, const void *data, size_t bytes);
void team_receive(const team *ranks, int32_t from, void *data, size_t bytes);

/* Where a rank's part of `count` things begins, when they are split evenly. */
static inline int64_t even_start(const team *ranks, int32_t rank, int64_t count) {
    return count * rank / ranks->world.ranks;
}

/* The caller frees it. */
int32_t *even_placement(const team *ranks, int64_t experts);

/* Gives a tensor device memory that lasts until team_release. Does nothing once `ok` is false. */
moe_tensor team_tensor(team *ranks, moe_tensor like, bool *ok);
void team_release(team *ranks);

/* Loads a case and runs it across the ranks. Only rank 0 gets the results. */
bool team_run_file(team *ranks, const char *path, case_file *file, tensor_set *results);

/* Verifies and times a layer across the ranks, prints the result, and adds it to `entry`. */
enum bench_outcome team_bench(team *ranks, const test_case *spec, const bench_options *options,
                              json_t *entry);

#endif

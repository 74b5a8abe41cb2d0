/* Greedy scheduling on machines of unequal speed: the heaviest expert first, each to the rank that
 * would finish it soonest. */
#include "helpers.h"

#include <inttypes.h>
#include <math.h>
#include <moe/parallel.h>
#include <stdlib.h>

/* Of the heaviest load. An expert that has been idle still counts, so that such experts spread. */
#define LEAST_LOAD 1e-3

typedef struct job {
    double load;
    int64_t expert;
} job;

typedef struct worker {
    double load;
    int64_t room;
} worker;

static int heaviest_first(const void *left, const void *right) {
    const job *a = left;
    const job *b = right;
    if (a->load != b->load)
        return a->load < b->load ? 1 : -1;
    return (a->expert > b->expert) - (a->expert < b->expert);
}

static moe_status check_amounts(const char *name, const double *amounts, int64_t count,
                                double *largest) {
    for (int64_t i = 0; amounts && i < count; i++) {
        EXPECT(isfinite(amounts[i]) && amounts[i] >= 0,
               "place: %s[%" PRId64 "] is %g, expected a finite number of 0 or more", name, i,
               amounts[i]);
        *largest = amounts[i] > *largest ? amounts[i] : *largest;
    }
    return MOE_OK;
}

static moe_status fill_jobs(job *jobs, int64_t experts, const double *loads) {
    double heaviest = 0;
    TRY(check_amounts("loads", loads, experts, &heaviest));
    for (int64_t expert = 0; expert < experts; expert++) {
        const double load = loads && heaviest > 0 ? loads[expert] / heaviest : 1;
        jobs[expert] = (job){load > LEAST_LOAD ? load : LEAST_LOAD, expert};
    }
    qsort(jobs, (size_t)experts, sizeof *jobs, heaviest_first);
    return MOE_OK;
}

static moe_status fill_workers(worker *workers, int32_t ranks, const double *speeds,
                               const int32_t *room, int64_t experts) {
    double fastest = 0;
    int64_t all_room = 0;
    TRY(check_amounts("speeds", speeds, ranks, &fastest));
    for (int32_t rank = 0; rank < ranks; rank++) {
        EXPECT(!room || room[rank] >= 0, "place: room[%d] is %d, expected 0 or more", rank,
               room[rank]);
        workers[rank].room = speeds[rank] == 0 ? 0 : room ? room[rank] : experts;
        all_room += workers[rank].room;
    }
    EXPECT(all_room >= experts,
           "place: the ranks with a speed above 0 have room for %" PRId64 " of %" PRId64 " experts",
           all_room, experts);
    return MOE_OK;
}

static int32_t assign(worker *workers, int32_t ranks, const double *speeds, double load) {
    int32_t best = 0;
    for (int32_t rank = 1; rank < ranks; rank++)
        if (workers[rank].room > 0 &&
            (workers[best].room == 0 || (workers[rank].load + load) / speeds[rank] <
                                            (workers[best].load + load) / speeds[best]))
            best = rank;
    workers[best].load += load;
    workers[best].room--;
    return best;
}

moe_status moe_place(int64_t experts, const double *loads, int32_t ranks, const double *speeds,
                     const int32_t *room, int32_t *placement) {
    EXPECT(speeds && placement, "place: %s is null", speeds ? "placement" : "speeds");
    EXPECT(experts > 0 && experts <= MOE_MAX_EXPERTS && ranks > 0,
           "place: got %" PRId64 " experts and %d ranks, expected 1 to %d and at least 1", experts,
           ranks, MOE_MAX_EXPERTS);
    job *jobs = calloc((size_t)experts, sizeof *jobs);
    worker *workers = calloc((size_t)ranks, sizeof *workers);
    moe_status status = jobs && workers ? fill_jobs(jobs, experts, loads) : no_host_memory();
    if (status == MOE_OK)
        status = fill_workers(workers, ranks, speeds, room, experts);
    for (int64_t i = 0; status == MOE_OK && i < experts; i++)
        placement[jobs[i].expert] = assign(workers, ranks, speeds, jobs[i].load);
    free(jobs);
    free(workers);
    return status;
}

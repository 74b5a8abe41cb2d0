#include "team.h"

#include <stdlib.h>

/* Leaving without a goodbye makes mpirun end the other ranks. */
static _Noreturn void abandon(const team *ranks, const char *reason) {
    (void)fflush(stdout);
    (void)fprintf(stderr, "moe: rank %d gives up: %s\n", ranks->world.rank, reason);
    _Exit(EXIT_TROUBLE);
}

bool cluster_succeeded(const team *ranks, moe_status status) {
    if (status == MOE_DEVICE_ERROR)
        abandon(ranks, moe_last_error());
    return succeeded(status);
}

static void exchange(const team *ranks, moe_exchange messages) {
    moe_error error;
    if (ranks->world.exchange(ranks->world.state, &messages, &error) != MOE_OK)
        abandon(ranks, error.message);
}

void team_send(const team *ranks, int32_t to, const void *data, size_t bytes) {
    const moe_message message = {to, (void *)data, bytes};
    exchange(ranks, (moe_exchange){.sends = &message, .send_count = bytes > 0});
}

void team_receive(const team *ranks, int32_t from, void *data, size_t bytes) {
    const moe_message message = {from, data, bytes};
    exchange(ranks, (moe_exchange){.receives = &message, .receive_count = bytes > 0});
}

void *team_share(const team *ranks, const void *mine, size_t bytes) {
    const int32_t count = ranks->world.ranks;
    char *all = allocate((size_t)count, bytes);
    moe_message *messages = allocate(2 * (size_t)count, sizeof *messages);
    for (int32_t i = 0; i < count - 1; i++) {
        const int32_t peer = i + (i >= ranks->world.rank);
        messages[i] = (moe_message){peer, (void *)mine, bytes};
        messages[count + i] = (moe_message){peer, all + peer * bytes, bytes};
    }
    memcpy(all + ranks->world.rank * bytes, mine, bytes);
    exchange(ranks, (moe_exchange){messages, messages + count, count - 1, count - 1, NULL});
    free(messages);
    return all;
}

typedef struct report {
    enum { FINE, FAILED, FINISHED } state;
    text message;
} report;

static bool meet(const team *ranks, report mine) {
    report *all = team_share(ranks, &mine, sizeof mine);
    bool ok = true;
    for (int32_t rank = 0; rank < ranks->world.ranks; rank++) {
        if ((all[rank].state == FINISHED) != (mine.state == FINISHED))
            abandon(ranks, "the ranks were given different numbers of cases");
        if (ok && all[rank].state == FAILED)
            ok = fail("rank %d: %s", rank, all[rank].message.chars);
    }
    free(all);
    return ok;
}

bool everyone(const team *ranks, bool ok) {
    report mine = {.state = ok ? FINE : FAILED};
    append(&mine.message, "%s", ok ? "" : failure());
    return ranks->world.ranks ? meet(ranks, mine) : ok;
}

/* Also checks that all were given the same transport, before they part ways over it. */
static bool introduce(team *ranks, const char *transport) {
    const moe_description about = moe_describe(ranks->device);
    text mine[2] = {0};
    append(&mine[0], "%s", transport);
    append(&mine[1], "%s:%d", about.backend, about.ordinal);
    text(*all)[2] = team_share(ranks, mine, sizeof mine);
    bool ok = true;
    append(&ranks->name, "%d rank%s over %s:", ranks->world.ranks,
           ranks->world.ranks > 1 ? "s" : "", transport);
    for (int32_t rank = 0; ok && rank < ranks->world.ranks; rank++) {
        append(&ranks->name, " %s", all[rank][1].chars);
        ok = same(all[rank][0].chars, all[0][0].chars) ||
             fail("rank 0 has --transport %s, and rank %d has %s", all[0][0].chars, rank,
                  all[rank][0].chars);
    }
    free(all);
    return ok;
}

bool team_open(team *ranks, const char *transport) {
    *ranks = (team){0};
    if (transport && !succeeded(moe_transport_open("mpi", NULL, &ranks->world)))
        return false;
    if (ranks->world.rank > 0 && !freopen("/dev/null", "w", stdout))
        abandon(ranks, "cannot open /dev/null");
    if (!everyone(ranks, succeeded(moe_open(NULL, NULL, &ranks->device))))
        return false;
    if (!transport) {
        const moe_description about = moe_describe(ranks->device);
        append(&ranks->name, "%s:%d (%s)", about.backend, about.ordinal, about.name);
        return true;
    }
    const bool direct = same(transport, "mpi");
    return introduce(ranks, transport) &&
           (direct ||
            cluster_succeeded(ranks, moe_transport_connect(transport, &ranks->world, ranks->device,
                                                           &ranks->rows))) &&
           cluster_succeeded(ranks,
                             moe_cluster_open(ranks->device, direct ? &ranks->world : &ranks->rows,
                                              NULL, &ranks->cluster));
}

void team_close(team *ranks) {
    (void)fflush(stdout);
    if (ranks->world.ranks)
        meet(ranks, (report){.state = FINISHED});
    moe_cluster_close(ranks->cluster);
    moe_transport_close(&ranks->rows);
    moe_close(ranks->device);
    moe_transport_close(&ranks->world);
}

int32_t *even_placement(const team *ranks, int64_t experts) {
    int32_t *placement = allocate((size_t)experts, sizeof *placement);
    int32_t rank = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        while (even_start(ranks, rank + 1, experts) <= expert)
            rank++;
        placement[expert] = rank;
    }
    return placement;
}

moe_tensor team_tensor(team *ranks, moe_tensor like, bool *ok) {
    like.mem = (moe_mem){0};
    *ok = *ok && succeeded(moe_alloc(ranks->device, (uint64_t)extent_bytes(&like), &like.mem));
    if (like.mem.handle)
        ranks->allocations[ranks->allocation_count++] = like.mem;
    return like;
}

void team_release(team *ranks) {
    while (ranks->allocation_count > 0)
        moe_free(ranks->device, ranks->allocations[--ranks->allocation_count]);
}

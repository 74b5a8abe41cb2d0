/* A cluster's life, and what every call on it does before and after its steps. */
#include "cluster.h"

#include <stdlib.h>

static moe_status equip(moe_cluster *cluster, const moe_allocator *allocator) {
    EXPECT(cluster->link.device, "device is null");
    EXPECT(!allocator || (allocator->take && allocator->give_back),
           "the allocator lacks take or give_back");
    cluster->spare.device = cluster->link.device;
    cluster->allocator = allocator ? *allocator : pool_allocator(&cluster->spare);
    cluster->parcels =
        calloc((size_t)cluster->link.transport.ranks * 2 * PARCELS_PER_PEER, sizeof(parcel));
    return cluster->parcels ? create_tables(cluster) : no_host_memory();
}

moe_status moe_cluster_open(moe_device *device, const moe_transport *transport,
                            const moe_allocator *allocator, moe_cluster **cluster) {
    EXPECT(cluster, "cluster is null");
    moe_cluster *made = *cluster = calloc(1, sizeof *made);
    if (!made)
        return no_host_memory();
    moe_status status = link_open(&made->link, transport, device);
    if (status == MOE_OK)
        status = link_agree(&made->link, equip(made, allocator), NULL, NULL, NULL);
    if (status != MOE_OK) {
        moe_cluster_close(made);
        *cluster = NULL;
    }
    return status;
}

void moe_cluster_close(moe_cluster *cluster) {
    if (!cluster)
        return;
    pool_trim(&cluster->spare);
    moe_free(cluster->link.device, cluster->tables);
    link_close(&cluster->link);
    free(cluster->parcels);
    free(cluster->placement);
    free(cluster);
}

moe_status moe_cluster_refuse(moe_cluster *cluster, const char *reason) {
    EXPECT(cluster, "cluster is null");
    return link_agree(&cluster->link, fail(MOE_INVALID, "%s", reason ? reason : "refused"), NULL,
                      NULL, NULL);
}

moe_traffic moe_cluster_traffic(const moe_cluster *cluster) {
    return cluster ? cluster->traffic : (moe_traffic){0};
}

/* ---- Memory ---- */

static void give_back(const moe_cluster *cluster, moe_mem *block) {
    if (block->handle)
        cluster->allocator.give_back(cluster->allocator.user, *block);
    *block = (moe_mem){0};
}

void moe_pass_free(moe_pass *pass) {
    if (!pass)
        return;
    give_back(pass->cluster, &pass->routing_block);
    give_back(pass->cluster, &pass->pieces_block);
    free(pass);
}

/* Starts a walk afresh, on a block of the size that it came to. */
static moe_status provide(const call *run, moe_walk *walk, moe_mem *block) {
    const moe_allocator *allocator = &run->cluster->allocator;
    const uint64_t bytes = walk->peak + WORKSPACE_ALIGNMENT;
    if (walk->peak > 0) {
        TRY(allocator->take(allocator->user, bytes, block, thread_error()));
        TRY(check_extent(walk->device, "the allocator's block", *block, bytes, true));
    }
    walk->workspace = aligned_workspace(walk->device, *block);
    walk->used = 0;
    return MOE_OK;
}

/* ---- Calls ---- */

moe_status prepare_phase(call *run, phase steps, moe_mem *kept_block) {
    give_back(run->cluster, &run->work_block);
    run->work = run->kept = (moe_walk){.device = run->cluster->link.device, .exec = &run->exec};
    steps(run);
    TRY(run->work.status);
    TRY(provide(run, &run->work, &run->work_block));
    return kept_block ? provide(run, &run->kept, kept_block) : MOE_OK;
}

moe_status launch_phase(call *run, phase steps) {
    run->work.launching = true;
    steps(run);
    return run->work.status;
}

moe_status follow(moe_device *device, void *later, void *earlier) {
    void *event = NULL;
    TRY(moe_event_record(device, earlier, &event));
    const moe_status status = moe_event_await(device, later, event);
    moe_event_destroy(device, event);
    return status;
}

moe_status begin_call(call *run, moe_cluster *cluster, void *stream) {
    *run = (call){.cluster = cluster, .exec = {.stream = stream}};
    cluster->traffic = (moe_traffic){0};
    if (cluster->link.lost)
        return link_agree(&cluster->link, MOE_OK, NULL, NULL, NULL);
    return follow(cluster->link.device, stream, cluster->link.stream);
}

moe_status end_call(call *run, moe_status status) {
    rank_link *link = &run->cluster->link;
    give_back(run->cluster, &run->work_block);
    free(run->ragged);
    if (!link->lost)
        TRY(link_require(link, follow(link->device, link->stream, run->exec.stream)));
    return status;
}

#include "link.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Every round of agreement has this one size, so ranks that are in different calls still meet. */
typedef struct header {
    int64_t status;
    share offered;
    double values[MAX_TERMS];
} header;

typedef struct mailbox {
    moe_error reason;
    header headers[]; /* one to each rank, then one from each */
} mailbox;

static size_t mailbox_bytes(const rank_link *link) {
    return sizeof(mailbox) + 2 * (size_t)link->transport.ranks * sizeof(header);
}

static moe_status check_transport(const moe_transport *transport, const moe_device *device) {
    EXPECT(transport && transport->size >= sizeof *transport && transport->exchange,
           "the transport is null, or lacks its size or its exchange function");
    EXPECT(transport->rank >= 0 && transport->rank < transport->ranks,
           "the transport has rank %d of %d", transport->rank, transport->ranks);
    EXPECT(!transport->backend ||
               (device && !device->backend->buffers && !strcmp(transport->backend, device->name)),
           "the transport carries %s memory, but the device is %s", transport->backend,
           device ? device->name : "absent");
    return MOE_OK;
}

moe_status link_open(rank_link *link, const moe_transport *transport, moe_device *device) {
    *link = (rank_link){.device = device};
    TRY(check_transport(transport, device));
    link->transport = *transport;
    link->mailbox = calloc(1, mailbox_bytes(link));
    link->messages = calloc((size_t)transport->ranks * 2 * PARCELS_PER_PEER, sizeof(moe_message));
    if (!link->mailbox || !link->messages)
        return no_host_memory();
    if (transport->backend)
        TRY(moe_alloc(device, mailbox_bytes(link), &link->device_mailbox));
    return device ? moe_stream_create(device, &link->stream) : MOE_OK;
}

void link_close(rank_link *link) {
    moe_stream_destroy(link->device, link->stream);
    moe_free(link->device, link->device_mailbox);
    free(link->mailbox);
    free(link->messages);
    free(link->staging);
}

moe_status link_require(rank_link *link, moe_status status) {
    link->lost = link->lost || status != MOE_OK;
    return status == MOE_OK ? MOE_OK : MOE_DEVICE_ERROR;
}

static moe_status watch(rank_link *link, void *stream) {
    const moe_transport *transport = &link->transport;
    if (!transport->wait)
        return MOE_OK;
    return link_require(link, transport->wait(transport->state, stream, thread_error()));
}

moe_status link_upload(rank_link *link, void *stream, moe_mem to, const void *from,
                       uint64_t bytes) {
    TRY(watch(link, stream));
    return moe_upload(link->device, stream, to, from, bytes);
}

moe_status link_download(rank_link *link, void *stream, void *to, moe_mem from, uint64_t bytes) {
    TRY(watch(link, stream));
    return moe_download(link->device, stream, to, from, bytes);
}

/* ---- Lists of messages ---- */

static moe_exchange no_messages(const rank_link *link) {
    return (moe_exchange){.sends = link->messages,
                          .receives = link->messages + link->transport.ranks * PARCELS_PER_PEER,
                          .stream = link->stream};
}

static void post(moe_exchange *list, bool outgoing, moe_message message) {
    if (outgoing)
        ((moe_message *)list->sends)[list->send_count++] = message;
    else
        ((moe_message *)list->receives)[list->receive_count++] = message;
}

static moe_status exchange(const rank_link *link, const moe_exchange *list) {
    return link->transport.exchange(link->transport.state, list, thread_error());
}

/* ---- Agreement ---- */

/* Posts a part of the mailbox. */
static void post_mail(const rank_link *link, moe_exchange *list, bool outgoing, int32_t peer,
                      void *part, uint64_t bytes) {
    if (link->transport.backend)
        part = (char *)moe_address(link->device_mailbox) + ((char *)part - (char *)link->mailbox);
    if (peer != link->transport.rank)
        post(list, outgoing, (moe_message){peer, part, bytes});
}

static moe_status deliver_mail(rank_link *link, const moe_exchange *list) {
    if (list->send_count + list->receive_count == 0)
        return MOE_OK;
    if (!link->transport.backend)
        return exchange(link, list);
    const size_t bytes = mailbox_bytes(link);
    TRY(link_upload(link, link->stream, link->device_mailbox, link->mailbox, bytes));
    TRY(exchange(link, list));
    return link_download(link, link->stream, link->mailbox, link->device_mailbox, bytes);
}

/* The rank that failed tells the others why. */
static moe_status spread_failure(rank_link *link, int32_t culprit, moe_status status) {
    moe_error *reason = &link->mailbox->reason;
    moe_exchange list = no_messages(link);
    if (culprit == link->transport.rank)
        for (int32_t peer = 0; peer < link->transport.ranks; peer++)
            post_mail(link, &list, true, peer, reason, sizeof *reason);
    else
        post_mail(link, &list, false, culprit, reason, sizeof *reason);
    TRY(link_require(link, deliver_mail(link, &list)));
    return fail(status, "rank %d: %.*s", culprit, (int)sizeof *reason - 1, reason->message);
}

static moe_status compare_terms(const header *headers, int32_t ranks, const terms *wanted) {
    for (int at = 0; at < MAX_TERMS; at++)
        for (int32_t rank = 1; rank < ranks; rank++)
            EXPECT(headers[rank].values[at] == headers[0].values[at],
                   "the ranks disagree on %s: rank 0 has %.15g, and rank %d has %.15g",
                   wanted && wanted->list[at].name ? wanted->list[at].name : "the call",
                   headers[0].values[at], rank, headers[rank].values[at]);
    return MOE_OK;
}

moe_status link_agree(rank_link *link, moe_status status, const terms *wanted, const share *to,
                      share *from) {
    if (link->lost)
        return status != MOE_OK ? MOE_DEVICE_ERROR
                                : fail(MOE_DEVICE_ERROR, "an earlier call lost a device or a rank");
    const int32_t ranks = link->transport.ranks;
    header *sent = link->mailbox->headers;
    header *received = sent + ranks;
    moe_exchange list = no_messages(link);
    if (status != MOE_OK)
        link->mailbox->reason = *thread_error();
    for (int32_t peer = 0; peer < ranks; peer++) {
        sent[peer] = (header){.status = status};
        if (status == MOE_OK && to)
            sent[peer].offered = to[peer];
        for (int at = 0; wanted && at < MAX_TERMS; at++)
            sent[peer].values[at] = wanted->list[at].value;
        post_mail(link, &list, true, peer, &sent[peer], sizeof(header));
        post_mail(link, &list, false, peer, &received[peer], sizeof(header));
    }
    received[link->transport.rank] = sent[link->transport.rank];
    TRY(link_require(link, deliver_mail(link, &list)));

    for (int32_t peer = 0; peer < ranks; peer++) {
        if (received[peer].status != MOE_OK)
            return spread_failure(link, peer, (moe_status)received[peer].status);
        if (from)
            from[peer] = received[peer].offered;
    }
    return compare_terms(received, ranks, wanted);
}

/* ---- Rows ---- */

moe_status link_reserve(rank_link *link, const parcel *parcels, int32_t count) {
    uint64_t bytes = 0;
    for (int32_t i = 0; i < count; i++)
        bytes += parcels[i].bytes;
    if (link->transport.backend || bytes <= link->staging_bytes)
        return MOE_OK;
    bytes += bytes / 8; /* the next routing will differ a little */
    char *larger = malloc(bytes);
    if (!larger)
        return fail(MOE_OUT_OF_MEMORY, "no host memory to stage %" PRIu64 " bytes", bytes);
    free(link->staging);
    link->staging = larger;
    link->staging_bytes = bytes;
    return MOE_OK;
}

moe_status link_move(rank_link *link, const parcel *parcels, int32_t count) {
    const bool staged = !link->transport.backend;
    moe_exchange list = no_messages(link);
    uint64_t at = 0;
    for (const parcel *each = parcels; each < parcels + count; at += each->bytes, each++) {
        void *data = staged ? link->staging + at : moe_address(each->mem);
        post(&list, each->outgoing, (moe_message){each->peer, data, each->bytes});
        if (staged && each->outgoing)
            TRY(moe_download(link->device, link->stream, data, each->mem, each->bytes));
    }
    TRY(exchange(link, &list));
    at = 0;
    for (const parcel *each = parcels; each < parcels + count; at += each->bytes, each++)
        if (staged && !each->outgoing)
            TRY(moe_upload(link->device, link->stream, each->mem, link->staging + at, each->bytes));
    return MOE_OK;
}

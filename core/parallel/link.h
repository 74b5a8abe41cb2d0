/* A rank's link to the others. Core has small messages on the host and rows on the device, and a
 * transport carries only one of the two kinds: the link copies the other kind across. */
#ifndef MOE_CORE_PARALLEL_LINK_H
#define MOE_CORE_PARALLEL_LINK_H

#include "helpers.h"

#include <moe/transport.h>

/* What must be the same on every rank, by name. */
enum { MAX_TERMS = 28 };

typedef struct terms {
    struct term {
        const char *name;
        double value;
    } list[MAX_TERMS];
} terms;

/* What one rank has for another. */
typedef struct share {
    int64_t tokens, slots;
    int64_t all_slots; /* for any rank, itself included */
} share;

typedef struct rank_link {
    moe_transport transport;
    moe_device *device;
    void *stream; /* carries the messages, beside the caller's stream */
    bool lost;    /* the ranks may be out of step */
    struct mailbox *mailbox;
    moe_mem device_mailbox; /* its copy, for a transport of device memory */
    moe_message *messages;  /* sends, then receives */
    char *staging;          /* for rows, on a transport of host memory */
    uint64_t staging_bytes;
} rank_link;

/* A link with no device can only agree, and only through host memory. Close it either way. */
moe_status link_open(rank_link *link, const moe_transport *transport, moe_device *device);
void link_close(rank_link *link);

/* Marks the link as lost, unless `status` is MOE_OK. */
moe_status link_require(rank_link *link, moe_status status);

/* Every rank brings its status, with the thread's message, and all leave with the same: the first
 * failure, or else the first term that differs. With `to`, each rank also tells every other its
 * share, and finds theirs in `from`. */
moe_status link_agree(rank_link *link, moe_status status, const terms *wanted, const share *to,
                      share *from);

/* moe_upload and moe_download, which do not wait for ever behind a message to a lost rank. */
moe_status link_upload(rank_link *link, void *stream, moe_mem to, const void *from, uint64_t bytes);
moe_status link_download(rank_link *link, void *stream, void *to, moe_mem from, uint64_t bytes);

/* Rows on the device, on their way to or from a peer. */
typedef struct parcel {
    int32_t peer;
    bool outgoing;
    moe_mem mem;
    uint64_t bytes;
} parcel;

/* The most parcels that go to one peer at a time, or come from it. */
enum { PARCELS_PER_PEER = 4 };

/* Makes sure that link_move will need no memory for these parcels. */
moe_status link_reserve(rank_link *link, const parcel *parcels, int32_t count);

/* Moves the parcels after the earlier work of the link's stream, and before its later work. */
moe_status link_move(rank_link *link, const parcel *parcels, int32_t count);

#endif

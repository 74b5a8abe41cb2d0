/* Transports: how the ranks of a cluster reach each other. Open one of the plugins, or fill in a
 * moe_transport with a function of your own. */
#ifndef MOE_TRANSPORT_H
#define MOE_TRANSPORT_H

#include "backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct moe_message {
    int32_t peer; /* never this rank */
    void *data;
    uint64_t bytes; /* never 0 */
} moe_message;

/* Messages that travel at the same time. Those between two ranks pair up in order, and have the
 * same size at both ends. A rank with nothing to send or receive takes no part. */
typedef struct moe_exchange {
    const moe_message *sends, *receives;
    int32_t send_count, receive_count;
    void *stream; /* for a transport of device memory */
} moe_exchange;

typedef struct moe_transport {
    uint32_t size; /* sizeof(moe_transport) */
    int32_t rank, ranks;
    /* NULL if messages lie in host memory, and `exchange` returns when they have arrived. Otherwise
     * the backend in whose device memory they lie, and `exchange` enqueues them on the stream. */
    const char *backend;
    void *state;
    moe_status (*exchange)(void *state, const moe_exchange *messages, moe_error *error);
    /* May be NULL. Waits for a stream, but fails where a lost rank would keep it from finishing. */
    moe_status (*wait)(void *state, void *stream, moe_error *error);
    void (*close)(void *state); /* may be NULL */
} moe_transport;

/* Every rank calls this. `communicator` points to the caller's MPI_Comm for "mpi", or ncclComm_t
 * for "nccl", which must outlive the transport. For "mpi" NULL means MPI_COMM_WORLD; if MPI is not
 * running yet, it then runs until the last transport is closed, by the thread that opened the
 * first. */
MOE_API moe_status moe_transport_open(const char *name, const void *communicator,
                                      moe_transport *transport);

/* Every rank calls this. Makes a new "nccl" communicator between the ranks' devices, and uses
 * `over`, a transport of host memory, to introduce them. */
MOE_API moe_status moe_transport_connect(const char *name, const moe_transport *over,
                                         const moe_device *device, moe_transport *transport);

/* Every rank calls this. */
MOE_API void moe_transport_close(moe_transport *transport);

/* ---- Plugins ----
 *
 * A transport called NAME is a shared library moe_transport_NAME.so that exports moe_transport_v1
 * and does not link libmoe. */

typedef struct moe_transport_plugin {
    uint32_t size;       /* sizeof(moe_transport_plugin) */
    const char *backend; /* as in the transports that it makes */
    moe_status (*open)(const void *communicator, moe_transport *transport, moe_error *error);
    /* May be NULL. `ordinal` is the device's. */
    moe_status (*connect)(const moe_transport *over, int32_t ordinal, moe_transport *transport,
                          moe_error *error);
} moe_transport_plugin;

MOE_API const moe_transport_plugin *moe_transport_v1(void);

#ifdef __cplusplus
}
#endif
#endif

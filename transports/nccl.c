/* Device memory over NCCL, on the stream. Every function leaves the thread's current context as it
 * was. */
#include <moe/transport.h>

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* NCCL notices a lost rank on a network, but not across NVLink or shared memory. */
enum { PATIENCE_SECONDS = 600 };

typedef struct nccl_state {
    ncclComm_t comm;
    int ordinal;
    bool owned, failed;
} nccl_state;

static moe_status report(moe_status status, const char *what, const char *detail,
                         moe_error *error) {
    (void)snprintf(error->message, sizeof error->message, "nccl: %s%s%s", what, *detail ? ": " : "",
                   detail);
    return status;
}

static moe_status outcome(nccl_state *self, ncclResult_t result, moe_error *error) {
    if (result == ncclSuccess)
        return MOE_OK;
    self->failed = true;
    return report(MOE_DEVICE_ERROR, ncclGetErrorString(result), ncclGetLastError(self->comm),
                  error);
}

/* The plugin loads without a driver, and a function that it lacks is NULL. */
static void find_in_driver(const char *name, void *function) {
    (void)cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, NULL);
}

/* Returns the context that was current. A failure here shows in the calls that follow. */
static CUcontext enter_device(int ordinal) {
    CUresult (*get_current)(CUcontext *) = NULL;
    CUcontext previous = NULL;
    find_in_driver("cuCtxGetCurrent", (void *)&get_current);
    if (get_current)
        (void)get_current(&previous);
    (void)cudaSetDevice(ordinal);
    return previous;
}

/* cudaSetDevice would not do: for a thread that had no context, it would make one on device 0. */
static void leave_device(CUcontext previous) {
    CUresult (*set_current)(CUcontext) = NULL;
    find_in_driver("cuCtxSetCurrent", (void *)&set_current);
    if (set_current)
        (void)set_current(previous);
}

/* A communicator that was made non-blocking answers ncclInProgress until its work is enqueued, and
 * takes no other call meanwhile. */
static ncclResult_t settle(ncclComm_t comm) {
    for (ncclResult_t state = ncclSuccess;; sched_yield()) {
        const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
        if (asked != ncclSuccess || state != ncclInProgress)
            return asked == ncclSuccess ? state : asked;
    }
}

static ncclResult_t enqueue_group(ncclComm_t comm, const moe_exchange *list) {
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess)
        return result;
    for (int32_t i = 0; result == ncclSuccess && i < list->send_count; i++)
        result = ncclSend(list->sends[i].data, list->sends[i].bytes, ncclUint8, list->sends[i].peer,
                          comm, list->stream);
    for (int32_t i = 0; result == ncclSuccess && i < list->receive_count; i++)
        result = ncclRecv(list->receives[i].data, list->receives[i].bytes, ncclUint8,
                          list->receives[i].peer, comm, list->stream);
    ncclResult_t ended = ncclGroupEnd();
    if (ended == ncclInProgress)
        ended = settle(comm);
    return result == ncclSuccess ? ended : result;
}

static moe_status exchange(void *state, const moe_exchange *list, moe_error *error) {
    nccl_state *self = state;
    CUcontext previous = enter_device(self->ordinal);
    ncclResult_t result = settle(self->comm);
    if (result == ncclSuccess)
        result = enqueue_group(self->comm, list);
    leave_device(previous);
    return outcome(self, result, error);
}

static time_t seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
}

static moe_status wait_for_stream(void *state, void *stream, moe_error *error) {
    nccl_state *self = state;
    CUcontext previous = enter_device(self->ordinal);
    const time_t started = seconds_now();
    ncclResult_t result = ncclSuccess;
    cudaError_t progress = cudaSuccess;
    for (;; sched_yield()) {
        progress = cudaStreamQuery(stream);
        result = settle(self->comm); /* also when the stream is done, which proves nothing */
        if (progress != cudaErrorNotReady || result != ncclSuccess ||
            seconds_now() - started >= PATIENCE_SECONDS)
            break;
    }
    leave_device(previous);
    if (progress == cudaSuccess || result != ncclSuccess)
        return outcome(self, result, error);
    self->failed = true;
    return report(MOE_DEVICE_ERROR, "cannot finish the stream's work",
                  progress == cudaErrorNotReady ? "a rank has not answered for ten minutes"
                                                : cudaGetErrorString(progress),
                  error);
}

static void close_transport(void *state) {
    nccl_state *self = state;
    if (self->owned) {
        CUcontext previous = enter_device(self->ordinal);
        (self->failed ? ncclCommAbort : ncclCommDestroy)(self->comm);
        leave_device(previous);
    }
    free(self);
}

static moe_status adopt(nccl_state from, moe_transport *transport, moe_error *error) {
    moe_transport made = {sizeof made, .backend = "cuda", .exchange = exchange,
                          .wait = wait_for_stream, .close = close_transport};
    ncclResult_t result = settle(from.comm);
    if (result == ncclSuccess)
        result = ncclCommUserRank(from.comm, &made.rank);
    if (result == ncclSuccess)
        result = ncclCommCount(from.comm, &made.ranks);
    if (result == ncclSuccess)
        result = ncclCommCuDevice(from.comm, &from.ordinal);
    if (result != ncclSuccess)
        return outcome(&from, result, error);
    nccl_state *self = made.state = malloc(sizeof *self);
    if (!self)
        return report(MOE_OUT_OF_MEMORY, "out of host memory", "", error);
    *self = from;
    *transport = made;
    return MOE_OK;
}

static moe_status open_transport(const void *communicator, moe_transport *transport,
                                 moe_error *error) {
    if (!communicator || !*(const ncclComm_t *)communicator)
        return report(MOE_INVALID, "the communicator is null", "moe_transport_connect makes one",
                      error);
    return adopt((nccl_state){.comm = *(const ncclComm_t *)communicator}, transport, error);
}

/* Rank 0 sends this to the others, so that its failure is theirs too. */
typedef struct invitation {
    ncclResult_t result;
    ncclUniqueId id;
} invitation;

static moe_status invite(const moe_transport *over, invitation *card, moe_error *error) {
    moe_message message = {0, card, sizeof *card};
    if (over->rank > 0)
        return over->exchange(over->state,
                              &(moe_exchange){.receives = &message, .receive_count = 1}, error);
    card->result = ncclGetUniqueId(&card->id);
    moe_status status = MOE_OK;
    while (status == MOE_OK && ++message.peer < over->ranks)
        status = over->exchange(over->state, &(moe_exchange){&message, .send_count = 1}, error);
    return status;
}

static moe_status connect_transport(const moe_transport *over, int32_t ordinal,
                                    moe_transport *transport, moe_error *error) {
    invitation card = {0};
    moe_status status = invite(over, &card, error);
    if (status != MOE_OK)
        return status;
    nccl_state made = {.owned = true};
    CUcontext previous = enter_device(ordinal);
    if (card.result == ncclSuccess)
        card.result = ncclCommInitRank(&made.comm, over->ranks, card.id, over->rank);
    leave_device(previous);
    if (card.result != ncclSuccess)
        return outcome(&made, card.result, error);
    status = adopt(made, transport, error);
    if (status != MOE_OK)
        ncclCommAbort(made.comm);
    return status;
}

const moe_transport_plugin *moe_transport_v1(void) {
    static const moe_transport_plugin plugin = {sizeof plugin, "cuda", open_transport,
                                                connect_transport};
    return &plugin;
}

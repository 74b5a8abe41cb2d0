/* Host memory over MPI. It works on a duplicate of the caller's communicator, so that its messages
 * meet no others, and so that errors come back as a status. */
#include <moe/transport.h>

#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* MPI counts in int, so a longer message goes in parts. */
#ifndef PART_BYTES
#define PART_BYTES (1 << 30)
#endif

typedef struct mpi_state {
    MPI_Comm comm;
    bool keeps_mpi_running;
} mpi_state;

/* If this plugin has started MPI, the transports that are open. The last of them ends it. */
static atomic_int keepers;

static moe_status refuse(moe_status status, const char *reason, moe_error *error) {
    (void)snprintf(error->message, sizeof error->message, "mpi: %s", reason);
    return status;
}

static moe_status outcome(int code, moe_error *error) {
    char reason[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    if (code == MPI_SUCCESS)
        return MOE_OK;
    MPI_Error_string(code, reason, &length);
    return refuse(MOE_DEVICE_ERROR, reason, error);
}

/* MPI_Init, unlike MPI_Init_thread, may leave MPI to the thread that called it. */
static moe_status check_thread(moe_error *error) {
    int level = MPI_THREAD_SINGLE;
    int started_here = 0;
    MPI_Query_thread(&level);
    MPI_Is_thread_main(&started_here);
    if (started_here || level >= MPI_THREAD_SERIALIZED)
        return MOE_OK;
    return refuse(MOE_INVALID,
                  "only the thread that started MPI may use it; start it with "
                  "MPI_THREAD_SERIALIZED or more",
                  error);
}

static size_t count_parts(const moe_message *messages, int32_t count) {
    size_t parts = 0;
    for (int32_t i = 0; i < count; i++)
        parts += (messages[i].bytes + PART_BYTES - 1) / PART_BYTES;
    return parts;
}

static int post(MPI_Comm comm, const moe_message *messages, int32_t count, bool sending,
                MPI_Request *requests) {
    int code = MPI_SUCCESS;
    for (const moe_message *each = messages; each < messages + count; each++) {
        for (uint64_t at = 0; code == MPI_SUCCESS && at < each->bytes; at += PART_BYTES) {
            char *data = (char *)each->data + at;
            const int bytes = each->bytes - at < PART_BYTES ? (int)(each->bytes - at) : PART_BYTES;
            code = sending ? MPI_Isend(data, bytes, MPI_BYTE, each->peer, 0, comm, requests++)
                           : MPI_Irecv(data, bytes, MPI_BYTE, each->peer, 0, comm, requests++);
        }
    }
    return code;
}

/* MPI_Waitall would only say that some request failed. */
static int wait_for_all(MPI_Request *requests, size_t count) {
    int code = MPI_SUCCESS;
    for (size_t i = 0; i < count && code == MPI_SUCCESS; i++)
        code = MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    return code;
}

/* After a failure, MPI would go on writing to the caller's memory. A send is only let go: not every
 * MPI can cancel one, and waiting for it could take for ever. */
static void abandon(MPI_Request *requests, size_t receives, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (requests[i] == MPI_REQUEST_NULL)
            continue;
        if (i < receives && MPI_Cancel(&requests[i]) == MPI_SUCCESS)
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        else
            MPI_Request_free(&requests[i]);
    }
}

static moe_status exchange(void *state, const moe_exchange *list, moe_error *error) {
    if (check_thread(error) != MOE_OK)
        return MOE_INVALID;
    MPI_Comm comm = ((mpi_state *)state)->comm;
    const size_t receives = count_parts(list->receives, list->receive_count);
    const size_t parts = receives + count_parts(list->sends, list->send_count);
    MPI_Request *requests = calloc(parts + 1, sizeof(MPI_Request));
    if (!requests)
        return refuse(MOE_OUT_OF_MEMORY, "out of host memory", error);
    for (size_t i = 0; i < parts; i++)
        requests[i] = MPI_REQUEST_NULL;
    int code = post(comm, list->receives, list->receive_count, false, requests);
    if (code == MPI_SUCCESS)
        code = post(comm, list->sends, list->send_count, true, requests + receives);
    if (code == MPI_SUCCESS)
        code = wait_for_all(requests, parts);
    if (code != MPI_SUCCESS)
        abandon(requests, receives, parts);
    free(requests);
    return outcome(code, error);
}

static void close_transport(void *state) {
    mpi_state *self = state;
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (!finalized)
        MPI_Comm_free(&self->comm);
    if (self->keeps_mpi_running && atomic_fetch_sub(&keepers, 1) == 1 && !finalized)
        MPI_Finalize();
    free(self);
}

static moe_status join(const MPI_Comm *communicator, mpi_state *self, moe_transport *transport,
                       moe_error *error) {
    int running = 0;
    int finalized = 0;
    int threading = 0;
    MPI_Initialized(&running);
    MPI_Finalized(&finalized);
    if (finalized || (communicator && !running))
        return refuse(MOE_INVALID, finalized ? "MPI has been finalized" : "MPI is not initialized",
                      error);
    if (running && check_thread(error) != MOE_OK)
        return MOE_INVALID;
    if (communicator && *communicator == MPI_COMM_NULL)
        return refuse(MOE_INVALID, "the communicator is MPI_COMM_NULL", error);
    int two_groups = 0;
    if (communicator && MPI_Comm_test_inter(*communicator, &two_groups) == MPI_SUCCESS &&
        two_groups)
        return refuse(MOE_INVALID, "the communicator joins two groups; merge them first", error);
    int code =
        running ? MPI_SUCCESS : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
    if (code == MPI_SUCCESS)
        code = MPI_Comm_dup(communicator ? *communicator : MPI_COMM_WORLD, &self->comm);
    if (code != MPI_SUCCESS)
        return outcome(code, error);
    self->keeps_mpi_running = !running || keepers > 0;
    keepers += self->keeps_mpi_running;
    *transport = (moe_transport){sizeof *transport, .state = self, .exchange = exchange,
                                 .close = close_transport};
    MPI_Comm_set_errhandler(self->comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(self->comm, &transport->rank);
    MPI_Comm_size(self->comm, &transport->ranks);
    return MOE_OK;
}

static moe_status open_transport(const void *communicator, moe_transport *transport,
                                 moe_error *error) {
    mpi_state *self = calloc(1, sizeof *self);
    if (!self)
        return refuse(MOE_OUT_OF_MEMORY, "out of host memory", error);
    const moe_status status = join(communicator, self, transport, error);
    if (status != MOE_OK)
        free(self);
    return status;
}

const moe_transport_plugin *moe_transport_v1(void) {
    static const moe_transport_plugin plugin = {sizeof plugin, .open = open_transport};
    return &plugin;
}

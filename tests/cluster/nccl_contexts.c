/* The nccl transport on a machine with several GPUs, and on a communicator that does not block or
 * that fails, with stand-ins for the calls that it makes. */
#include "../support/runner.h"

#include <check.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <moe/transport.h>
#include <nccl.h>
#include <string.h>

enum { DEVICES = 4, OWN_DEVICE = 3 };

/* A context is the address of its flag. */
static bool has_context[DEVICES];
static bool *current;
static int calls_on_own_device;

/* The communicator is in progress for this many more questions, and then in this state. */
static int busy_for;
static ncclResult_t final_state;
static int messages;

cudaError_t cudaSetDevice(int device) {
    current = &has_context[device];
    *current = true;
    return cudaSuccess;
}

static CUresult get_current(CUcontext *context) {
    *context = (CUcontext)current;
    return CUDA_SUCCESS;
}

static CUresult set_current(CUcontext context) {
    current = (bool *)context;
    return CUDA_SUCCESS;
}

static ncclResult_t count_call(void) {
    calls_on_own_device += current == &has_context[OWN_DEVICE];
    return ncclSuccess;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    void (*const found)(void) = strcmp(name, "cuCtxGetCurrent") == 0 ? (void (*)(void))get_current
                                                                     : (void (*)(void))set_current;
    memcpy((void *)function, (const void *)&found, sizeof found);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) { return "failed"; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return (cudaError_t)count_call(); }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return ncclSuccess; }
ncclResult_t ncclGroupStart(void) { return ncclSuccess; }
ncclResult_t ncclGroupEnd(void) { return count_call(); }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return count_call(); }

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    return count_call();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    *state = busy_for > 0 ? ncclInProgress : final_state;
    busy_for -= busy_for > 0;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    messages++;
    return busy_for > 0 ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
    *device = OWN_DEVICE;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    *rank = 0;
    return busy_for > 0 ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
    *count = 1;
    return ncclSuccess;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */

/* The thread starts with no context, or on device 1. */
START_TEST(makes_a_context_on_its_own_device_alone) {
    if (_i)
        cudaSetDevice(1);
    const bool *const before = current;
    const moe_transport over = {.size = sizeof over, .ranks = 1};
    moe_transport transport;
    moe_error error;
    ck_assert_int_eq(moe_transport_v1()->connect(&over, OWN_DEVICE, &transport, &error), MOE_OK);
    ck_assert_int_eq(transport.exchange(transport.state, &(moe_exchange){0}, &error), MOE_OK);
    ck_assert_int_eq(transport.wait(transport.state, NULL, &error), MOE_OK);
    transport.close(transport.state);
    ck_assert_int_eq(calls_on_own_device, 4);
    ck_assert_ptr_eq(current, before);
    ck_assert(!has_context[0]);
}

static moe_transport adopted(void) {
    ncclComm_t comm = (ncclComm_t)&busy_for;
    moe_transport transport;
    moe_error error;
    ck_assert_int_eq(moe_transport_v1()->open((const void *)&comm, &transport, &error), MOE_OK);
    return transport;
}

START_TEST(waits_for_a_communicator_that_is_in_progress) {
    busy_for = 3;
    const moe_transport transport = adopted();
    const moe_message two[2] = {0};
    moe_error error;
    busy_for = 3;
    ck_assert_int_eq(
        transport.exchange(transport.state, &(moe_exchange){two, .send_count = 2}, &error), MOE_OK);
    ck_assert_int_eq(messages, 2);
    transport.close(transport.state);
}

START_TEST(a_finished_stream_does_not_hide_a_failure) {
    const moe_transport transport = adopted();
    moe_error error;
    final_state = ncclRemoteError;
    ck_assert_int_eq(transport.wait(transport.state, NULL, &error), MOE_DEVICE_ERROR);
    ck_assert_ptr_nonnull(strstr(error.message, ncclGetErrorString(ncclRemoteError)));
    transport.close(transport.state);
}

int main(void) {
    Suite *suite = suite_create("nccl");
    TCase *tests = tcase_create("contexts");
    tcase_add_loop_test(tests, makes_a_context_on_its_own_device_alone, 0, 2);
    tcase_add_test(tests, waits_for_a_communicator_that_is_in_progress);
    tcase_add_test(tests, a_finished_stream_does_not_hide_a_failure);
    suite_add_tcase(suite, tests);
    return run_all((Suite *const[]){suite, NULL}, CK_FORK);
}

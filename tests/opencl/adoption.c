/* Working in the caller's context, on the caller's queue and buffers. */
#include "driver.h"

#include <string.h>

static cl_device_id id;
static cl_context context;
static moe_opencl_native native;

static void create_context(void) {
    cl_platform_id platforms[8];
    cl_uint count = 0;
    ck_assert_int_eq(clGetPlatformIDs(8, platforms, &count), CL_SUCCESS);
    for (cl_uint i = 0; i < count && i < 8 && !id; i++)
        clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &id, NULL);
    context = clCreateContext(NULL, 1, &id, NULL, NULL, NULL);
    native.queue = clCreateCommandQueue(context, id, 0, NULL);
    ck_assert_ptr_nonnull(native.queue);
}

static moe_device *adopt(void) {
    moe_device *device = NULL;
    ck_assert_msg(moe_open("opencl", &native, &device) == MOE_OK, "%s", moe_last_error());
    return device;
}

/* One buffer holds a whole gather: each operand lies at an offset of its own. */
typedef struct rows {
    int32_t index[3];
    float src[2][2], out[3][2];
} rows;

static const rows before = {{1, -1, 0}, {{1, 2}, {3, 4}}, {{9, 9}, {9, 9}, {9, 9}}};
static const float gathered[3][2] = {{3, 4}, {0, 0}, {1, 2}};

static cl_mem new_buffer(void) {
    return clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof before, (void *)&before, NULL);
}

static moe_status gather(moe_device *device, cl_mem buffer, cl_command_queue stream) {
    const moe_gather_args args = {
        .src = moe_matrix(moe_opencl_buffer(buffer, offsetof(rows, src)), MOE_F32, 2, 2),
        .index = moe_vector(moe_opencl_buffer(buffer, offsetof(rows, index)), MOE_I32, 3),
        .out = moe_matrix(moe_opencl_buffer(buffer, offsetof(rows, out)), MOE_F32, 3, 2)};
    return moe_gather(device, &args, &(moe_exec){.stream = stream});
}

static void expect_gathered(cl_mem buffer, cl_command_queue queue) {
    rows after;
    ck_assert_int_eq(
        clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof after, &after, 0, NULL, NULL),
        CL_SUCCESS);
    ck_assert_mem_eq(after.out, gathered, sizeof gathered);
}

/* The write is held back until the gather has been enqueued behind it. */
START_TEST(work_keeps_its_place_in_the_callers_queue) {
    moe_device *device = adopt();
    cl_command_queue queue = _i ? clCreateCommandQueue(context, id, 0, NULL) : native.queue;
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof before, NULL, NULL);
    cl_event gate = clCreateUserEvent(context, NULL);
    clEnqueueWriteBuffer(queue, buffer, CL_FALSE, 0, sizeof before, &before, 1, &gate, NULL);
    ck_assert_int_eq(gather(device, buffer, _i ? queue : NULL), MOE_OK);
    ck_assert_int_eq(moe_poll(device, queue), MOE_OK); /* and it does not wait */
    clSetUserEventStatus(gate, CL_COMPLETE);
    expect_gathered(buffer, queue);
    moe_close(device);
}

START_TEST(a_poll_reports_a_fault_after_the_callers_own_wait) {
    moe_device *device = adopt();
    cl_mem buffer = new_buffer();
    clEnqueueWriteBuffer(native.queue, buffer, CL_TRUE, sizeof(int32_t), sizeof(int32_t),
                         &(int32_t){7}, 0, NULL, NULL);
    ck_assert_int_eq(gather(device, buffer, NULL), MOE_OK);
    expect_gathered(buffer, native.queue);
    ck_assert_int_eq(moe_poll(device, NULL), MOE_INDEX_FAULT);
    ck_assert_int_eq(moe_poll(device, NULL), MOE_OK);
    moe_close(device);
}

START_TEST(the_device_outlives_the_callers_references) {
    moe_device *device = adopt();
    cl_mem buffer = new_buffer();
    clReleaseCommandQueue(native.queue);
    clReleaseContext(context);
    ck_assert_int_eq(gather(device, buffer, NULL), MOE_OK);
    expect_gathered(buffer, native.queue);
    moe_close(device);
}

static cl_uint references(void) {
    cl_uint counts[2] = {0};
    clGetContextInfo(context, CL_CONTEXT_REFERENCE_COUNT, sizeof *counts, &counts[0], NULL);
    clGetCommandQueueInfo(native.queue, CL_QUEUE_REFERENCE_COUNT, sizeof *counts, &counts[1], NULL);
    return counts[0] + counts[1];
}

START_TEST(closing_gives_back_every_reference) {
    const cl_uint count = references();
    moe_device *device = adopt();
    ck_assert_uint_gt(references(), count);
    moe_close(device);
    ck_assert_uint_eq(references(), count);
}

START_TEST(an_out_of_order_queue_is_refused) {
    moe_device *device = adopt();
    native.queue = clCreateCommandQueue(context, id, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    expect_refusal("opencl", &native, MOE_INVALID, "runs out of order");
    ck_assert_int_eq(gather(device, new_buffer(), native.queue), MOE_INVALID);
    ck_assert_ptr_nonnull(strstr(moe_last_error(), "runs out of order"));
    moe_close(device);
}

START_TEST(a_null_queue_is_refused) {
    expect_refusal("opencl", &(moe_opencl_native){NULL}, MOE_INVALID, "cl_command_queue");
}

START_TEST(a_tensor_past_the_end_of_its_buffer_is_refused) {
    moe_device *device = adopt();
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof before - 1, NULL, NULL);
    ck_assert_int_eq(gather(device, buffer, NULL), MOE_INVALID);
    ck_assert_ptr_nonnull(strstr(moe_last_error(), "ends at byte 52 of a buffer of 51"));
    moe_close(device);
}

/* The plan writes offsets in the first step of the experts, and only the last step needs out. */
typedef struct tiny_layer {
    int32_t offsets[2], id;
    float x, w1[2], w2;
} tiny_layer;

static const struct {
    cl_mem_flags out_flags;
    bool foreign;
    size_t out_bytes, missing_workspace;
    const char *cause;
} bad_buffers[] = {
    {CL_MEM_READ_WRITE, false, 3, 0, "out ends at byte 4 of a buffer of 3"},
    {CL_MEM_READ_WRITE, false, 4, 1, "the workspace ends at byte"},
    {CL_MEM_READ_ONLY, false, 4, 0, "out: the call writes it, but its buffer is CL_MEM_READ_ONLY"},
    {CL_MEM_READ_WRITE, true, 4, 0, "another context"},
};

START_TEST(a_call_with_a_bad_buffer_writes_nothing) {
    static const tiny_layer given = {{7, 7}, 0, 1, {1, 1}, 1};
    moe_device *device = adopt();
    cl_mem buffer =
        clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof given, (void *)&given, NULL);
    cl_mem out = clCreateBuffer(
        bad_buffers[_i].foreign ? clCreateContext(NULL, 1, &id, NULL, NULL, NULL) : context,
        bad_buffers[_i].out_flags, bad_buffers[_i].out_bytes, NULL, NULL);
#define AT(member) moe_opencl_buffer(buffer, offsetof(tiny_layer, member))
    const moe_experts_args args = {{sizeof args, MOE_OP_EXPERTS},
                                   .x = moe_matrix(AT(x), MOE_F32, 1, 1),
                                   .ids = moe_matrix(AT(id), MOE_I32, 1, 1),
                                   .params = {.w1 = moe_matrices(AT(w1), MOE_F32, 1, 2, 1),
                                              .w2 = moe_matrices(AT(w2), MOE_F32, 1, 1, 1)},
                                   .maps.offsets = moe_vector(AT(offsets), MOE_I32, 2),
                                   .out = moe_matrix(moe_opencl_buffer(out, 0), MOE_F32, 1, 1)};
    moe_choice choice;
    ck_assert_int_eq(moe_query(device, &args.op, NULL, &choice), MOE_OK);
    moe_exec exec = {.workspace_bytes = choice.workspace_bytes};
    moe_alloc(device, choice.workspace_bytes - bad_buffers[_i].missing_workspace, &exec.workspace);

    ck_assert_int_eq(moe_run(device, &args.op, &exec), MOE_INVALID);
    ck_assert_msg(strstr(moe_last_error(), bad_buffers[_i].cause), "%s", moe_last_error());
    tiny_layer after;
    ck_assert_int_eq(moe_download(device, NULL, &after, AT(offsets), sizeof after), MOE_OK);
    ck_assert_mem_eq(&after, &given, sizeof given);
    moe_close(device);
}

START_TEST(timing_needs_a_queue_that_profiles) {
    moe_device *device = adopt();
    void *event = NULL;
    double seconds = 0;
    ck_assert_int_eq(moe_event_record(device, NULL, &event), MOE_OK);
    ck_assert_int_eq(moe_event_seconds(device, event, event, &seconds), MOE_INVALID);
    ck_assert_ptr_nonnull(strstr(moe_last_error(), "CL_QUEUE_PROFILING_ENABLE"));
    moe_close(device);
}

TCase *adoption_tests(void) {
    TCase *tests = tcase_create("adoption");
    tcase_add_checked_fixture(tests, create_context, NULL);
    tcase_add_loop_test(tests, work_keeps_its_place_in_the_callers_queue, 0, 2);
    tcase_add_test(tests, a_poll_reports_a_fault_after_the_callers_own_wait);
    tcase_add_test(tests, the_device_outlives_the_callers_references);
    tcase_add_test(tests, closing_gives_back_every_reference);
    tcase_add_test(tests, an_out_of_order_queue_is_refused);
    tcase_add_test(tests, a_null_queue_is_refused);
    tcase_add_test(tests, a_tensor_past_the_end_of_its_buffer_is_refused);
    tcase_add_loop_test(tests, a_call_with_a_bad_buffer_writes_nothing, 0,
                        sizeof bad_buffers / sizeof *bad_buffers);
    tcase_add_test(tests, timing_needs_a_queue_that_profiles);
    return tests;
}

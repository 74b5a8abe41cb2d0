/* moe/dlpack.h */
#include <moe/dlpack.h>

#include "suite.h"

#include <string.h>

static const DLDevice host = {kDLCPU, 0};

START_TEST(dlpack_tensors_run_with_their_offsets_and_strides) {
    float h[] = {NAN, 2, 3, NAN, 4, 5};
    float a[2] = {0};
    const DLDataType f32 = {kDLFloat, 32, 1};
    const DLTensor input = {h, host, 2, f32, (int64_t[]){2, 2}, (int64_t[]){3, 1}, sizeof *h};
    const DLTensor output = {a, host, 2, f32, (int64_t[]){2, 1}, NULL, 0};
    moe_act_args args = {.activation = {.function = MOE_RELU}};
    ck_assert_ptr_null(moe_from_dlpack(&input, &args.h));
    ck_assert_ptr_null(moe_from_dlpack(&output, &args.a));
    REQUIRE_OK(moe_act(device, &args, NULL));
    ck_assert_float_eq(a[0], 6);
    ck_assert_float_eq(a[1], 20);
}
END_TEST

static const DLDataType types[] = {{kDLFloat, 32, 1}, {kDLFloat, 16, 1}, {kDLBfloat, 16, 1},
                                   {kDLInt, 32, 1},   {kDLInt, 64, 1},   {kDLUInt, 8, 1}};

START_TEST(every_dtype_makes_the_round_trip) {
    moe_tensor original = moe_transposed(matrices(MOE_F32 + _i, 2, 3, 4));
    DLTensor view = {0};
    moe_tensor back = {0};
    ck_assert_ptr_null(moe_to_dlpack(&original, host, &view));
    ck_assert_mem_eq(&view.dtype, &types[_i], sizeof view.dtype);
    ck_assert_ptr_null(moe_from_dlpack(&view, &back));
    ck_assert_mem_eq(&back, &original, sizeof back);
}
END_TEST

START_TEST(what_has_no_counterpart_is_refused) {
    int64_t shape[] = {1, 1, 1, 1};
    moe_tensor tensor = {0};
    DLTensor view = {NULL, host, 4, {kDLInt, 8, 1}, shape, NULL, 0};
    ck_assert_ptr_nonnull(strstr(moe_to_dlpack(&tensor, host, &view), "absent"));
    ck_assert_ptr_nonnull(strstr(moe_from_dlpack(&view, &tensor), "axes"));
    view.ndim = 1;
    ck_assert_ptr_null(moe_from_dlpack(&view, &tensor));
    ck_assert_int_eq(tensor.dtype, MOE_U8);
    view.dtype = (DLDataType){kDLFloat, 64, 1};
    ck_assert_ptr_nonnull(strstr(moe_from_dlpack(&view, &tensor), "dtype"));
    view.dtype = (DLDataType){17, 8, 1}; /* kDLFloat4_e2m1fn, which must have 4 bits */
    ck_assert_ptr_nonnull(strstr(moe_from_dlpack(&view, &tensor), "dtype"));
    view.dtype = (DLDataType){kDLFloat, 32, 4};
    ck_assert_ptr_nonnull(strstr(moe_from_dlpack(&view, &tensor), "dtype"));
}
END_TEST

START_TEST(an_empty_tensor_has_no_data) {
    float element = 0;
    moe_tensor empty = moe_matrix((moe_mem){&element, 4}, MOE_F32, 0, 3);
    DLTensor view = {0};
    ck_assert_ptr_null(moe_to_dlpack(&empty, host, &view));
    ck_assert(!view.data && view.byte_offset == 0 && view.shape[1] == 3);
}
END_TEST

START_TEST(devices_become_specs) {
    char spec[MOE_DLPACK_SPEC_SIZE];
    ck_assert_ptr_null(moe_dlpack_spec((DLDevice){kDLCUDA, 1}, spec));
    ck_assert_str_eq(spec, "cuda:1");
    ck_assert_ptr_null(moe_dlpack_spec((DLDevice){kDLROCM, 7}, spec));
    ck_assert_str_eq(spec, "hip:7");
    ck_assert_ptr_null(moe_dlpack_spec((DLDevice){kDLCUDAHost, 0}, spec));
    ck_assert_str_eq(spec, "cpu");
    ck_assert_ptr_nonnull(moe_dlpack_spec((DLDevice){kDLMetal, 0}, spec));
}
END_TEST

Suite *dlpack_suite(void) {
    Suite *suite = suite_create("dlpack");
    add_test(suite, dlpack_tensors_run_with_their_offsets_and_strides);
    add_loop(suite, every_dtype_makes_the_round_trip, COUNT(types));
    add_test(suite, what_has_no_counterpart_is_refused);
    add_test(suite, an_empty_tensor_has_no_data);
    add_test(suite, devices_become_specs);
    return suite;
}

/* Which kernels a device gets, and what the user reads when it gets none. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

/* Without a cache every open builds, and this source makes the build fail at once. */
static void break_the_build(void) {
    unsetenv("XDG_CACHE_HOME");
    unsetenv("HOME");
    driver.source = "kernel void broken(void) { no_such_name = 1; }";
}

START_TEST(a_missing_driver_is_named) {
    setenv("OCL_ICD_VENDORS", "no-such-driver.icd", 1);
    expect_refusal("opencl", NULL, MOE_UNAVAILABLE, "no OpenCL driver is installed");
}

START_TEST(a_platform_without_a_device_is_named) {
    driver.no_devices = true;
    expect_refusal("opencl", NULL, MOE_UNAVAILABLE, "no OpenCL platform has a device; found \"");
}

START_TEST(an_ordinal_past_the_last_device_is_named) {
    expect_refusal("opencl:999", NULL, MOE_UNAVAILABLE, "there is no device 999");
}

START_TEST(a_failed_build_shows_the_compilers_log) {
    expect_refusal("opencl", NULL, MOE_UNAVAILABLE, "no_such_name");
}

START_TEST(an_unknown_family_is_refused) {
    setenv("MOE_OPENCL_FAMILY", "tiles", 1);
    expect_refusal("opencl", NULL, MOE_INVALID, "\"tiles\"; expected tiled or vector");
}

START_TEST(a_family_beyond_the_limits_is_refused) {
    setenv("MOE_OPENCL_FAMILY", "tiled", 1);
    driver.work_group_size = 32;
    expect_refusal("opencl", NULL, MOE_UNAVAILABLE, "needs work-groups of 64");
}

START_TEST(a_kernel_that_outgrows_its_work_group_is_named) {
    driver.source = "kernel __attribute__((reqd_work_group_size(64, 1, 1))) void greedy(void) {}";
    driver.kernel_work_group_size = 32;
    expect_refusal("opencl", NULL, MOE_UNAVAILABLE,
                   "greedy needs work-groups of 64, but the driver allows it only 32");
}

static const struct {
    cl_device_type type;
    size_t work_group_size, local_kib;
    const char *family, *tile;
} devices[] = {
    {CL_DEVICE_TYPE_GPU, 256, 32, "the tiled kernels", "-DTILE=128 "},
    {CL_DEVICE_TYPE_GPU, 255, 32, "the tiled kernels", "-DTILE=64 "},
    {CL_DEVICE_TYPE_GPU, 256, 31, "the tiled kernels", "-DTILE=64 "},
    {CL_DEVICE_TYPE_GPU, 64, 16, "the tiled kernels", "-DTILE=64 "},
    {CL_DEVICE_TYPE_GPU, 63, 16, "the vector kernels", "-DTILE=64 "},
    {CL_DEVICE_TYPE_GPU, 64, 15, "the vector kernels", "-DTILE=64 "},
    {CL_DEVICE_TYPE_ACCELERATOR, 1024, 64, "the vector kernels", "-DTILE=64 "},
    {CL_DEVICE_TYPE_CPU, 4096, 512, "the vector kernels", "-DTILE=128 "},
};

START_TEST(type_and_limits_choose_the_family) {
    driver.type = devices[_i].type;
    driver.work_group_size = devices[_i].work_group_size;
    driver.local_bytes = devices[_i].local_kib * 1024;
    expect_refusal("opencl", NULL, MOE_UNAVAILABLE, devices[_i].family);
    ck_assert_ptr_nonnull(strstr(build_options, devices[_i].tile));
}

TCase *opening_tests(void) {
    TCase *tests = tcase_create("opening");
    tcase_add_checked_fixture(tests, break_the_build, NULL);
    tcase_add_test(tests, a_missing_driver_is_named);
    tcase_add_test(tests, a_platform_without_a_device_is_named);
    tcase_add_test(tests, an_ordinal_past_the_last_device_is_named);
    tcase_add_test(tests, a_failed_build_shows_the_compilers_log);
    tcase_add_test(tests, an_unknown_family_is_refused);
    tcase_add_test(tests, a_family_beyond_the_limits_is_refused);
    tcase_add_test(tests, a_kernel_that_outgrows_its_work_group_is_named);
    tcase_add_loop_test(tests, type_and_limits_choose_the_family, 0,
                        sizeof devices / sizeof *devices);
    return tests;
}

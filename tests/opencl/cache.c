/* The cache of compiled programs. A tiny source stands in for the kernels, to keep builds short. */
#include "driver.h"

#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char folder[] = P_tmpdir "/moe-cache-XXXXXX";

static void use_an_empty_cache(void) {
    ck_assert_ptr_nonnull(mkdtemp(folder));
    setenv("XDG_CACHE_HOME", folder, 1);
    setenv("MOE_OPENCL_FAMILY", "vector", 1);
    driver.source = "kernel void tiny(global int *out) { *out = 1; }";
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *walk) {
    (void)about, (void)type, (void)walk;
    return remove(path);
}

static void remove_the_cache(void) { nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

static int sources_built_by_opening(void) {
    moe_device *device = NULL;
    sources_built = 0;
    ck_assert_msg(moe_open("opencl", NULL, &device) == MOE_OK, "%s", moe_last_error());
    moe_close(device);
    return sources_built;
}

static const char *only_file(const char *subfolder) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/*", folder, subfolder);
    glob_t found;
    ck_assert_int_eq(glob(path, 0, NULL, &found), 0);
    ck_assert_uint_eq(found.gl_pathc, 1);
    snprintf(path, sizeof path, "%s", found.gl_pathv[0]);
    globfree(&found);
    return path;
}

START_TEST(a_second_open_builds_no_source) {
    ck_assert_int_eq(sources_built_by_opening(), 1);
    only_file("libmoe");
    ck_assert_int_eq(sources_built_by_opening(), 0);
}

START_TEST(the_default_folder_is_in_the_home) {
    unsetenv("XDG_CACHE_HOME");
    setenv("HOME", folder, 1);
    sources_built_by_opening();
    only_file(".cache/libmoe");
}

START_TEST(another_driver_or_family_builds_again) {
    sources_built_by_opening();
    driver.version = "a later one";
    ck_assert_int_eq(sources_built_by_opening(), 1);
    setenv("MOE_OPENCL_FAMILY", "tiled", 1);
    ck_assert_int_eq(sources_built_by_opening(), 2); /* skinny comes with it */
}

START_TEST(a_damaged_file_is_replaced) {
    static const off_t lengths[] = {0, 8, 100, 1 << 24};
    sources_built_by_opening();
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        ck_assert_int_eq(truncate(only_file("libmoe"), lengths[i]), 0);
        ck_assert_int_eq(sources_built_by_opening(), 1);
        ck_assert_int_eq(sources_built_by_opening(), 0);
    }
}

START_TEST(a_cache_that_cannot_be_written_only_costs_time) {
    sources_built_by_opening();
    setenv("XDG_CACHE_HOME", only_file("libmoe"), 1); /* a file, where a folder should be */
    ck_assert_int_eq(sources_built_by_opening(), 1);
    ck_assert_int_eq(sources_built_by_opening(), 1);
}

TCase *cache_tests(void) {
    TCase *tests = tcase_create("cache");
    tcase_add_checked_fixture(tests, use_an_empty_cache, remove_the_cache);
    tcase_add_test(tests, a_second_open_builds_no_source);
    tcase_add_test(tests, the_default_folder_is_in_the_home);
    tcase_add_test(tests, another_driver_or_family_builds_again);
    tcase_add_test(tests, a_damaged_file_is_replaced);
    tcase_add_test(tests, a_cache_that_cannot_be_written_only_costs_time);
    return tests;
}

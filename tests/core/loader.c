/* Finding plugins. BROKEN_PLUGINS is a folder of the ones that CMakeLists.txt breaks on purpose. */
#include "refusal.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static moe_status open_and_close(const char *spec, const char *plugin_path) {
    setenv("MOE_PLUGIN_PATH", plugin_path, 1);
    moe_device *opened = device;
    const moe_status status = moe_open(spec, NULL, &opened);
    unsetenv("MOE_PLUGIN_PATH");
    REQUIRE((status == MOE_OK) == (opened != NULL), "a failed open must give NULL");
    moe_close(opened);
    return status;
}

static const struct {
    const char *spec, *cause;
} unavailable[] = {
    {"missing", "no plugin moe_backend_missing.so in " BROKEN_PLUGINS},
    {"no_driver", "no_driver: the driver is not installed"},
    {"unresolved", "vendor_driver_init"},
    {"short_table", "another ABI version"},
    {"no_entry", "does not export moe_backend_v1"},
    {"text", "cannot load " BROKEN_PLUGINS "/moe_backend_text.so"},
    {"cpu:1", "no device 1"},
};

START_TEST(a_plugin_that_cannot_open_says_why) {
    EXPECT_REFUSAL(open_and_close(unavailable[_i].spec, BROKEN_PLUGINS), MOE_UNAVAILABLE,
                   unavailable[_i].cause);
}
END_TEST

static const char *const bad_specs[] = {
    "../x", "/x", "CPU", "cpu,", "cpu:", "cpu:-1", "cpu:x", "cpu.x", "cpu,/x", "cpu:99999999999"};

START_TEST(a_bad_name_is_quoted) {
    setenv("MOE_BACKEND", bad_specs[_i], 1);
    const moe_status status = open_and_close(NULL, "");
    setenv("MOE_BACKEND", "cpu", 1);
    EXPECT_REFUSAL(status, MOE_INVALID, bad_specs[_i], "name[:ordinal]");
}
END_TEST

START_TEST(a_list_gives_every_reason_and_never_falls_through) {
    EXPECT_REFUSAL(open_and_close("no_driver,missing", BROKEN_PLUGINS), MOE_UNAVAILABLE,
                   "no_driver: the driver", "missing: there is no plugin");
}
END_TEST

START_TEST(a_description_says_what_was_passed_over) {
    moe_device *opened;
    REQUIRE_OK(moe_open("missing, cpu:0", NULL, &opened));
    const moe_description description = moe_describe(opened);
    ck_assert_str_eq(description.backend, "cpu");
    ck_assert_ptr_nonnull(strstr(description.passed_over, "missing: there is no plugin"));
    ck_assert_int_eq(description.plugin[0], '/');
    moe_close(opened);
}
END_TEST

START_TEST(an_older_kernel_never_gets_an_option_that_it_does_not_know) {
    moe_device *older;
    setenv("MOE_PLUGIN_PATH", BROKEN_PLUGINS, 1);
    REQUIRE_OK(moe_open("older", NULL, &older));
    unsetenv("MOE_PLUGIN_PATH");
    moe_act_grad_args args = {OP(ACT_GRAD), .h = matrix(MOE_F32, 1, 2), .da = matrix(MOE_F32, 1, 1),
                              .dh = matrix(MOE_F32, 1, 2)};
    moe_choice choice;
    REQUIRE_OK(moe_query(older, &args.op, NULL, &choice));
    ck_assert_str_eq(choice.kernel, "older");
    args.dscale = vector(MOE_F32, 1);
    EXPECT_REFUSAL(moe_query(older, &args.op, NULL, &choice), MOE_UNSUPPORTED,
                   "no kernel of older");
    ck_assert_str_eq(moe_kernel_name(older, MOE_OP_LAYER, 0), "recipe");
    moe_close(older);
}
END_TEST

static const char *const relative_paths[] = {"", ":", ".", "./", "/nowhere:."};

START_TEST(a_plugin_in_the_current_folder_is_never_loaded) {
    ck_assert_int_eq(chdir(BROKEN_PLUGINS), 0);
    const char *path = relative_paths[_i];
    if (strchr(path, '.'))
        EXPECT_REFUSAL(open_and_close("planted", path), MOE_INVALID, "MOE_PLUGIN_PATH", "absolute");
    else
        EXPECT_REFUSAL(open_and_close("planted", path), MOE_UNAVAILABLE, "there is no plugin");
    ck_assert_int_eq(access("moe_backend_planted.so", R_OK), 0);
    ck_assert_ptr_null(dlopen(BROKEN_PLUGINS "/moe_backend_planted.so", RTLD_NOW | RTLD_NOLOAD));
}
END_TEST

Suite *loader_suite(void) {
    Suite *suite = suite_create("loader");
    add_loop(suite, a_plugin_that_cannot_open_says_why, COUNT(unavailable));
    add_loop(suite, a_bad_name_is_quoted, COUNT(bad_specs));
    add_test(suite, a_list_gives_every_reason_and_never_falls_through);
    add_test(suite, a_description_says_what_was_passed_over);
    add_test(suite, an_older_kernel_never_gets_an_option_that_it_does_not_know);
    add_loop(suite, a_plugin_in_the_current_folder_is_never_loaded, COUNT(relative_paths));
    return suite;
}

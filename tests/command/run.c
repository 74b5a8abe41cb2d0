/* moe run, on files whose answers can be worked out on paper. */
#include "shell.h"

#include "harness/safetensors.h"

#include <stdlib.h>

/* Saves words such as "kind=route" and "x:f32:2x1:5,7" as a file. A name is taken from the first
 * word that has it, and "name=" leaves it out. */
static void save_case(const char *path, const char *changes, const char *words) {
    tensor_set set = {0};
    text all = {0};
    text seen = {" "};
    append(&all, "%s %s format=moe-case-1 tolerance=1e-6", changes, words);
    for (char *rest = all.chars; rest;) {
        char *word = strsep(&rest, " ");
        const bool option = strchr(word, '=');
        const char *name = strsep(&word, "=:");
        text key = {0};
        append(&key, " %s ", name);
        const bool taken = strstr(seen.chars, key.chars);
        append(&seen, "%s ", name);
        if (taken || !word || !*word)
            continue;
        if (option) {
            set_note(&set, name, word);
            continue;
        }
        moe_tensor like = {0};
        for (const char *dtype = strsep(&word, ":"); !same(dtype, moe_dtype_name(like.dtype));)
            like.dtype++;
        for (char *shape = strsep(&word, ":"); shape;)
            like.shape[like.rank++] = strtol(strsep(&shape, "x"), NULL, 10);
        const moe_tensor *tensor = set_add(&set, name, like);
        for (int64_t i = 0; word; i++)
            store_value(tensor, i / columns_of(tensor), i % columns_of(tensor),
                        strtod(strsep(&word, ","), NULL));
    }
    ck_assert_msg(safetensors_save(path, &set), "%s", failure());
    set_free(&set);
}

#define ROUTE                                                                                      \
    "kind=route top_k=2 score=softmax renormalize=1 scale=3 logits:f32:1x3:5,0,5 "                 \
    "dweights:f32:1x2:1,0 expect.ids:i32:1x2:0,2 expect.weights:f32:1x2:1.5,1.5 "                  \
    "expect.dlogits:f32:1x3:0.75,0,-0.75"
#define PERMUTE                                                                                    \
    "kind=permute experts=3 align=2 expert_map:i32:3:1,-1,0 x:f16:2x1:5,7 ids:i64:2x2:0,2,1,0 "    \
    "weights:f32:2x2:1,2,3,4 y:f16:4x1:10,20,30,40 dout:f16:2x1:1,2 expect.counts:i32:2:1,2 "      \
    "expect.offsets:i32:3:0,2,4 expect.rows:f32:4x1:5,0,5,7 expect.out:f32:2x1:50,160 "            \
    "expect.dweights:f32:2x2:30,10,0,80"
#define CHUNKS                                                                                     \
    "kind=chunks x:bf16:4x1:1,2,3,4 probs:f32:4:5,6,7,8 sizes:i32:2:2,1 order:i32:2:1,0 "          \
    "expect.row_map:i32:4:1,2,0,3 expect.sorted_x:f32:4x1:3,1,2,4 "                                \
    "expect.sorted_probs:f32:4:7,5,6,8"
#define EXPERTS                                                                                    \
    "kind=experts activation=relu gate_layout=none transposed=1 x:f32:1x2:1,2 ids:i32:1x1:0 "      \
    "weights:f32:1x1:2 w1:f32:1x2x1:3,4 w2:f32:1x1x2:5,6 b2:f32:1x2:1,0 dout:f32:1x2:1,1 "         \
    "expect.out:f32:1x2:112,132 expect.dx:f32:1x2:66,88 expect.dweights:f32:1x1:122 "              \
    "expect.dw1:f32:1x2x1:22,44 expect.dw2:f32:1x1x2:22,22 expect.db2:f32:1x2:2,2"
#define LAYER                                                                                      \
    "kind=layer top_k=1 activation=relu gate_layout=none x:f32:1x1:1 router:f32:2x1:1,0 "          \
    "router_bias:f32:2:0,1 w1:f32:2x1x1:2,9 w2:f32:2x1x1:4,9 dout:f32:1x1:1 expect.ids:i32:1x1:0 " \
    "expect.out:f32:1x1:4 expect.dx:f32:1x1:6 expect.drouter:f32:2x1:2,-2 "                        \
    "expect.drouter_bias:f32:2:2,-2 expect.dw1:f32:2x1x1:2,0"

static const struct {
    const char *words, *changes;
    int status;
    const char *says;
} files[] = {
    {ROUTE, "", 0, "3 compared"},
    {PERMUTE, "", 0, "5 compared"},
    {CHUNKS, "", 0, "3 compared"},
    {EXPERTS, "", 0, "6 compared"},
    {LAYER, "", 0, "6 compared"},
    {EXPERTS, "weights:bf16:1x1:2", 0, "6 compared"},
    {EXPERTS, "tokens:i32:1:0 ids:i32:1:0 weights:f32:1:2 expect.dweights:f32:1:122", 0,
     "6 compared"},
    {ROUTE, "expect.ids= expect.weights= expect.dlogits= tolerance=", 0, "no answers"},
    {ROUTE, "tolerance=0.1 expect.weights:f32:1x2:1.5,1.6", 0, "3 compared"},

    {ROUTE, "tolerance=0.01 expect.weights:f32:1x2:1.5,1.6", 1, "column 1 is 1.5, expected 1.6"},
    {ROUTE, "expect.weights:f32:1x2:1.5,nan", 1, "expected nan"},
    {ROUTE, "tolerance=9 expect.ids:i32:1x2:0,1", 1, "ids has relative error"},
    {ROUTE, "expect.ids:i32:2x1:0,2", 1, "ids has shape [1,2], expected [2,1]"},
    {CHUNKS, "tolerance=9 expect.sorted_x:f32:4x1:3,1,2,5", 1, "sorted_x"},

    {ROUTE, "format=moe-case-2", 2, "has moe-case-2"},
    {ROUTE, "kind=attention", 2, "got 'attention'"},
    {ROUTE, "topk=2", 2, "unknown option 'topk'"},
    {ROUTE, "limit=7", 2, "unknown option 'limit' for kind route"},
    {ROUTE, "x:f32:1:0", 2, "unknown tensor 'x'"},
    {ROUTE, "expect.out:f32:1:0", 2, "unknown tensor 'expect.out'"},
    {ROUTE, "top_k=", 2, "needs the option 'top_k'"},
    {ROUTE, "logits=", 2, "needs the tensor 'logits'"},
    {ROUTE, "tolerance=", 2, "needs the option 'tolerance'"},
    {ROUTE, "tolerance=-1", 2, "tolerance: expected"},
    {ROUTE, "scale=2,5", 2, "scale: expected a number, got '2,5'"},
    {ROUTE, "scale=0", 2, "scale: 0 is not supported"},
    {ROUTE, "top_k=4", 2, "top_k"},
    {ROUTE, "dweights=", 2, "the inputs give no dlogits"},
    {PERMUTE, "align=2000000000", 2, "y has 4 rows, but the plan has 4000000000"},
    {PERMUTE, "experts=4", 2, "expert_map: expected one entry for each of 4"},
    {CHUNKS, "order:i32:2:1,1", 2, "index"},
    {CHUNKS, "probs:f32:3:5,6,7", 2, "probs"},
    {EXPERTS, "ids:i32:1x1:6", 2, "index"},
    {EXPERTS, "transposed=0", 2, "w1"},
    {EXPERTS, "x:f16:1x2:1,2", 2, "f16"},
};

START_TEST(a_file_gets_its_verdict) {
    save_case("case", files[_i].changes, files[_i].words);
    expect_text(shell(files[_i].status, "moe run case"), files[_i].says);
}

START_TEST(results_are_written) {
    save_case("case", "", EXPERTS);
    (void)shell(0, "moe run case -o result");
    tensor_set set = load_tensors("result");
    const moe_tensor dw1 = set_find(&set, "dw1");
    ck_assert_uint_eq(set.count, 6);
    ck_assert_int_eq(dw1.shape[1], 2);
    ck_assert_double_eq(load_value(&dw1, 1, 0), 44);
    set_free(&set);
}

START_TEST(a_failed_run_keeps_the_old_result) {
    save_case("good", "", EXPERTS);
    save_case("bad", "ids:i32:1x1:6", EXPERTS);
    write_text("result", "old");
    (void)shell(2, "moe run bad -o result");
    expect_text(shell(2, "trap '' XFSZ; ulimit -f 0; moe run good -o result"),
                "cannot write result");
    expect_text(shell(2, "moe run good -o ./good"), "the case file itself");
    expect_text(shell(2, "moe run good -o ."), "not a regular file");
    ck_assert_str_eq(shell(0, "ls; cat result"), "bad\ngood\nresult\nold");
}

START_TEST(a_new_result_keeps_the_permissions_and_links_of_the_old) {
    save_case("case", "", EXPERTS);
    write_text("result", "old");
    (void)shell(0, "chmod 640 result && ln -s result link && moe run case -o link");
    ck_assert_str_eq(shell(0, "stat -c %%a result; readlink link; grep -c dw1 result"),
                     "640\nresult\n1\n");
}

START_TEST(every_file_is_run) {
    save_case("wrong", "expect.out:f32:1x1:5", LAYER);
    save_case("right", "", LAYER);
    expect_text(shell(1, "moe run wrong right"), "1 of 2 passed on cpu:0");
    json_t *report = shell_json(2, "moe run missing wrong right");
    ck_assert_str_eq(json_string_value(member(report, "files/0/status")), "error");
    ck_assert_double_eq_tol(json_real_value(member(report, "files/1/worst_error")), 0.2, 1e-6);
    ck_assert_str_eq(json_string_value(member(report, "files/2/status")), "passed");
    json_decref(report);
}

Suite *run_suite(void) {
    Suite *suite = suite_create("run");
    add_in_folder(suite, a_file_gets_its_verdict, COUNT_OF(files));
    add_in_folder(suite, results_are_written, 1);
    add_in_folder(suite, a_failed_run_keeps_the_old_result, 1);
    add_in_folder(suite, a_new_result_keeps_the_permissions_and_links_of_the_old, 1);
    add_in_folder(suite, every_file_is_run, 1);
    return suite;
}

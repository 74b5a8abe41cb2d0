/* The reader and the writer. */
#include "shell.h"

#include "harness/safetensors.h"

#include <stdlib.h>
#include <sys/stat.h>

static bool read_all(FILE *file, uint64_t size, tensor_set *set) {
    safetensors_index index;
    const bool indexed = index_read(file, size, &index);
    *set = (tensor_set){.metadata = json_incref(index.metadata)};
    const bool ok = indexed && safetensors_read(file, &index, set);
    index_free(&index);
    if (!ok)
        set_free(set);
    return ok;
}

tensor_set load_tensors(const char *path) {
    struct stat about;
    tensor_set set;
    FILE *file = fopen(path, "rb");
    ck_assert(file && stat(path, &about) == 0);
    ck_assert_msg(read_all(file, (uint64_t)about.st_size, &set), "%s", failure());
    (void)fclose(file);
    return set;
}

/* Reads a header, with ' for ", and the bytes 1, 2, 3... as data. */
static bool read_header(const char *header, size_t data_bytes, tensor_set *set) {
    char bytes[1024];
    const uint64_t length = strlen(header);
    memcpy(bytes, &length, sizeof length);
    for (size_t i = 0; i < length + data_bytes; i++)
        bytes[8 + i] = (char)(i >= length         ? i - length + 1
                              : header[i] == '\'' ? '"'
                                                  : (size_t)header[i]);
    FILE *file = fmemopen(bytes, 8 + length + data_bytes, "r");
    const bool ok = read_all(file, 8 + length + data_bytes, set);
    (void)fclose(file);
    return ok;
}

#define TENSOR(name, dtype, shape, offsets)                                                        \
    "'" name "':{'dtype':'" dtype "','shape':" shape ",'data_offsets':" offsets "}"
#define ONE(dtype, shape, offsets) "{" TENSOR("a", dtype, shape, offsets) "}"
#define FIRST TENSOR("a", "U8", "[1]", "[0,1]")
#define SECOND TENSOR("b", "I32", "[1,1]", "[1,5]")

static const char *const spellings[] = {
    "{" FIRST "," SECOND "}",
    "{" SECOND "," FIRST ",'__metadata__':{'k':'\\u00e9\\u0000'}}       ",
    "{'__metadata__':null," TENSOR("empty", "F32", "[0,3]", "[1,1]") "," SECOND "," FIRST "}",
    "{ " FIRST ",\n'b': {'data_offsets': [1, 5], 'shape': [1, 1], 'dtype': 'I32'} }\n",
};

START_TEST(order_and_padding_do_not_matter) {
    tensor_set set;
    ck_assert_msg(read_header(spellings[_i], 5, &set), "%s", failure());
    const moe_tensor b = set_find(&set, "b");
    ck_assert_double_eq(load_value(&b, 0, 0), 0x05040302);
    set_free(&set);
}

/* Each has 4 bytes of data. */
static const char *const bad_headers[][2] = {
    {"", "not an object"},
    {"{" FIRST, "not valid JSON"},
    {"{" FIRST ",}", "a key is not a string"},
    {"{'a' 1}", "':' expected"},
    {"{" FIRST "} x", "something follows its end"},
    {"{'__metadata__':{'k':'','k':''}}", "duplicate metadata 'k'"},
    {"{'__metadata__':null,'__metadata__':{}}", "duplicate __metadata__"},
    {ONE("F128", "[0]", "[0,0]"), "dtype 'F128'"},
    {ONE("F4", "[7]", "[0,4]"), "28 bits do not fill whole bytes"},
    {ONE("F6_E2M3", "[4]", "[0,4]"), "needs 3 bytes"},
    {ONE("F6_E3M2", "[2,4]", "[0,4]"), "needs 6 bytes"},
    {"[]", "not an object"},
    {"{}", "4 bytes follow the last tensor"},
    {"{" FIRST "," FIRST "}", "duplicate"},
    {"{'a':1}", "tensor 'a': expected a dtype"},
    {"{'__metadata__':[]}", "__metadata__ is not an object"},
    {"{'__metadata__':{'k':2}}", "metadata 'k': its value is not a string"},
    {ONE("I16", "[2]", "[0,4]"), "'a' has dtype I16"},
    {ONE("F64", "[1]", "[0,4]"), "needs 8 bytes"},
    {ONE("F32", "[]", "[0,4]"), "0 axes"},
    {ONE("F32", "[1,1,1,1]", "[0,4]"), "4 axes"},
    {ONE("F32", "1", "[0,4]"), "shape is not a list"},
    {ONE("F32", "[-1,-1]", "[0,4]"), "other than a count"},
    {ONE("F32", "[1.0]", "[0,4]"), "other than a count"},
    {ONE("F32", "[4611686018427387905]", "[0,4]"), "too large"},
    {"{" TENSOR("a", "F32", "[4294967296,4294967296,0]", "[0,0]") "," TENSOR("b", "F32", "[1]",
                                                                             "[0,4]") "}",
     "too large"},
    {ONE("F32", "[2]", "[0,4]"), "needs 8 bytes"},
    {ONE("F32", "[1]", "[4,0]"), "needs 4 bytes"},
    {ONE("F32", "[1]", "[-4,0]"), "needs 4 bytes"},
    {ONE("F32", "[1]", "[0,4,8]"), "two data_offsets"},
    {ONE("F32", "[1000000000000]", "[0,4000000000000]"), "truncated: tensor 'a'"},
    {ONE("F16", "[1]", "[2,4]"), "follows a gap"},
    {"{" FIRST "," TENSOR("b", "F32", "[1]", "[0,4]") "}", "'b' overlaps"},
};

START_TEST(a_bad_header_is_refused_by_cause) {
    tensor_set set;
    ck_assert(!read_header(bad_headers[_i][0], 4, &set));
    expect_text(failure(), bad_headers[_i][1]);
    ck_assert_uint_eq(set.count, 0);
}

static void save_example(const char *path) {
    tensor_set set = {0};
    set_note(&set, "k", "v");
    store_value(set_add(&set, "narrow", moe_vector((moe_mem){0}, MOE_BF16, 3)), 2, 0, -2);
    store_value(set_add(&set, "wide", moe_matrix((moe_mem){0}, MOE_I64, 1, 2)), 0, 1, 0x1p40);
    ck_assert_msg(safetensors_save(path, &set), "%s", failure());
    set_free(&set);
}

START_TEST(what_is_saved_is_loaded) {
    save_example("file");
    tensor_set set = load_tensors("file");
    const moe_tensor narrow = set_find(&set, "narrow");
    const moe_tensor wide = set_find(&set, "wide");
    ck_assert_double_eq(load_value(&narrow, 2, 0), -2);
    ck_assert_double_eq(load_value(&wide, 0, 1), 0x1p40);
    ck_assert_str_eq(json_string_value(member(set.metadata, "k")), "v");
    ck_assert_str_eq(set.items[0].name, "wide"); /* first, and so aligned */
    set_free(&set);
    ck_assert_str_eq(shell(0, "ls"), "file\n");
}

START_TEST(doubles_are_read_as_f32) {
    struct {
        uint64_t length;
        char header[56];
        double values[2];
    } bytes = {56, "{\"a\":{\"dtype\":\"F64\",\"shape\":[2],\"data_offsets\":[0,16]}} ", {0.1, -3}};
    tensor_set set;
    FILE *file = fmemopen(&bytes, sizeof bytes, "r");
    ck_assert_msg(read_all(file, sizeof bytes, &set), "%s", failure());
    const moe_tensor a = set_find(&set, "a");
    ck_assert(a.dtype == MOE_F32 && load_value(&a, 0, 0) == 0.1F && load_value(&a, 1, 0) == -3);
    set_free(&set);
    (void)fclose(file);
}

START_TEST(every_truncation_is_refused) {
    char bytes[1024];
    save_example("file");
    FILE *file = fopen("file", "rb");
    ck_assert_ptr_nonnull(file);
    for (size_t size = fread(bytes, 1, sizeof bytes, file); size-- > 0;) {
        tensor_set set;
        ck_assert(fseek(file, 0, SEEK_SET) == 0 && !read_all(file, size, &set));
        expect_text(failure(), "truncated");
    }
    (void)fclose(file);
}

START_TEST(an_oversized_header_is_refused) {
    write_text("text", "version https://git-lfs.github.com/spec/v1\n");
    expect_text(shell(2, "moe run text"), "not a safetensors file");
    (void)shell(0, "printf '\\0\\0\\0\\5\\0\\0\\0\\0' >sparse && truncate -s 100M sparse");
    expect_text(shell(2, "moe run sparse"), "the header is not an object");
    (void)shell(0, "{ printf '\\0\\0\\0\\1\\0\\0\\0\\0{\"a\":['; yes {}, | head -c 16M; } >tree");
    expect_text(shell(2, "moe run tree"), "a value of over 1 MiB");
}

#define TERABYTE(name, dtype) TENSOR(name, dtype, "[1000000000000]", "[4,1000000000004]")
#define ROUTE                                                                                      \
    "'__metadata__':{'format':'moe-case-1','kind':'route','top_k':'1'}," TENSOR("logits", "F32",   \
                                                                                "[1,1]", "[0,4]")

static const struct {
    const char *header;
    const char *says;
} terabytes[] = {
    {"{" TENSOR("b", "F32", "[1]", "[0,4]") "," TERABYTE("w", "U8") "}", "not a case file"},
    {"{" ROUTE "," TERABYTE("w", "U8") "}", "unknown tensor 'w'"},
    {"{" ROUTE "," TERABYTE("bias", "U8") "}", "too large for the host's memory"},
    {"{" ROUTE "," TERABYTE("mask", "BOOL") "}", "unknown tensor 'mask'"},
};

/* Most of the file is a hole. Reading it would exhaust any host. */
START_TEST(a_terabyte_is_not_read) {
    const uint64_t length = strlen(terabytes[_i].header);
    FILE *file = fopen("huge", "wb");
    ck_assert(file && fwrite(&length, sizeof length, 1, file) == 1 && fclose(file) == 0);
    write_text("header", terabytes[_i].header);
    (void)shell(0, "tr \\' \\\" <header >>huge && truncate -s +1000000000004 huge");
    expect_text(shell(2, "moe run huge"), terabytes[_i].says);
    ck_assert_int_eq(remove("huge"), 0);
}

Suite *safetensors_suite(void) {
    Suite *suite = suite_create("safetensors");
    add_in_folder(suite, order_and_padding_do_not_matter, COUNT_OF(spellings));
    add_in_folder(suite, a_bad_header_is_refused_by_cause, COUNT_OF(bad_headers));
    add_in_folder(suite, what_is_saved_is_loaded, 1);
    add_in_folder(suite, doubles_are_read_as_f32, 1);
    add_in_folder(suite, every_truncation_is_refused, 1);
    add_in_folder(suite, an_oversized_header_is_refused, 1);
    add_in_folder(suite, a_terabyte_is_not_read, COUNT_OF(terabytes));
    return suite;
}

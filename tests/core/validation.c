/* A bad call gets a message that names the cause, and runs nothing. */
#include "refusal.h"

static void forbid_step(void *user, const char *operation, const char *kernel) {
    (void)user;
    fail_at(HERE(moe_run), "a bad call enqueued %s on %s", operation, kernel);
}

static moe_status attempt(const moe_op *op) {
    const moe_exec exec = {.workspace = vector(MOE_U8, 1 << 16).mem,
                           .workspace_bytes = 1 << 16,
                           .on_step = forbid_step};
    return moe_run(device, op, &exec);
}

/* Makes one change to a good call. */
#define EXPECT_INVALID(good, change, ...)                                                          \
    do {                                                                                           \
        __typeof__(good) args = good;                                                              \
        change;                                                                                    \
        EXPECT_REFUSAL(attempt(&args.op), MOE_INVALID, __VA_ARGS__);                               \
    } while (0)

/* T = 3, H = 5, I = 7, E = 4, K = 2 */
static moe_layer_args good_layer(void) {
    return (moe_layer_args){OP(LAYER),
                            .routing = {.top_k = 2},
                            .x = FILL(matrix(MOE_BF16, 3, 5), 1),
                            .router = FILL(matrix(MOE_BF16, 4, 5), 1),
                            .params = {.w1 = FILL(matrices(MOE_BF16, 4, 14, 5), 1),
                                       .w2 = FILL(matrices(MOE_BF16, 4, 5, 7), 1)},
                            .out = matrix(MOE_BF16, 3, 5)};
}

START_TEST(bad_tensors_are_named) {
    moe_layer_args good = good_layer();
    run_best(&good.op);
    EXPECT_INVALID(good, args.router = (moe_tensor){0}, "layer: ", "router", "absent");
    EXPECT_INVALID(good, args.x.dtype = MOE_I32, "x", "i32", "f32, f16 or bf16");
    EXPECT_INVALID(good, args.x.dtype = 99, "x", "dtype");
    EXPECT_INVALID(good, args.x.dtype = MOE_NONE, "x", "no dtype");
    EXPECT_INVALID(good, args.params.w2.dtype = MOE_F16, "params.w2", "f16", "bf16");
    EXPECT_INVALID(good, args.bias = vector(MOE_BF16, 4), "bias", "bf16", "f32");
    EXPECT_INVALID(good, args.x.rank = 7, "x", "rank 7", "[T,H]");
    EXPECT_INVALID(good, args.x.rank = -1, "x", "rank -1");
    EXPECT_INVALID(good, args.out.shape[1] = 4, "out", "H = 4", "H = 5");
    EXPECT_INVALID(good, args.x.shape[0] = -1, "x", "T = -1");
    EXPECT_INVALID(good, args.x.shape[0] = INT64_C(1) << 31, "x", "2147483647");
    EXPECT_INVALID(good, args.router.shape[0] = MOE_MAX_EXPERTS + 1, "router", "65536");
    EXPECT_INVALID(good, args.router.shape[0] = 3, "router", "expert_map");
    EXPECT_INVALID(good, args.params.w1.shape[1] = 7, "params.w1", "W = 7", "14");
    EXPECT_INVALID(good, args.h = matrix(MOE_BF16, 5, 14), "h", "R = 5");
    EXPECT_INVALID(good, args.x.stride[1] = 2, "x", "strides [5,2]");
    EXPECT_INVALID(good, args.x.stride[0] = -5, "x", "strides [-5,1]");
    EXPECT_INVALID(good, args.x.stride[0] = INT64_MAX, "x", "memory");
    EXPECT_INVALID(good, args.out.stride[0] = 4, "out", "overlap");
    EXPECT_INVALID(good, args.params.w1.stride[2] = 2, "params.w1", "stride of 1");
    EXPECT_INVALID(good, args.ids = narrowed(matrix(MOE_I32, 3, 4), 2), "ids", "contiguous");
    EXPECT_INVALID(good, args.out.mem.handle = NULL, "out", "null");
    EXPECT_INVALID(good, args.x.mem.offset++, "x", "aligned");
}
END_TEST

START_TEST(bad_options_are_named) {
    moe_layer_args good = good_layer();
    EXPECT_INVALID(good, args.routing.top_k = 0, "top_k is 0");
    EXPECT_INVALID(good, args.routing.top_k = 5, "top_k is 5", "1 to 4");
    EXPECT_INVALID(good, args.routing.score = 3, "score is 3");
    EXPECT_INVALID(good, args.routing.scale = NAN, "scale");
    EXPECT_INVALID(good, args.routing.groups = 3, "groups is 3", "E = 4");
    EXPECT_INVALID(good, args.routing.keep_groups = 2, "keep_groups is 2");
    EXPECT_INVALID(good, (args.routing.groups = 4, args.routing.keep_groups = 1), "top_k is 2");
    EXPECT_INVALID(good, args.routing.group_score = 2, "group_score is 2");
    EXPECT_INVALID(good, args.routing.replay = 1, "replay", "ids");
    EXPECT_INVALID(good, args.activation.function = -1, "function is -1");
    EXPECT_INVALID(good, args.activation.gate_layout = 3, "gate_layout is 3");
    EXPECT_INVALID(good, args.activation.limit = -1, "limit is -1");
    EXPECT_INVALID(good, args.activation.limit = NAN, "limit");
    EXPECT_INVALID(good, (args.activation.function = MOE_GELU, args.activation.alpha = 2), "alpha");
    EXPECT_INVALID(good, (args.activation.gate_layout = MOE_GATE_NONE, args.activation.beta = 1),
                   "beta", "gate");
}
END_TEST

START_TEST(bad_plans_are_named) {
    moe_plan_args good = {OP(PLAN), .ids = FILL(matrix(MOE_I32, 3, 2), 0)};
    good.maps = new_maps(good.ids, 3, 4, 6);
    run_best(&good.op);
    EXPECT_INVALID(good, args.align = 8, "plan: ", "R = 6", "34 rows");
    EXPECT_INVALID(good, args.capacity = 2, "R = 6", "8 rows");
    EXPECT_INVALID(good, args.capacity = INT32_MAX, "2^31");
    EXPECT_INVALID(good, args.align = -1, "align is -1");
    EXPECT_INVALID(good, (args.align = 2, args.capacity = 1), "align and capacity");
    EXPECT_INVALID(good, args.tokens = vector(MOE_I32, 6), "tokens");
    EXPECT_INVALID(good, args.maps.offsets.dtype = MOE_I64, "maps.offsets", "i64", "i32");
    EXPECT_INVALID(good, args.maps.offsets.shape[0] = 4, "maps.offsets", "L+1");
}
END_TEST

START_TEST(bad_products_are_named) {
    moe_matmul_args good = {OP(MATMUL), .x = matrix(MOE_F16, 3, 5),
                            .offsets = VECTOR(MOE_I32, 0, 1, 3), .w = matrices(MOE_F16, 2, 7, 5),
                            .out = matrix(MOE_F32, 3, 7)};
    run_best(&good.op);
    EXPECT_INVALID(good, args.offsets = (moe_tensor){0}, "matmul: ", "2 experts", "offsets");
    EXPECT_INVALID(good, args.x.shape[0] = 2, "without an index");
    EXPECT_INVALID(good, args.w = moe_transposed(args.w), "w has shape [2,5,7]");
    EXPECT_INVALID(good, args.out.dtype = MOE_BF16, "out", "f16", "or f32");
}
END_TEST

START_TEST(a_workspace_one_byte_short_is_refused) {
    const moe_layer_args args = good_layer();
    moe_exec exec = exec_for(&args.op, NULL);
    exec.on_step = forbid_step;
    exec.workspace_bytes--;
    EXPECT_REFUSAL(moe_layer(device, &args, &exec), MOE_OUT_OF_MEMORY, "layer: ", "workspace");
    EXPECT_REFUSAL(moe_layer(device, &args, NULL), MOE_OUT_OF_MEMORY, "workspace has 0 bytes");
    exec.workspace_bytes++;
    exec.workspace.handle = NULL;
    EXPECT_REFUSAL(moe_layer(device, &args, &exec), MOE_INVALID, "workspace is null");
}
END_TEST

START_TEST(a_workspace_needs_no_alignment) {
    misalign_tensors();
    const moe_layer_args args = good_layer();
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROUNDED(args.out, 0.5 * 7 * 25 / (1 + exp(-5)));
}
END_TEST

START_TEST(a_query_needs_no_memory) {
    moe_layer_args args = good_layer();
    const uint64_t bytes = exec_for(&args.op, NULL).workspace_bytes;
    args.x.mem = args.router.mem = args.params.w1.mem = args.out.mem = moe_pointer(NULL);
    ck_assert_uint_eq(exec_for(&args.op, NULL).workspace_bytes, bytes);
}
END_TEST

START_TEST(a_gradient_borrows_dw1_only_if_it_is_aligned_and_overwritten) {
    enum { ROWS = 16, SIZE = 8, SCALED_A_BYTES = ROWS * SIZE * 2 };
    const moe_params params = {.w1 = matrices(MOE_BF16, 1, 2 * (int64_t)SIZE, SIZE),
                               .w2 = matrices(MOE_BF16, 1, SIZE, SIZE)};
    moe_experts_grad_args args = {OP(EXPERTS_GRAD),
                                  .x = matrix(MOE_BF16, ROWS, SIZE),
                                  .params = params,
                                  .maps.offsets = vector(MOE_I32, 2),
                                  .h = matrix(MOE_BF16, ROWS, params.w1.shape[1]),
                                  .dout = matrix(MOE_BF16, ROWS, SIZE),
                                  .dparams = params};
    const uint64_t unaided = exec_for(&args.op, NULL).workspace_bytes + SCALED_A_BYTES;
    args.accumulate = 1;
    ck_assert_uint_eq(exec_for(&args.op, NULL).workspace_bytes, unaided);
    args.accumulate = 0;
    args.dparams.w1.mem.offset += 2;
    ck_assert_uint_eq(exec_for(&args.op, NULL).workspace_bytes, unaided);
}
END_TEST

START_TEST(an_unknown_kernel_is_refused_with_the_known_ones) {
    const moe_act_args args = {.h = matrix(MOE_F32, 1, 2), .a = matrix(MOE_F32, 1, 1)};
    const moe_exec exec = {.kernel = "refer"};
    EXPECT_REFUSAL(moe_act(device, &args, &exec), MOE_INVALID, "\"refer\"", "reference");
}
END_TEST

START_TEST(a_newer_struct_works_until_it_uses_a_new_option) {
    struct {
        moe_act_args args;
        int64_t option;
    } newer = {{{sizeof newer, MOE_OP_ACT}, .h = matrix(MOE_F32, 1, 2), .a = matrix(MOE_F32, 1, 1)},
               0};
    REQUIRE_OK(moe_run(device, &newer.args.op, NULL));
    newer.option = 1;
    EXPECT_REFUSAL(attempt(&newer.args.op), MOE_UNSUPPORTED, "act: ", "newer");
    EXPECT_INVALID(newer.args, args.op.size = 8, "op.size is 8");
    EXPECT_INVALID(newer.args, args.op.code = 0, "op.code is 0");
    EXPECT_INVALID(newer.args, args.op.code = MOE_OP_COUNT, "op.code");
}
END_TEST

START_TEST(a_finished_sort_has_one_layout) {
    moe_plan_sorted_args good = {{sizeof good, MOE_OP_PLAN_SORTED},
                                 .capacity = 2,
                                 .order = vector(MOE_I32, 4),
                                 .ends = vector(MOE_I32, 2),
                                 .row_of_slot = matrix(MOE_I32, 2, 2)};
    EXPECT_INVALID(good, args.capacity = 0, "either row_ends or a capacity");
    EXPECT_INVALID(good, args.row_ends = args.ends, "either row_ends or a capacity");
    EXPECT_INVALID(good, args.capacity = INT32_MAX, "more than 2^31 - 1 rows");
}
END_TEST

START_TEST(only_a_renormalized_softmax_does_without_logits) {
    moe_route_grad_args good = {
        {sizeof good, MOE_OP_ROUTE_GRAD}, .routing = {.top_k = 2, .renormalize = 1},
        .ids = matrix(MOE_I32, 1, 2),     .dweights = matrix(MOE_F32, 1, 2),
        .dlogits = matrix(MOE_F32, 1, 4), .weights = matrix(MOE_F32, 1, 2)};
    EXPECT_INVALID(good, args.routing.renormalize = 0, "logits is required");
    EXPECT_INVALID(good, args.routing.score = MOE_SIGMOID, "logits is required");
    EXPECT_INVALID(good, args.weights = (moe_tensor){0}, "logits or weights");
}
END_TEST

START_TEST(null_arguments_and_impossible_sizes_are_refused) {
    const moe_layer_args args = good_layer();
    moe_mem mem;
    EXPECT_REFUSAL(moe_run(NULL, &args.op, NULL), MOE_INVALID, "device is null");
    EXPECT_REFUSAL(moe_run(device, NULL, NULL), MOE_INVALID, "op is null");
    EXPECT_REFUSAL(moe_query(device, &args.op, NULL, NULL), MOE_INVALID, "choice is null");
    EXPECT_REFUSAL(moe_sync(NULL, NULL), MOE_INVALID, "device is null");
    EXPECT_REFUSAL(moe_upload(device, NULL, args.x.mem, NULL, 2), MOE_INVALID, "from is null");
    EXPECT_REFUSAL(moe_alloc(device, UINT64_C(1) << 62, &mem), MOE_OUT_OF_MEMORY,
                   "4611686018427387904 bytes");
}
END_TEST

Suite *validation_suite(void) {
    Suite *suite = suite_create("validation");
    add_test(suite, bad_tensors_are_named);
    add_test(suite, bad_options_are_named);
    add_test(suite, bad_plans_are_named);
    add_test(suite, bad_products_are_named);
    add_test(suite, a_workspace_one_byte_short_is_refused);
    add_test(suite, a_workspace_needs_no_alignment);
    add_test(suite, a_query_needs_no_memory);
    add_test(suite, a_gradient_borrows_dw1_only_if_it_is_aligned_and_overwritten);
    add_test(suite, an_unknown_kernel_is_refused_with_the_known_ones);
    add_test(suite, a_newer_struct_works_until_it_uses_a_new_option);
    add_test(suite, a_finished_sort_has_one_layout);
    add_test(suite, only_a_renormalized_softmax_does_without_logits);
    add_test(suite, null_arguments_and_impossible_sizes_are_refused);
    return suite;
}

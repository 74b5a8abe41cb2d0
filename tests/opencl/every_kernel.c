/* Reaches every OpenCL kernel with calls small enough for a simulator. Tensors are made and
 * answered on the cpu backend, and each call is repeated on opencl in buffers with no byte to
 * spare, so that Oclgrind sees any stray access. */
#include "suite.h"

#include <stdio.h>
#include <stdlib.h>

static moe_device *opencl;

static moe_tensor *operand_in(moe_any_args *args, const moe_operand *operand) {
    return (moe_tensor *)((char *)args + operand->offset);
}

static size_t bytes_spanned(moe_tensor tensor) {
    return byte_offset(tensor, moe_elements(&tensor) - 1) - byte_offset(tensor, 0) +
           moe_dtype_bytes(tensor.dtype);
}

static unsigned char *host_copy(moe_tensor tensor) {
    return buffer_of(tensor).host + byte_offset(tensor, 0);
}

static void expect_same(const char *name, moe_tensor tensor, moe_mem on_opencl) {
    const double *want = values_of(tensor);
    const int64_t count = moe_elements(&tensor);
    REQUIRE_OK(moe_download(opencl, NULL, host_copy(tensor), on_opencl, bytes_spanned(tensor)));
    const double tolerance = tensor.dtype >= MOE_I32 ? 0 : 4 * rounding_error(tensor.dtype);
    expect_near((place){__FILE__, __LINE__, name}, values_of(tensor), want, count, count,
                tolerance);
}

static void compare(moe_any_args args) {
    const moe_signature *signature = moe_signature_of(args.op.code);
    moe_any_args twin = args;
    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_tensor tensor = *operand_in(&args, &signature->operands[i]);
        moe_mem *mem = &operand_in(&twin, &signature->operands[i])->mem;
        if (moe_present(&tensor)) {
            REQUIRE_OK(moe_alloc(opencl, bytes_spanned(tensor), mem));
            REQUIRE_OK(moe_upload(opencl, NULL, *mem, host_copy(tensor), bytes_spanned(tensor)));
        }
    }
    moe_choice choice;
    REQUIRE_OK(moe_query(opencl, &twin.op, NULL, &choice));
    moe_exec exec = {.workspace_bytes = choice.workspace_bytes};
    REQUIRE_OK(moe_alloc(opencl, exec.workspace_bytes, &exec.workspace));
    REQUIRE_OK(moe_run(opencl, &twin.op, &exec));
    REQUIRE_OK(moe_sync(opencl, NULL));
    moe_free(opencl, exec.workspace);

    run_best(&args.op);
    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_operand *operand = &signature->operands[i];
        const moe_tensor *tensor = operand_in(&twin, operand);
        if (moe_present(tensor) && moe_operand_written(&args.op, operand))
            expect_same(operand->name, *operand_in(&args, operand), tensor->mem);
        moe_free(opencl, tensor->mem);
    }
}

static moe_tensor random_matrix(int32_t dtype, int64_t rows, int64_t columns) {
    return randomize(matrix(dtype, rows, columns), 1);
}

START_TEST(routing_and_its_gradient) {
    const moe_route_args route = {OP(ROUTE),
                                  .routing = {.top_k = 3,
                                              .renormalize = 1,
                                              .groups = 7,
                                              .keep_groups = 2,
                                              .group_score = MOE_GROUP_TOP2},
                                  .logits = random_matrix(MOE_BF16, 2, 70),
                                  .bias = randomize(vector(MOE_F32, 70), 0.01),
                                  .ids = matrix(MOE_I64, 2, 3),
                                  .weights = matrix(MOE_F32, 2, 3)};
    compare((moe_any_args){.route = route});
    compare((moe_any_args){.route_grad = {OP(ROUTE_GRAD), route.routing, route.logits, route.ids,
                                          .dweights = random_matrix(MOE_F32, 2, 3),
                                          .dlogits = like(route.logits, MOE_F16)}});
}

START_TEST(ids_that_repeat_across_windows) {
    compare((moe_any_args){.route_grad = {OP(ROUTE_GRAD),
                                          {.top_k = 35},
                                          random_matrix(MOE_F32, 3, 36),
                                          randomize_ints(matrix(MOE_I32, 3, 35), -1, 5),
                                          .dweights = random_matrix(MOE_F32, 3, 35),
                                          .dlogits = matrix(MOE_F32, 3, 36)}});
}

/* Keys of two digits, and a scan of several parts. */
START_TEST(a_plan_of_many_experts) {
    enum { EXPERTS = 2100 };
    const moe_tensor ids = randomize_ints(matrix(MOE_I32, 40, 2), -1, EXPERTS);
    compare((moe_any_args){
        .plan = {OP(PLAN), .align = 2, .ids = ids,
                 .maps = new_maps(ids, 40, EXPERTS, moe_plan_rows(80, EXPERTS, 2, 0))}});
}

START_TEST(plans) {
    const moe_tensor ids = randomize_ints(matrix(MOE_I32, 135, 2), -1, 3);
    compare((moe_any_args){.plan = {OP(PLAN), .align = 4, .ids = ids,
                                    .maps = new_maps(ids, 135, 3, moe_plan_rows(270, 3, 4, 0))}});
    compare((moe_any_args){.plan_chunks = {OP(PLAN_CHUNKS), VECTOR(MOE_I32, 40, 0, 27),
                                           VECTOR(MOE_I64, 2, 0, 1), vector(MOE_I32, 70),
                                           vector(MOE_I32, 70)}});
    compare((moe_any_args){
        .plan_sorted = {OP(PLAN_SORTED), 2, VECTOR(MOE_I32, 2, 3, 0, 1), VECTOR(MOE_I32, 1, 4),
                        .row_of_slot = matrix(MOE_I32, 2, 2), .token_of_row = vector(MOE_I32, 4)}});
}

START_TEST(ragged_rows_there_and_back) {
    const moe_tensor ids = VECTOR(MOE_I32, 1, 0, -1, 1, 0, 1, 1);
    const moe_maps maps = new_maps(ids, 3, 2, 7);
    compare((moe_any_args){.plan = {OP(PLAN), .ids = ids,
                                    .tokens = VECTOR(MOE_I32, 0, 0, 0, 0, 0, 2, 2), .maps = maps}});

    const moe_tensor x = random_matrix(MOE_BF16, 3, 523);
    const moe_tensor rows = matrix(MOE_BF16, 7, 523);
    const moe_tensor weights = randomize(vector(MOE_F32, 7), 1);
    compare((moe_any_args){.gather = {OP(GATHER), randomize_ints(matrix(MOE_U8, 3, 5), 0, 99),
                                      maps.token_of_row, .out = matrix(MOE_U8, 7, 5)}});
    compare(
        (moe_any_args){.gather = {OP(GATHER), x, maps.token_of_row, .out = like(rows, MOE_BF16)}});
    compare((moe_any_args){.gather = {OP(GATHER), x, maps.token_of_row, weights, maps.slot_of_row,
                                      maps.row_of_slot, maps.slot_offsets, .out = rows}});
    compare((moe_any_args){.combine = {OP(COMBINE), rows, maps.row_of_slot, maps.slot_offsets,
                                       weights, x, .out = like(x, MOE_BF16)}});
    compare((moe_any_args){.combine_wgrad = {OP(COMBINE_WGRAD), rows, maps.row_of_slot,
                                             maps.slot_offsets, x, like(weights, MOE_F32)}});
}

START_TEST(activation_and_its_gradient) {
    const moe_activation activation = {
        .function = MOE_GELU, .gate_layout = _i, .limit = _i == MOE_GATE_NONE ? 0 : 1};
    const moe_tensor h = random_matrix(MOE_F16, 2, _i == MOE_GATE_NONE ? 19 : 38);
    const moe_tensor offsets = VECTOR(MOE_I32, 0, 1, 2);
    const moe_tensor a = matrix(MOE_F16, 2, 19);
    compare((moe_any_args){.act = {OP(ACT), activation, h, offsets, a}});
    compare(
        (moe_any_args){.act_grad = {OP(ACT_GRAD), activation, h, a, VECTOR(MOE_F32, 2, 3), offsets,
                                    like(h, MOE_F16), like(a, MOE_F16), vector(MOE_F32, 2)}});
}

/* Both depths take three steps of the tiled main loop, so a pair of panels is used twice. */
START_TEST(products) {
    enum { TOKENS = 5, ROWS = 36, IN = 35, OUT = 11 };
    const int32_t dtype = _i ? MOE_BF16 : MOE_F32;
    const moe_tensor w = randomize(
        _i ? moe_transposed(matrices(dtype, 1, IN, OUT)) : matrices(dtype, 1, OUT, IN), 1);
    const moe_matmul_args product = {OP(MATMUL),
                                     .x = random_matrix(dtype, TOKENS, IN),
                                     .index = randomize_ints(vector(MOE_I32, ROWS), -1, TOKENS - 1),
                                     .offsets = VECTOR(MOE_I32, _i, ROWS),
                                     .w = w,
                                     .bias = random_matrix(dtype, 1, OUT),
                                     .out = matrix(dtype, ROWS, OUT)};
    compare((moe_any_args){.matmul = product});
    compare((moe_any_args){.matmul_wgrad = {OP(MATMUL_WGRAD), .accumulate = 1, .g = product.out,
                                            .x = product.x, .x_index = product.index,
                                            .offsets = product.offsets, .dw = w,
                                            .dbias = product.bias}});
}

/* Long sums with small outputs are cut into parts. The first also has few enough rows for skinny.
 */
START_TEST(sums_in_parts) {
    enum { LONG = 515 };
    const moe_tensor x = random_matrix(MOE_BF16, 3, LONG);
    const moe_tensor w =
        _i ? moe_transposed(random_matrix(MOE_BF16, LONG, 5)) : random_matrix(MOE_BF16, 5, LONG);
    compare((moe_any_args){.matmul = {OP(MATMUL), .x = x, .w = w, .out = matrix(MOE_BF16, 3, 5)}});
    compare((moe_any_args){.matmul_wgrad = {OP(MATMUL_WGRAD), .accumulate = _i,
                                            .g = random_matrix(MOE_BF16, LONG, 3),
                                            .dbias = randomize(vector(MOE_BF16, 3), 1)}});
}

int main(void) {
    setenv("MOE_BACKEND", "cpu", 1);
    if (moe_open("opencl", NULL, &opencl) != MOE_OK) {
        fprintf(stderr, "%s\n", moe_last_error());
        return EXIT_FAILURE;
    }
    printf("Comparing opencl on %s\n", moe_describe(opencl).name);
    Suite *suite = suite_create("every kernel");
    add_test(suite, routing_and_its_gradient);
    add_test(suite, ids_that_repeat_across_windows);
    add_test(suite, a_plan_of_many_experts);
    add_test(suite, plans);
    add_test(suite, ragged_rows_there_and_back);
    add_loop(suite, activation_and_its_gradient, MOE_GATE_NONE + 1);
    add_loop(suite, products, 2);
    add_loop(suite, sums_in_parts, 2);
    const int status = run_suites((Suite *const[]){suite, NULL});
    moe_close(opencl);
    return status;
}

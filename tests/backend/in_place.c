/* Gradients that take the memory of h, or borrow that of an output, give the same bits. */
#include "training.h"

#include <string.h>

enum { GATE_LAYOUTS = MOE_GATE_NONE + 1, HIDDEN = 64, EXPERTS = 3 };

static moe_tensor copy_of(moe_tensor tensor) {
    return fill(like(tensor, tensor.dtype), values_of(tensor), moe_elements(&tensor));
}

static void expect_same_bits(place where, moe_tensor got, moe_tensor want) {
    const unsigned char *ours = buffer_of(got).host;
    const unsigned char *theirs = buffer_of(want).host;
    for (int64_t at = 0; at < moe_elements(&want); at++)
        if (memcmp(ours + byte_offset(got, at), theirs + byte_offset(want, at),
                   moe_dtype_bytes(want.dtype)) != 0)
            fail_at(where, "element %d is %g, expected %g", (int)at, get(got, at), get(want, at));
}
#define EXPECT_SAME_BITS(got, want) expect_same_bits(HERE(got), got, want)

/* Runs another call beside the one that next_kernel has just run, on the same kernels. */
static void run_beside(const moe_op *op) {
    const moe_exec exec = exec_for(op, current_pin());
    upload_operands(op);
    REQUIRE_OK(moe_run(device, op, &exec));
    REQUIRE_OK(moe_sync(device, NULL));
}

#define EXPECT_AS_BESIDE(got, want) (download(want), EXPECT_SAME_BITS(got, want))

/* ---- dh in h ---- */

/* Each spans several tiles of every kernel, and ends inside one. */
static const form wide_forms[] = {{MOE_F32, 301}, {MOE_BF16, 584}, {MOE_F16, 264}, {MOE_BF16, 139}};

static moe_act_grad_args draw_act_grad(int i, int64_t rows) {
    const form shape = wide_forms[i / GATE_LAYOUTS];
    const int32_t layout = i % GATE_LAYOUTS;
    const int64_t h_width = layout == MOE_GATE_NONE ? shape.width : 2 * shape.width;
    return (moe_act_grad_args){OP(ACT_GRAD),
                               .activation = {.gate_layout = layout},
                               .h = randomize(matrix(shape.dtype, rows, h_width), 1),
                               .da = randomize(matrix(shape.dtype, rows, shape.width), 1),
                               .scale = randomize(vector(MOE_F32, rows), 1),
                               .dh = matrix(shape.dtype, rows, h_width),
                               .scaled_a = matrix(shape.dtype, rows, shape.width),
                               .dscale = vector(MOE_F32, rows)};
}

/* Takes the arguments of act_grad or matmul_act_grad. */
#define EXPECT_SAME_IN_PLACE(apart)                                                                \
    do {                                                                                           \
        __typeof__(apart) args = apart;                                                            \
        args.dh = args.h = copy_of(args.h);                                                        \
        args.scaled_a = like(args.scaled_a, args.h.dtype);                                         \
        args.dscale = like(args.dscale, MOE_F32);                                                  \
        while (next_kernel(&args.op, MOE_OK)) {                                                    \
            run_beside(&(apart).op);                                                               \
            EXPECT_AS_BESIDE(args.dh, (apart).dh);                                                 \
            EXPECT_AS_BESIDE(args.scaled_a, (apart).scaled_a);                                     \
            EXPECT_AS_BESIDE(args.dscale, (apart).dscale);                                         \
        }                                                                                          \
    } while (0)

START_TEST(act_grad_runs_in_place) {
    moe_act_grad_args apart = draw_act_grad(_i, 19);
    EXPECT_SAME_IN_PLACE(apart);
}
END_TEST

START_TEST(matmul_act_grad_runs_in_place) {
    enum { ROWS = 140 };
    const moe_act_grad_args rest = draw_act_grad(_i, ROWS);
    const int32_t dtype = rest.h.dtype;
    moe_matmul_act_grad_args apart = {
        OP(MATMUL_ACT_GRAD),
        .activation = rest.activation,
        .g = randomize(matrix(dtype, ROWS, HIDDEN), 1),
        .offsets = VECTOR(MOE_I32, 0, 5, 5, ROWS),
        .w = randomize(moe_transposed(matrices(dtype, EXPERTS, HIDDEN, rest.da.shape[1])), 0.1),
        .h = rest.h,
        .scale = rest.scale,
        .dh = rest.dh,
        .scaled_a = rest.scaled_a,
        .dscale = rest.dscale};
    EXPECT_SAME_IN_PLACE(apart);
}
END_TEST

/* ---- overwrite_h ---- */

/* A layer that has run forward. Its scaled_a is as large as x, and smaller than w1. */
static moe_layer_args trained_layer(int32_t dtype) {
    enum { TOKENS = 24, WIDTH = HIDDEN / 2 };
    moe_layer_args args = {
        OP(LAYER),
        .routing = {.top_k = 2},
        .x = randomize(matrix(dtype, TOKENS, HIDDEN), 1),
        .router = randomize(matrix(dtype, EXPERTS, HIDDEN), 0.1),
        .params = {.w1 = randomize(matrices(dtype, EXPERTS, HIDDEN, HIDDEN), 0.1),
                   .b1 = randomize(matrix(dtype, EXPERTS, HIDDEN), 1),
                   .w2 = randomize(matrices(dtype, EXPERTS, HIDDEN, WIDTH), 0.1)},
        .out = matrix(dtype, TOKENS, HIDDEN)};
    keep_for_backward(&args);
    run_best(&args.op);
    return args;
}

static moe_experts_grad_args experts_backward_of(const moe_layer_args *layer) {
    const moe_experts_args forward = {.x = layer->x,
                                      .weights = layer->weights,
                                      .params = layer->params,
                                      .maps = layer->maps,
                                      .h = layer->h};
    return experts_backward(&forward, layer->out, layer->x.dtype);
}

static void expect_params_as_beside(const moe_params *got, const moe_params *want) {
    EXPECT_AS_BESIDE(got->w1, want->w1);
    EXPECT_AS_BESIDE(got->b1, want->b1);
    EXPECT_AS_BESIDE(got->w2, want->w2);
}

static int64_t workspace_of(const moe_op *op) {
    return (int64_t)exec_for(op, NULL).workspace_bytes;
}

static int64_t bytes_of(moe_tensor tensor) {
    return moe_elements(&tensor) * moe_dtype_bytes(tensor.dtype);
}

/* Takes two like calls of experts_grad or layer_grad, and the gradient that only that one has. */
#define EXPECT_SAME_OVERWRITING(args, keeping, own)                                                \
    do {                                                                                           \
        (args).h = copy_of((args).h);                                                              \
        (args).overwrite_h = 1;                                                                    \
        ck_assert_int_eq(workspace_of(&(args).op),                                                 \
                         workspace_of(&(keeping).op) - bytes_of((args).h));                        \
        while (next_kernel(&(args).op, MOE_OK)) {                                                  \
            run_beside(&(keeping).op);                                                             \
            EXPECT_AS_BESIDE((args).dx, (keeping).dx);                                             \
            EXPECT_AS_BESIDE((args).own, (keeping).own);                                           \
            expect_params_as_beside(&(args).dparams, &(keeping).dparams);                          \
        }                                                                                          \
        (args).h.stride[0] = 0;                                                                    \
        ck_assert_int_eq(moe_run(device, &(args).op, NULL), MOE_INVALID);                          \
        ck_assert_ptr_nonnull(strstr(moe_last_error(), "h has strides [0,1]"));                    \
    } while (0)

START_TEST(experts_grad_may_overwrite_h) {
    const moe_layer_args layer = trained_layer(forms[_i].dtype);
    const moe_experts_grad_args keeping = experts_backward_of(&layer);
    moe_experts_grad_args args = experts_backward_of(&layer);
    EXPECT_SAME_OVERWRITING(args, keeping, dweights);
}
END_TEST

START_TEST(layer_grad_may_overwrite_h) {
    const moe_layer_args layer = trained_layer(forms[_i].dtype);
    const moe_layer_grad_args keeping = layer_backward(&layer, layer.out, MOE_F32);
    moe_layer_grad_args args = layer_backward(&layer, layer.out, MOE_F32);
    EXPECT_SAME_OVERWRITING(args, keeping, drouter);
}
END_TEST

/* ---- scaled_a in an output ---- */

/* With gaps in dw1 and dx, scaled_a must lie in the workspace; with none in dx, it lies there. */
START_TEST(only_an_output_without_gaps_is_borrowed) {
    const moe_layer_args layer = trained_layer(MOE_BF16);
    const moe_experts_grad_args dense = experts_backward_of(&layer);
    moe_experts_grad_args args = experts_backward_of(&layer);
    args.dparams.w1 = narrowed(matrices(MOE_BF16, EXPERTS, HIDDEN, HIDDEN + 8), HIDDEN);
    if (_i)
        args.dx = narrowed(matrix(MOE_BF16, args.x.shape[0], HIDDEN + 8), HIDDEN);
    while (next_kernel(&args.op, MOE_OK)) {
        run_beside(&dense.op);
        EXPECT_AS_BESIDE(args.dx, dense.dx);
        expect_params_as_beside(&args.dparams, &dense.dparams);
    }
}
END_TEST

Suite *in_place_suite(void) {
    Suite *suite = suite_create("in_place");
    add_loop(suite, act_grad_runs_in_place, COUNT(wide_forms) * GATE_LAYOUTS);
    add_loop(suite, matmul_act_grad_runs_in_place, COUNT(wide_forms) * GATE_LAYOUTS);
    add_loop(suite, experts_grad_may_overwrite_h, COUNT(forms));
    add_loop(suite, layer_grad_may_overwrite_h, COUNT(forms));
    add_loop(suite, only_an_output_without_gaps_is_borrowed, 2);
    return suite;
}

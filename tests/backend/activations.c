/* act and act_grad, alone and fused with a product. */
#include "suite.h"

typedef struct sample {
    moe_activation activation;
    double gate, up;
    double value, by_gate, by_up;
} sample;

static const sample samples[] = {
    {{.function = MOE_SILU}, -0.5, 2, -0.37754067, 0.52007763, -0.18877033},
    {{.alpha = 1.75F}, -0.5, 2, -0.29421497, 0.22503803, -0.14710749},
    {{.beta = 1}, -0.5, 2, -0.566311, 0.78011644, -0.18877033},
    {{.limit = 10}, 20, 30, 99.99546, 0, 0},
    {{.limit = 10}, 10, -10, -99.99546, -10.004086, 9.999546},
    {{.limit = 10, .beta = 1}, 1, -30, -6.5795272, -8.3490346, 0},
    {{.limit = 2}, -3, 1, -0.14227762, -0.088104106, -0.14227762},
    {{.function = MOE_GELU}, -1.5, 2, -0.2004216, -0.25493838, -0.1002108},
    {{.function = MOE_GELU_TANH}, -1.5, 2, -0.20085685, -0.25542159, -0.10042842},
    {{.function = MOE_RELU}, 3, 2, 6, 2, 3},
    {{.function = MOE_RELU}, 0, 2, 0, 0, 0},
    {{.function = MOE_RELU2}, 3, 2, 18, 12, 9},
    {{.function = MOE_RELU2, .gate_layout = MOE_GATE_NONE}, 3, 0, 9, 6, 0},
    {{.function = MOE_RELU2, .gate_layout = MOE_GATE_NONE}, -3, 0, 0, 0, 0},
    {{.gate_layout = MOE_GATE_NONE}, 1, 0, 0.73105858, 0.92767051, 0},
};

typedef struct setting {
    sample sample;
    int32_t dtype;
    int64_t width, h_width;
} setting;

enum { LAYOUTS = 2, SETTINGS = COUNT(samples) * COUNT(forms) * LAYOUTS };

static setting setting_of(int i) {
    const form shape = forms[i / LAYOUTS % COUNT(forms)];
    setting s = {samples[i / LAYOUTS / COUNT(forms)], shape.dtype, shape.width, shape.width};
    if (s.sample.activation.gate_layout != MOE_GATE_NONE) {
        s.sample.activation.gate_layout = i % LAYOUTS;
        s.h_width *= 2;
    }
    return s;
}

/* A row of h or dh. */
static double *laid_out(const setting *s, double gate, double up) {
    const bool interleaved = s->sample.activation.gate_layout == MOE_GATE_INTERLEAVED;
    double *row = temporary(s->h_width * sizeof *row);
    for (int64_t i = 0; i < s->h_width; i++)
        row[i] = (interleaved ? i % 2 == 0 : i < s->width) ? gate : up;
    return row;
}

static moe_tensor h_of(const setting *s) {
    return fill(matrix(s->dtype, 1, s->h_width), laid_out(s, s->sample.gate, s->sample.up),
                s->h_width);
}

START_TEST(activations_have_these_values) {
    const setting s = setting_of(_i);
    moe_act_args args = {OP(ACT), .activation = s.sample.activation, .h = h_of(&s),
                         .a = matrix(s.dtype, 1, s.width)};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROUNDED(args.a, s.sample.value);

    /* The bias alone makes h. */
    moe_matmul_act_args fused = {OP(MATMUL_ACT),
                                 .activation = args.activation,
                                 .x = FILL(matrix(s.dtype, 1, 8), 0),
                                 .offsets = VECTOR(MOE_I32, 0, 1),
                                 .w = FILL(matrices(s.dtype, 1, s.h_width, 8), 1),
                                 .bias = args.h,
                                 .a = like(args.a, s.dtype)};
    while (next_kernel(&fused.op, MOE_OK))
        EXPECT_ROUNDED(fused.a, s.sample.value);
}
END_TEST

/* With da = 1/4 and a scale of 1/2. */
static void expect_gradients(const setting *s, moe_tensor dh, moe_tensor scaled_a,
                             moe_tensor dscale) {
    const double tolerance = rounding_error(s->dtype);
    const double dot = s->sample.value / 4 * (double)s->width;
    expect_values(HERE(dh), dh, tolerance, laid_out(s, s->sample.by_gate / 8, s->sample.by_up / 8),
                  s->h_width);
    EXPECT_ROUNDED(scaled_a, s->sample.value / 2);
    expect_values(HERE(dscale), dscale, tolerance, &dot, 1);
}

START_TEST(and_these_gradients) {
    const setting s = setting_of(_i);
    moe_act_grad_args args = {OP(ACT_GRAD),
                              .activation = s.sample.activation,
                              .h = h_of(&s),
                              .da = FILL(matrix(s.dtype, 1, s.width), 0.25),
                              .scale = VECTOR(MOE_F32, 0.5),
                              .dh = matrix(s.dtype, 1, s.h_width),
                              .scaled_a = matrix(s.dtype, 1, s.width),
                              .dscale = vector(MOE_F32, 1)};
    while (next_kernel(&args.op, MOE_OK))
        expect_gradients(&s, args.dh, args.scaled_a, args.dscale);

    moe_matmul_act_grad_args fused = {
        OP(MATMUL_ACT_GRAD),
        .activation = args.activation,
        .g = FILL(matrix(s.dtype, 1, 8), 0.25),
        .offsets = VECTOR(MOE_I32, 0, 1),
        .w = FILL(moe_transposed(matrices(s.dtype, 1, 8, s.width)), 0.125),
        .h = args.h,
        .scale = args.scale,
        .dh = like(args.dh, s.dtype),
        .scaled_a = like(args.scaled_a, s.dtype),
        .dscale = vector(MOE_F32, 1)};
    while (next_kernel(&fused.op, MOE_OK))
        expect_gradients(&s, fused.dh, fused.scaled_a, fused.dscale);
}
END_TEST

START_TEST(nan_passes_through_every_function_and_clamp) {
    moe_act_args args = {OP(ACT), .activation = {.function = _i, .limit = 7},
                         .h = FILL(matrix(MOE_BF16, 2, 16), NAN, 1, 1, NAN),
                         .a = matrix(MOE_BF16, 2, 8)};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.a, NAN);
}
END_TEST

START_TEST(large_inputs_stay_finite) {
    moe_act_args args = {OP(ACT), .activation = {.function = _i},
                         .h = FILL(matrix(MOE_F32, 2, 16), 300, 300, -300, 300),
                         .a = matrix(MOE_F32, 2, 8)};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROUNDED(args.a, 90000, 0);

    moe_act_grad_args back = {OP(ACT_GRAD), .activation = args.activation, .h = args.h,
                              .da = FILL(args.a, 1), .dh = like(args.h, MOE_F32)};
    while (next_kernel(&back.op, MOE_OK))
        EXPECT_ROUNDED(back.dh, 300, 300, 0, 0);
}
END_TEST

START_TEST(a_row_without_an_expert_gets_no_dscale) {
    const form shape = forms[_i];
    moe_act_grad_args args = {OP(ACT_GRAD),
                              .activation = {.function = MOE_RELU, .gate_layout = MOE_GATE_NONE},
                              .h = FILL(matrix(shape.dtype, 3, shape.width), NAN, 1, NAN),
                              .da = FILL(matrix(shape.dtype, 3, shape.width), NAN, 1, NAN),
                              .offsets = VECTOR(MOE_I32, 1, 2),
                              .dh = matrix(shape.dtype, 3, shape.width),
                              .dscale = vector(MOE_F32, 3)};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.dscale, 0, shape.width, 0);
}
END_TEST

Suite *activations_suite(void) {
    Suite *suite = suite_create("activations");
    add_loop(suite, activations_have_these_values, SETTINGS);
    add_loop(suite, and_these_gradients, SETTINGS);
    add_loop(suite, nan_passes_through_every_function_and_clamp, MOE_RELU2 + 1);
    add_loop(suite, large_inputs_stay_finite, MOE_RELU + 1);
    add_loop(suite, a_row_without_an_expert_gets_no_dscale, COUNT(forms));
    return suite;
}

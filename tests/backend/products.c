/* matmul and matmul_wgrad. Inputs are small whole numbers, so the answers are exact. */
#include "suite.h"

static moe_tensor rows_of(form shape, int64_t rows) {
    return matrix(shape.dtype, rows, shape.width);
}

static moe_tensor squares(form shape, int64_t experts) {
    return matrices(shape.dtype, experts, shape.width, shape.width);
}

typedef struct problem {
    int64_t in, out;
    int experts;
    double offsets[5];
    int64_t rows;
    bool misaligned;
} problem;

static const problem problems[] = {
    {64, 64, 3, {0, 2, 2, 3}, 3, false},         {64, 72, 3, {0, 0, 8, 8}, 8, false},
    {72, 64, 3, {0, 0, 0, 0}, 4, false},         {40, 136, 4, {0, 3, 3, 133, 134}, 134, false},
    {136, 24, 3, {2, 65, 129, 194}, 199, false}, {8, 264, 3, {0, 127, 255, 512}, 512, false},
    {5, 1, 4, {0, 3, 3, 133, 134}, 134, true},   {7, 5, 4, {0, 3, 3, 133, 134}, 134, true},
    {5, 96, 2, {0, 17, 33}, 33, true},           {704, 5, 2, {0, 1, 9}, 9, true},
    {64, 64, 2, {0, 15, 31}, 31, true},
};

/* Each problem runs in every dtype, with options drawn at random. */
enum { DRAWS = 2 * COUNT(forms) };

static problem draw_problem(int i) {
    seed_random(i);
    if (problems[i / DRAWS].misaligned)
        misalign_tensors();
    return problems[i / DRAWS];
}

static moe_tensor random_rows(int32_t dtype, int64_t rows, int64_t width) {
    return narrowed(randomize_ints(matrix(dtype, rows, width + 8 * random_below(2)), -1, 1), width);
}

static moe_tensor random_weights(int32_t dtype, const problem *p, bool transposed) {
    return randomize_ints(transposed ? moe_transposed(matrices(dtype, p->experts, p->in, p->out))
                                     : matrices(dtype, p->experts, p->out, p->in),
                          -1, 1);
}

/* Half the time, an index into `source` with some -1 among it. */
static moe_tensor random_index(moe_tensor source) {
    if (random_below(2))
        return (moe_tensor){0};
    return randomize_ints(vector(MOE_I32, source.shape[0]), -1, source.shape[0] - 1);
}

/* The rows as a product reads them. */
static double *indexed(moe_tensor source, moe_tensor index) {
    const int64_t width = source.shape[1];
    double *values = values_of(source);
    for (int64_t at = 0; at < moe_elements(&index) * width; at++) {
        const int64_t row = (int64_t)get(index, at / width);
        values[at] = row < 0 ? 0 : get(source, row * width + at % width);
    }
    return values;
}

START_TEST(matmul_takes_any_shape_and_group_size) {
    const problem p = draw_problem(_i);
    const int32_t dtype = forms[_i % COUNT(forms)].dtype;
    moe_matmul_args args = {OP(MATMUL), .x = random_rows(dtype, p.rows, p.in)};
    args.index = random_index(args.x);
    args.offsets = fill(vector(MOE_I32, p.experts + 1), p.offsets, p.experts + 1);
    args.w = random_weights(dtype, &p, _i % 2);
    if (random_below(2))
        args.bias = random_rows(dtype, p.experts, p.out);
    args.out = like(random_rows(dtype, p.rows, p.out), random_below(4) ? dtype : MOE_F32);

    const double *x = indexed(args.x, args.index);
    const double *w = values_of(args.w);
    const double *bias = values_of(args.bias);
    double *want = temporary(p.rows * p.out * sizeof *want);
    for (int e = 0; e < p.experts; e++)
        for (int64_t row = (int64_t)p.offsets[e]; row < (int64_t)p.offsets[e + 1]; row++)
            for (int64_t o = 0; o < p.out; o++) {
                want[row * p.out + o] = bias ? bias[e * p.out + o] : 0;
                for (int64_t i = 0; i < p.in; i++)
                    want[row * p.out + o] += w[(e * p.out + o) * p.in + i] * x[row * p.in + i];
            }
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ARRAY(args.out, want);
}
END_TEST

START_TEST(matmul_wgrad_takes_any_shape_and_group_size) {
    const problem p = draw_problem(_i);
    const int32_t dtype = forms[_i % COUNT(forms)].dtype;
    const int32_t gradient_dtype = random_below(2) ? dtype : MOE_F32;
    moe_matmul_wgrad_args args = {OP(MATMUL_WGRAD), .accumulate = (int32_t)random_below(2)};
    args.g = random_rows(dtype, p.rows, p.out);
    args.g_index = random_index(args.g);
    args.x = random_rows(dtype, p.rows, p.in);
    args.x_index = random_index(args.x);
    args.offsets = fill(vector(MOE_I32, p.experts + 1), p.offsets, p.experts + 1);
    if (random_below(2))
        args.scale = randomize_ints(vector(MOE_F32, p.rows), -1, 2);
    args.dw = random_weights(gradient_dtype, &p, _i % 2);
    if (moe_present(&args.scale) || random_below(2))
        args.dbias = random_rows(gradient_dtype, p.experts, p.out);

    const double *g = indexed(args.g, args.g_index);
    const double *x = indexed(args.x, args.x_index);
    const double *scale = values_of(args.scale);
    const size_t bias_bytes = p.experts * p.out * sizeof(double);
    double *dw = args.accumulate ? values_of(args.dw) : temporary(bias_bytes * p.in);
    double *dbias =
        args.accumulate && moe_present(&args.dbias) ? values_of(args.dbias) : temporary(bias_bytes);
    for (int e = 0; e < p.experts; e++)
        for (int64_t row = (int64_t)p.offsets[e]; row < (int64_t)p.offsets[e + 1]; row++)
            for (int64_t o = 0; o < p.out; o++) {
                dbias[e * p.out + o] += (scale ? scale[row] : 1) * g[row * p.out + o];
                for (int64_t i = 0; i < p.in; i++)
                    dw[(e * p.out + o) * p.in + i] += g[row * p.out + o] * x[row * p.in + i];
            }
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT_ARRAY(args.dw, dw);
        if (moe_present(&args.dbias))
            EXPECT_ARRAY(args.dbias, dbias);
    }
}
END_TEST

START_TEST(nan_in_a_neighbour_or_the_tail_reaches_no_other_expert) {
    const form shape = forms[_i];
    const moe_tensor offsets = VECTOR(MOE_I32, 0, 1, 2, 3);
    const moe_tensor x = FILL(rows_of(shape, 5), 1, NAN, 2, NAN, NAN);
    moe_matmul_args forward = {OP(MATMUL), .x = x, .offsets = offsets,
                               .w = FILL(squares(shape, 3), 1, NAN, 0.5), .out = rows_of(shape, 5)};
    while (next_kernel(&forward.op, MOE_OK))
        EXPECT(forward.out, shape.width, NAN, shape.width, 0, 0);

    moe_matmul_wgrad_args back = {OP(MATMUL_WGRAD),
                                  .g = FILL(rows_of(shape, 5), 3, NAN, 4, NAN, NAN),
                                  .x = x,
                                  .offsets = offsets,
                                  .scale = VECTOR(MOE_F32, 2, NAN, 3, NAN, NAN),
                                  .dw = squares(shape, 3),
                                  .dbias = rows_of(shape, 3)};
    while (next_kernel(&back.op, MOE_OK)) {
        EXPECT(back.dw, 3, NAN, 8);
        EXPECT(back.dbias, 6, NAN, 12);
    }
}
END_TEST

/* Hardware that adds in memory may flush these to zero. */
START_TEST(accumulating_keeps_subnormal_sums) {
    const form shape = forms[_i];
    moe_matmul_wgrad_args args = {OP(MATMUL_WGRAD),
                                  .accumulate = 1,
                                  .g = FILL(rows_of(shape, 3), 0),
                                  .x = FILL(rows_of(shape, 3), 2),
                                  .offsets = VECTOR(MOE_I32, 0, 3),
                                  .dw = FILL(like(squares(shape, 1), MOE_F32), 0x1p-140)};
    while (next_kernel(&args.op, MOE_OK))
        REQUIRE(get(args.dw, 0) == 0x1p-140, "2^-140 became %a", get(args.dw, 0));
}
END_TEST

START_TEST(an_empty_expert_keeps_its_bits_when_accumulating) {
    const form shape = forms[_i];
    moe_matmul_wgrad_args args = {OP(MATMUL_WGRAD),
                                  .accumulate = 1,
                                  .g = FILL(rows_of(shape, 3), 1),
                                  .x = FILL(rows_of(shape, 3), 2),
                                  .offsets = VECTOR(MOE_I32, 0, 2, 2, 3),
                                  .dw = FILL(like(squares(shape, 3), MOE_F32), 10, -0.0, 20),
                                  .dbias = FILL(like(rows_of(shape, 3), MOE_F32), 10, -0.0, 20)};
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.dw, 14, 0, 22);
        EXPECT(args.dbias, 12, 0, 21);
        REQUIRE(signbit(get(slice(args.dw, 1, 1), 0)), "-0 became 0");
        REQUIRE(signbit(get(slice(args.dbias, 1, 1), 0)), "-0 became 0");
    }
}
END_TEST

START_TEST(no_rows_give_zero_gradients) {
    const form shape = forms[_i];
    moe_matmul_wgrad_args args = {OP(MATMUL_WGRAD),        .g = rows_of(shape, 0),
                                  .x = rows_of(shape, 0),  .offsets = VECTOR(MOE_I32, 0, 0, 0),
                                  .dw = squares(shape, 2), .dbias = rows_of(shape, 2)};
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.dw, 0);
        EXPECT(args.dbias, 0);
    }
}
END_TEST

/* The first expert owns row 0 in each, and its results must hold. */
static const struct {
    double offsets[4], index[3];
} bad_rows[] = {
    {{0, 1, 2, 1000000}, {0, 1, 2}},   {{0, 1, 3, 2}, {0, 1, 2}}, {{-5, 1, 2, 3}, {0, 1, 2}},
    {{0, 1, INT32_MAX, 3}, {0, 1, 2}}, {{0, 1, 2, 3}, {0, 3, 2}}, {{0, 1, 2, 3}, {0, 1, INT32_MIN}},
};

START_TEST(bad_offsets_and_indices_are_reported) {
    const form shape = forms[_i % COUNT(forms)];
    const moe_tensor offsets = fill(vector(MOE_I32, 4), bad_rows[_i / COUNT(forms)].offsets, 4);
    const moe_tensor index = fill(vector(MOE_I32, 3), bad_rows[_i / COUNT(forms)].index, 3);
    const moe_tensor x = FILL(rows_of(shape, 3), 1);
    moe_matmul_args forward = {OP(MATMUL),
                               .x = x,
                               .index = index,
                               .offsets = offsets,
                               .w = FILL(squares(shape, 3), 1),
                               .out = rows_of(shape, 3)};
    while (next_kernel(&forward.op, MOE_INDEX_FAULT))
        EXPECT(slice(forward.out, 0, 1), shape.width);

    moe_matmul_wgrad_args back = {
        OP(MATMUL_WGRAD),       .g = x, .x = x, .x_index = index, .offsets = offsets,
        .dw = squares(shape, 3)};
    while (next_kernel(&back.op, MOE_INDEX_FAULT))
        EXPECT(slice(back.dw, 0, 1), 1);
}
END_TEST

START_TEST(f32_keeps_all_its_bits) {
    const form shape = {MOE_F32, forms[_i].width};
    const moe_tensor identity = FILL(rows_of(shape, shape.width), 0);
    for (int64_t i = 0; i < shape.width; i++)
        set(identity, i * shape.width + i, 1);
    const moe_tensor x = FILL(rows_of(shape, shape.width), 1 + 0x1p-12);
    moe_matmul_args forward = {OP(MATMUL), .x = x, .w = identity, .out = like(x, MOE_F32)};
    while (next_kernel(&forward.op, MOE_OK))
        EXPECT(forward.out, 1 + 0x1p-12);

    moe_matmul_wgrad_args back = {OP(MATMUL_WGRAD), .g = identity, .x = x, .dw = like(x, MOE_F32)};
    while (next_kernel(&back.op, MOE_OK))
        EXPECT(back.dw, 1 + 0x1p-12);
}
END_TEST

/* Factors whose product f32 holds exactly, or that overflow it. */
static const double exact_pairs[][2] = {{0x1.fffffep0, 1},
                                        {-0x1.55aa56p3, 0.5},
                                        {0x1.ffep0, 0x1.556p0},
                                        {0x1.5557p0, 0x1.fcp0},
                                        {0x1.fffffep127, 0.5},
                                        {0x1.5aa556p-100, 4},
                                        {INFINITY, 1},
                                        {INFINITY, -0x1.01fffep0},
                                        {INFINITY, 0},
                                        {INFINITY, -INFINITY},
                                        {NAN, 1},
                                        {0x1.00fffep80, 0x1p80},
                                        {0x1.00fffep100, -0x1.01fffep50},
                                        {0x1.fep63, 0x1.02p64}};

/* The outer product of (a, 1) and (b, 1), amid zeros. */
START_TEST(f32_products_are_exact_or_infinite) {
    enum { DEPTH = 40, STEP = 35 };
    const double a = exact_pairs[_i / 2][_i % 2];
    const double b = exact_pairs[_i / 2][1 - _i % 2];
    const float product = (float)a * (float)b;
    moe_matmul_args forward = {OP(MATMUL), .x = FILL(matrix(MOE_F32, 2, DEPTH), 0),
                               .w = FILL(matrix(MOE_F32, 2, DEPTH), 0),
                               .out = matrix(MOE_F32, 2, 2)};
    moe_matmul_wgrad_args back = {OP(MATMUL_WGRAD), .g = FILL(matrix(MOE_F32, DEPTH, 2), 0),
                                  .x = FILL(matrix(MOE_F32, DEPTH, 2), 0),
                                  .dw = matrix(MOE_F32, 2, 2)};
    for (int64_t i = 0; i < 2; i++) {
        set(forward.x, i * DEPTH + STEP, i ? 1 : a);
        set(forward.w, i * DEPTH + STEP, i ? 1 : b);
        set(slice(back.g, STEP, 1), i, i ? 1 : a);
        set(slice(back.x, STEP, 1), i, i ? 1 : b);
    }
    while (next_kernel(&forward.op, MOE_OK))
        EXPECT(forward.out, product, a, b, 1);
    while (next_kernel(&back.op, MOE_OK))
        EXPECT(back.dw, product, a, b, 1);
}
END_TEST

/* The far term is 3/4 of the last place of the sum. A tensor core would drop it. */
START_TEST(f32_sums_round_to_nearest) {
    enum { DEPTH = 64 };
    moe_matmul_args args = {OP(MATMUL), .x = FILL(matrix(MOE_F32, 1, DEPTH), 0),
                            .w = FILL(matrix(MOE_F32, 2, DEPTH), 1), .out = matrix(MOE_F32, 1, 2)};
    set(args.x, 0, 1);
    set(args.x, DEPTH - 1, 0x3p-25);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.out, 1 + 0x1p-23);
}
END_TEST

/* 2048 + 1 is no 16-bit float, so a running sum in one would stay at 2048. */
START_TEST(long_16_bit_sums_round_once) {
    const int32_t dtype = _i ? MOE_F16 : MOE_BF16;
    const moe_tensor x = FILL(matrix(dtype, 1, 1040), 1);
    set(x, 0, 2048);
    set(x, 1, 2);
    moe_matmul_args args = {OP(MATMUL), .x = x, .w = FILL(matrix(dtype, 8, 1040), 1),
                            .out = matrix(dtype, 1, 8)};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.out, 2048 + 1040);
}
END_TEST

/* A tensor whose first axis has one entry, seen as this many. */
static moe_tensor expanded(moe_tensor tensor, int64_t count) {
    tensor.shape[0] = count;
    tensor.stride[0] = 0;
    return tensor;
}

START_TEST(rows_and_experts_may_be_one_expanded) {
    const form shape = forms[_i / 2];
    const moe_tensor x = expanded(FILL(rows_of(shape, 1), 1), 3);
    const moe_tensor index = _i % 2 ? VECTOR(MOE_I32, 2, 0, 1) : (moe_tensor){0};
    const moe_tensor offsets = VECTOR(MOE_I32, 0, 1, 3);
    moe_matmul_args product = {OP(MATMUL),
                               .x = x,
                               .index = index,
                               .offsets = offsets,
                               .w = expanded(FILL(squares(shape, 1), 2), 2),
                               .bias = expanded(FILL(rows_of(shape, 1), -2), 2),
                               .out = rows_of(shape, 3)};
    while (next_kernel(&product.op, MOE_OK))
        EXPECT(product.out, 2.0 * (double)shape.width - 2);

    moe_matmul_wgrad_args gradient = {OP(MATMUL_WGRAD),
                                      .g = expanded(FILL(rows_of(shape, 1), 3), 3),
                                      .x = x,
                                      .x_index = index,
                                      .offsets = offsets,
                                      .dw = squares(shape, 2)};
    while (next_kernel(&gradient.op, MOE_OK))
        EXPECT(gradient.dw, 3, 6);
}
END_TEST

/* The depth is worth cutting, and there may be more runs of rows than a grid's second axis holds.
 * All experts share one weight, and only the last has a row. */
START_TEST(a_deep_product_may_have_the_most_experts) {
    enum { EXPERTS = MOE_MAX_EXPERTS, DEPTH = 40000 };
    moe_matmul_args args = {OP(MATMUL),
                            .skip_unowned = 1,
                            .x = FILL(matrix(MOE_F32, 1, DEPTH), 1),
                            .index = FILL(vector(MOE_I32, EXPERTS), 0),
                            .offsets = FILL(vector(MOE_I32, EXPERTS + 1), 0),
                            .w = expanded(FILL(matrices(MOE_F32, 1, 2, DEPTH), 1, 2), EXPERTS),
                            .out = matrix(MOE_F32, EXPERTS, 2)};
    set(args.offsets, EXPERTS, 1);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(slice(args.out, 0, 1), DEPTH, 2 * DEPTH);
}
END_TEST

static uint64_t workspace_of(const moe_op *op) {
    moe_choice choice;
    REQUIRE_OK(moe_query(device, op, NULL, &choice));
    return choice.workspace_bytes;
}

/* Of both products, with results `offset` bytes into a sector. */
static void query_at(uint64_t offset, const int64_t sizes[4], uint64_t bytes[2]) {
    const int64_t experts = sizes[0], rows = 16 * sizes[1], ins = sizes[2], outs = sizes[3];
    const moe_mem none = {0}, moved = {NULL, offset};
    const moe_matmul_wgrad_args back = {OP(MATMUL_WGRAD),
                                        .g = moe_matrix(none, MOE_BF16, rows, outs),
                                        .x = moe_matrix(none, MOE_BF16, rows, ins),
                                        .offsets = moe_vector(none, MOE_I32, experts + 1),
                                        .dw = moe_matrices(moved, MOE_BF16, experts, outs, ins)};
    const moe_matmul_args forth = {OP(MATMUL), .x = back.x, .offsets = back.offsets,
                                   .w = moe_matrices(none, MOE_BF16, experts, outs, ins),
                                   .out = moe_matrix(moved, MOE_BF16, rows, outs)};
    bytes[0] = workspace_of(&forth.op);
    bytes[1] = workspace_of(&back.op);
}

START_TEST(the_workspace_is_the_same_at_any_multiple_of_16_bytes) {
    static const int64_t steps[] = {1, 4, 16, 48, 128, 256, 1024, 4096};
    for (int number = 0; number < 8 * 8 * 8 * 8; number++) {
        const int64_t sizes[] = {steps[number % 8], steps[number / 8 % 8], steps[number / 64 % 8],
                                 steps[number / 512]};
        uint64_t aligned[2], moved[2];
        query_at(0, sizes, aligned);
        query_at(16, sizes, moved);
        ck_assert_uint_eq(moved[0], aligned[0]);
        ck_assert_uint_eq(moved[1], aligned[1]);
    }
}
END_TEST

/* Of a gradient whose index picks one row of x in 16. */
static moe_status query_padded(int64_t rows, int64_t outs, int64_t ins) {
    const moe_mem none = {0};
    const moe_matmul_wgrad_args args = {
        OP(MATMUL_WGRAD), .g = moe_matrix(none, MOE_BF16, rows, outs),
        .x = moe_matrix(none, MOE_BF16, 16 * rows, ins), .x_index = moe_vector(none, MOE_I32, rows),
        .dw = moe_matrices(none, MOE_BF16, 1, outs, ins)};
    moe_choice choice;
    return moe_query(device, &args.op, &(moe_exec){.kernel = "sm90.padded"}, &choice);
}

START_TEST(the_padded_gemm_takes_every_gradient_or_none) {
    const moe_status usual = query_padded(64, 64, 64);
    for (int64_t rows = 100; rows < 100000; rows += rows / 2)
        for (int64_t outs = 33; outs < 9000; outs += outs / 2)
            for (int64_t ins = 33; ins < 9000; ins += ins / 2)
                ck_assert_int_eq(query_padded(rows, outs, ins), usual);
}
END_TEST

Suite *products_suite(void) {
    Suite *suite = suite_create("products");
    add_loop(suite, matmul_takes_any_shape_and_group_size, COUNT(problems) * DRAWS);
    add_loop(suite, matmul_wgrad_takes_any_shape_and_group_size, COUNT(problems) * DRAWS);
    add_loop(suite, nan_in_a_neighbour_or_the_tail_reaches_no_other_expert, COUNT(forms));
    add_loop(suite, accumulating_keeps_subnormal_sums, COUNT(forms));
    add_loop(suite, an_empty_expert_keeps_its_bits_when_accumulating, COUNT(forms));
    add_loop(suite, no_rows_give_zero_gradients, COUNT(forms));
    add_loop(suite, bad_offsets_and_indices_are_reported, COUNT(bad_rows) * COUNT(forms));
    add_loop(suite, f32_keeps_all_its_bits, COUNT(forms));
    add_loop(suite, f32_products_are_exact_or_infinite, 2 * COUNT(exact_pairs));
    add_test(suite, f32_sums_round_to_nearest);
    add_loop(suite, long_16_bit_sums_round_once, 2);
    add_loop(suite, rows_and_experts_may_be_one_expanded, 2 * COUNT(forms));
    add_tagged_test(suite, the_workspace_is_the_same_at_any_multiple_of_16_bytes, 1, "queries");
    add_tagged_test(suite, the_padded_gemm_takes_every_gradient_or_none, 1, "queries");
    add_tagged_test(suite, a_deep_product_may_have_the_most_experts, 1, "long");
    return suite;
}

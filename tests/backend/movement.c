/* gather, combine and combine_wgrad. */
#include "suite.h"

/* The second half of each loop over forms uses an index that is out of range in place of -1. */
static form form_of(int i) { return forms[i % COUNT(forms)]; }
static bool is_wild(int i) { return i >= COUNT(forms); }
static moe_status status_of(int i) { return is_wild(i) ? MOE_INDEX_FAULT : MOE_OK; }

static moe_tensor rows_of(int i, int64_t rows) {
    return matrix(form_of(i).dtype, rows, form_of(i).width);
}

START_TEST(gather_gives_zeros_where_there_is_no_source) {
    moe_gather_args args = {
        OP(GATHER),
        .src = FILL(rows_of(_i, 3), 1, NAN, 3),
        .index = VECTOR(MOE_I32, 2, is_wild(_i) ? 3 : -1, 0, is_wild(_i) ? INT32_MIN : -1, 2),
        .out = rows_of(_i, 5),
    };
    while (next_kernel(&args.op, status_of(_i)))
        EXPECT(args.out, 3, 0, 1, 0, 3);

    args.weights = VECTOR(MOE_F32, 2, NAN, 5, NAN, -1);
    args.out = rows_of(_i, 5);
    while (next_kernel(&args.op, status_of(_i)))
        EXPECT(args.out, 6, 0, 5, 0, -3);
}
END_TEST

START_TEST(gather_gives_zeros_where_there_is_no_slot) {
    moe_gather_args args = {
        OP(GATHER),
        .src = FILL(rows_of(_i, 2), 1, 3),
        .index = VECTOR(MOE_I32, 1, 0, 0),
        .weights = FILL(matrix(MOE_F32, 2, 2), 2, NAN, NAN, 4),
        .slot_of_row = VECTOR(MOE_I32, 3, is_wild(_i) ? 4 : -1, 0),
        .out = rows_of(_i, 3),
    };
    while (next_kernel(&args.op, status_of(_i)))
        EXPECT(args.out, 12, 0, 2);
}
END_TEST

START_TEST(rows_past_a_row_count_are_neither_written_nor_read) {
    moe_gather_args gather = {
        OP(GATHER),
        .src = FILL(rows_of(_i, 2), 1, 3),
        .index = VECTOR(MOE_I32, 1, 0, 77, 1),
        .row_of_slot = FILL(matrix(MOE_I32, 2, 2), 1, 2, 3, 0),
        .out = FILL(rows_of(_i, 4), 9),
        .row_count = VECTOR(MOE_I64, 2),
    };
    while (next_kernel(&gather.op, MOE_OK))
        EXPECT(gather.out, 3, 1, 9, 9);

    moe_combine_args combine = {OP(COMBINE), .src = gather.out, .row_of_slot = gather.row_of_slot,
                                .out = rows_of(_i, 2), .row_count = gather.row_count};
    while (next_kernel(&combine.op, MOE_OK))
        EXPECT(combine.out, 1, 3);
}
END_TEST

/* Only a source that outgrows the cache makes a GPU read the inverse. */
static const struct {
    int64_t tokens, width;
} sources[] = {{48, 64}, {48, 65}, {48, 512}, {48, 513}, {2100, 1024}};

START_TEST(gather_follows_the_index_whatever_the_inverse_says) {
    enum { TOP_K = 3, ROWS = 144 };
    const int64_t tokens = sources[_i / 2].tokens, width = sources[_i / 2].width;
    moe_gather_args args = {OP(GATHER), .src = randomize(matrix(MOE_BF16, tokens, width), 1),
                            .index = randomize_ints(vector(MOE_I32, ROWS), -1, tokens - 1),
                            .row_of_slot = matrix(MOE_I32, tokens, TOP_K),
                            .out = matrix(MOE_BF16, ROWS, width)};
    if (_i % 2) {
        args.row_of_slot = vector(MOE_I32, tokens + 9);
        args.slot_offsets = randomize_ints(vector(MOE_I32, tokens + 1), -9, tokens + 18);
    }
    randomize_ints(args.row_of_slot, -9, ROWS + 9);
    double *want = temporary(ROWS * width * sizeof *want);
    for (int64_t at = 0; at < ROWS * width; at++) {
        const int64_t token = (int64_t)get(args.index, at / width);
        want[at] = token < 0 ? 0 : get(args.src, token * width + at % width);
    }
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ARRAY(args.out, want);
}
END_TEST

static const int64_t widths[] = {1, 3, 15, 16, 17, 255, 4097};

START_TEST(gather_copies_bytes_of_any_width_and_alignment) {
    const int64_t width = widths[_i / 2];
    if (_i % 2)
        misalign_tensors();
    moe_gather_args args = {
        OP(GATHER),
        .src = narrowed(randomize_ints(matrix(MOE_U8, 2, width + 16), 0, 255), width),
        .index = VECTOR(MOE_I32, 1, 0),
        .out = narrowed(matrix(MOE_U8, 2, width + 32), width),
    };
    while (next_kernel(&args.op, MOE_OK))
        for (int row = 0; row < 2; row++) {
            const moe_tensor copy = slice(args.out, row, 1);
            EXPECT_ARRAY(copy, values_of(slice(args.src, 1 - row, 1)));
        }
}
END_TEST

START_TEST(a_slot_without_a_row_adds_nothing_and_takes_no_gradient) {
    const double none = is_wild(_i) ? 3 : -1;
    moe_combine_args args = {
        OP(COMBINE),
        .src = FILL(rows_of(_i, 3), NAN, 2, 4),
        .row_of_slot = FILL(matrix(MOE_I32, 3, 2), 1, -1, none, -1, 2, 2),
        .weights = FILL(matrix(MOE_F32, 3, 2), 3, NAN, NAN, NAN, 0.25, 0.5),
        .out = rows_of(_i, 3),
    };
    while (next_kernel(&args.op, status_of(_i)))
        EXPECT(args.out, 6, 0, 3);

    const double width = (double)form_of(_i).width;
    moe_combine_wgrad_args back = {
        OP(COMBINE_WGRAD), .src = args.src, .row_of_slot = args.row_of_slot,
        .dout = FILL(rows_of(_i, 3), 1, NAN, 2), .dweights = like(args.weights, MOE_F32)};
    while (next_kernel(&back.op, status_of(_i)))
        EXPECT(back.dweights, 2 * width, 0, 0, 0, 8 * width, 8 * width);
}
END_TEST

START_TEST(combine_adds_in_place) {
    const moe_tensor out = FILL(rows_of(_i, 2), 10, 20);
    moe_combine_args args = {OP(COMBINE), .src = FILL(rows_of(_i, 2), 1, 2),
                             .row_of_slot = FILL(matrix(MOE_I32, 2, 2), 1, 0, -1, -1), .add = out,
                             .out = out};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(out, 13, 20);
}
END_TEST

START_TEST(slot_offsets_past_the_slots_are_clamped) {
    moe_combine_args args = {OP(COMBINE), .src = FILL(rows_of(_i, 2), 1, 2),
                             .row_of_slot = VECTOR(MOE_I32, 1, 0, 1),
                             .slot_offsets = VECTOR(MOE_I32, 0, 1, 1, 1000), .out = rows_of(_i, 3)};
    while (next_kernel(&args.op, MOE_INDEX_FAULT))
        EXPECT(slice(args.out, 0, 2), 2, 0);
}
END_TEST

/* The last of these has enough wide rows for a kernel to go by tokens. */
static const struct {
    int64_t tokens, width;
} idle_shapes[] = {{3, 1}, {3, 5}, {3, 128}, {2100, 512}};

START_TEST(bad_offsets_are_reported_though_no_row_moves) {
    const int64_t tokens = idle_shapes[_i].tokens, width = idle_shapes[_i].width;
    moe_gather_args gather = {OP(GATHER),
                              .src = FILL(matrix(MOE_F32, tokens, width), 1),
                              .index = FILL(vector(MOE_I32, 4), -1),
                              .row_of_slot = FILL(matrix(MOE_I32, tokens, 2), -1),
                              .offsets = VECTOR(MOE_I32, 0, 5),
                              .out = matrix(MOE_F32, 4, width)};
    while (next_kernel(&gather.op, MOE_INDEX_FAULT))
        EXPECT(gather.out, 0);

    gather.row_count = VECTOR(MOE_I32, 0);
    FILL(gather.out, 9);
    while (next_kernel(&gather.op, MOE_INDEX_FAULT))
        EXPECT(gather.out, 9);

    moe_combine_args combine = {OP(COMBINE),
                                .src = gather.out,
                                .row_of_slot = FILL(vector(MOE_I32, 40), 0),
                                .slot_offsets = VECTOR(MOE_I32, 0, 0, 0),
                                .offsets = gather.offsets,
                                .out = matrix(MOE_F32, 2, width)};
    while (next_kernel(&combine.op, MOE_INDEX_FAULT))
        EXPECT(combine.out, 0);
}
END_TEST

START_TEST(bf16_terms_are_summed_before_rounding) {
    moe_combine_args args = {OP(COMBINE),
                             .src = FILL(matrix(MOE_BF16, 5, forms[_i].width), 256, 1, 1, 1, 1),
                             .row_of_slot = FILL(matrix(MOE_I32, 1, 5), 0, 1, 2, 3, 4),
                             .out = matrix(MOE_BF16, 1, forms[_i].width)};
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.out, 260);
}
END_TEST

static double dot(moe_tensor a, moe_tensor b) {
    double sum = 0;
    for (int64_t at = 0; at < moe_elements(&a); at++)
        sum += get(a, at) * get(b, at);
    return sum;
}

static moe_plan_args random_plan(int64_t tokens, bool ragged) {
    const int64_t experts = 1 + random_below(9);
    const int64_t top_k = 1 + random_below(random_below(4) ? 8 : 40);
    moe_plan_args plan = {OP(PLAN), .ids = matrix(MOE_I32, tokens, top_k)};
    if (ragged) {
        plan.ids = vector(MOE_I32, tokens * top_k);
        plan.tokens = like(plan.ids, MOE_I32);
        for (int64_t slot = 0, token = 0; slot < tokens * top_k; slot++) {
            token += random_below(top_k) == 0 ? random_below(3) : 0;
            set(plan.tokens, slot, (double)(token < tokens ? token : tokens - 1));
        }
    }
    randomize_ints(plan.ids, -1, experts);
    *(random_below(2) ? &plan.align : &plan.capacity) = (int32_t)random_below(12);
    plan.maps = new_maps(plan.ids, tokens, experts,
                         moe_plan_rows(tokens * top_k, experts, plan.align, plan.capacity));
    run_best(&plan.op);
    return plan;
}

/* <gather(x, w), y> = <x, combine(y, w)> = <w, combine_wgrad(y, x)>. With small whole numbers, all
 * three are exact in every dtype. */
START_TEST(combine_is_the_adjoint_of_gather) {
    seed_random(_i);
    const int32_t dtype = form_of(_i).dtype;
    const int64_t tokens = 1 + random_below(30);
    const int64_t width = random_below(2) ? 1 + random_below(300) : 8 + 8 * random_below(80);
    const moe_maps maps = random_plan(tokens, _i % 2).maps;
    const int64_t rows = maps.slot_of_row.shape[0];
    const moe_tensor x =
        narrowed(randomize_ints(matrix(dtype, tokens, width + 8 * random_below(2)), -2, 2), width);
    const moe_tensor y = randomize_ints(matrix(dtype, rows, width), -1, 1);
    const moe_tensor weights = randomize_ints(like(maps.row_of_slot, MOE_F32), -1, 2);

    double want = 0;
    for (int64_t row = 0; row < rows; row++)
        if (get(maps.slot_of_row, row) >= 0)
            want += get(weights, (int64_t)get(maps.slot_of_row, row)) *
                    dot(slice(x, (int64_t)get(maps.token_of_row, row), 1), slice(y, row, 1));

    moe_gather_args gather = {OP(GATHER),
                              .src = x,
                              .index = maps.token_of_row,
                              .weights = weights,
                              .slot_of_row = maps.slot_of_row,
                              .out = like(y, dtype)};
    if (random_below(3)) {
        gather.row_of_slot = maps.row_of_slot;
        gather.slot_offsets = maps.slot_offsets;
    }
    while (next_kernel(&gather.op, MOE_OK))
        REQUIRE(dot(gather.out, y) == want, "%g, not %g", dot(gather.out, y), want);

    moe_combine_args combine = {OP(COMBINE),
                                .src = y,
                                .row_of_slot = maps.row_of_slot,
                                .slot_offsets = maps.slot_offsets,
                                .weights = weights,
                                .out = like(x, dtype)};
    while (next_kernel(&combine.op, MOE_OK))
        REQUIRE(dot(combine.out, x) == want, "%g, not %g", dot(combine.out, x), want);

    moe_combine_wgrad_args back = {OP(COMBINE_WGRAD),
                                   .src = y,
                                   .row_of_slot = maps.row_of_slot,
                                   .slot_offsets = maps.slot_offsets,
                                   .dout = x,
                                   .dweights = like(weights, MOE_F32)};
    while (next_kernel(&back.op, MOE_OK))
        REQUIRE(dot(back.dweights, weights) == want, "%g, not %g", dot(back.dweights, weights),
                want);
}
END_TEST

Suite *movement_suite(void) {
    Suite *suite = suite_create("movement");
    add_loop(suite, gather_gives_zeros_where_there_is_no_source, 2 * COUNT(forms));
    add_loop(suite, gather_gives_zeros_where_there_is_no_slot, 2 * COUNT(forms));
    add_loop(suite, rows_past_a_row_count_are_neither_written_nor_read, COUNT(forms));
    add_loop(suite, gather_follows_the_index_whatever_the_inverse_says, 2 * COUNT(sources));
    add_loop(suite, gather_copies_bytes_of_any_width_and_alignment, 2 * COUNT(widths));
    add_loop(suite, a_slot_without_a_row_adds_nothing_and_takes_no_gradient, 2 * COUNT(forms));
    add_loop(suite, combine_adds_in_place, COUNT(forms));
    add_loop(suite, slot_offsets_past_the_slots_are_clamped, COUNT(forms));
    add_loop(suite, bad_offsets_are_reported_though_no_row_moves, COUNT(idle_shapes));
    add_loop(suite, bf16_terms_are_summed_before_rounding, COUNT(forms));
    add_loop(suite, combine_is_the_adjoint_of_gather, 30);
    return suite;
}

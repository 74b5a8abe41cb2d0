/* plan, plan_sorted and plan_chunks. */
#include "suite.h"

static moe_plan_args plan(moe_tensor ids, int64_t tokens, int64_t experts, int32_t align,
                          int32_t capacity) {
    const int64_t rows = moe_plan_rows(moe_elements(&ids), experts, align, capacity);
    return (moe_plan_args){OP(PLAN), .align = align, .capacity = capacity, .ids = ids,
                           .maps = new_maps(ids, tokens, experts, rows)};
}

static moe_tensor three_tokens(void) { return FILL(matrix(MOE_I32, 3, 2), 2, 0, 2, -1, 3, 2); }

START_TEST(packed_rows_follow_each_other) {
    moe_plan_args args = plan(three_tokens(), 3, 3, 0, 0);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.maps.counts, 1, 0, 3);
        EXPECT(args.maps.offsets, 0, 1, 1, 4);
        EXPECT(args.maps.row_of_slot, 1, 0, 2, -1, -1, 3);
        EXPECT(args.maps.slot_of_row, 1, 0, 2, 5, -1, -1);
        EXPECT(args.maps.token_of_row, 0, 0, 1, 2, -1, -1);
    }
}
END_TEST

START_TEST(aligned_rows_are_padded) {
    moe_plan_args args = plan(three_tokens(), 3, 3, 2, 0);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.maps.offsets, 0, 2, 2, 6);
        EXPECT(args.maps.slot_of_row, 1, -1, 0, 2, 5, -1, -1, -1, -1);
    }
}
END_TEST

START_TEST(a_capacity_keeps_the_earliest_slots) {
    moe_plan_args args = plan(three_tokens(), 3, 3, 0, 2);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.maps.counts, 1, 0, 3);
        EXPECT(args.maps.offsets, 0, 2, 4, 6);
        EXPECT(args.maps.row_of_slot, 4, 0, 5, -1, -1, -1);
    }
}
END_TEST

START_TEST(an_expert_map_renumbers_and_drops) {
    moe_plan_args args = plan(three_tokens(), 3, 2, 0, 0);
    args.expert_map = VECTOR(MOE_I64, 1, 0, _i ? 2 : -1, 0);
    while (next_kernel(&args.op, _i ? MOE_INDEX_FAULT : MOE_OK)) {
        EXPECT(args.maps.offsets, 0, 1, 2);
        EXPECT(args.maps.row_of_slot, -1, 1, -1, -1, 0, -1);
    }
}
END_TEST

START_TEST(unrouted_slots_can_follow_the_others) {
    moe_plan_args args =
        plan(FILL(matrix(MOE_I64, 3, 2), 2, 0, -7, 3, 1, 0x1p32), 3, _i ? 2 : 4, 0, 0);
    args.keep_unrouted = 1;
    args.offsets_copy = like(args.maps.offsets, MOE_I64);
    args.maps.token_of_row = (moe_tensor){0};
    args.maps.slot_of_row = FILL(args.maps.slot_of_row, 9);
    if (_i)
        args.expert_map = VECTOR(MOE_I32, 1, -1, -1, 0);
    while (next_kernel(&args.op, MOE_OK))
        if (_i) {
            EXPECT(args.offsets_copy, 0, 1, 2);
            EXPECT(args.maps.row_of_slot, 5, 1, 2, 0, 4, 3);
            EXPECT(args.maps.slot_of_row, 3, 1, 9, 9, 9, 9);
        } else {
            EXPECT(args.offsets_copy, 0, 1, 2, 3, 4);
            EXPECT(args.maps.row_of_slot, 2, 0, 4, 3, 1, 5);
            EXPECT(args.maps.slot_of_row, 1, 4, 0, 3, 9, 9);
        }
}
END_TEST

/* For 3 experts. The last two look like expert 1 in their low 32 bits. */
static const double wild_ids[] = {4, 8, -2, INT32_MAX, INT32_MIN, 0x1p32 + 1, -0x1p32 + 1};

START_TEST(a_wild_id_is_skipped_and_reported_once) {
    moe_plan_args args = plan(FILL(matrix(MOE_I64, 2, 2), 1, wild_ids[_i], 0, 1), 2, 3, 0, 0);
    while (next_kernel(&args.op, MOE_INDEX_FAULT)) {
        EXPECT(args.maps.counts, 1, 2, 0);
        EXPECT(args.maps.row_of_slot, 1, -1, 0, 2);
        EXPECT(args.maps.token_of_row, 1, 0, 1, -1);
        REQUIRE_OK(moe_poll(device, NULL));
    }
}
END_TEST

START_TEST(ragged_tokens_may_have_no_slots) {
    moe_plan_args args = plan(VECTOR(MOE_I32, 1, 0, 1, 0), 6, 2, 0, 0);
    args.tokens = VECTOR(MOE_I64, 1, 1, 1, 4);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.maps.slot_offsets, 0, 0, 3, 3, 3, 4, 4);
        EXPECT(args.maps.token_of_row, 1, 4, 1, 1);
    }
}
END_TEST

static const struct {
    double tokens[4], counts[2];
} bad_tokens[] = {{{2, 0, 1, 0}, {2, 2}}, {{0, 1, 2, 3}, {1, 2}}, {{-1, 0, 0, 2}, {2, 1}}};

START_TEST(tokens_out_of_order_or_range_are_reported) {
    moe_plan_args args = plan(VECTOR(MOE_I32, 1, 0, 1, 0), 3, 2, 0, 0);
    args.tokens = fill(vector(MOE_I32, 4), bad_tokens[_i].tokens, 4);
    while (next_kernel(&args.op, MOE_INDEX_FAULT)) {
        EXPECT_ARRAY(args.maps.counts, bad_tokens[_i].counts);
        for (int token = 0; token <= 3; token++) {
            const double offset = get(args.maps.slot_offsets, token);
            REQUIRE(offset >= 0 && offset <= 4, "slot_offsets[%d] is %g", token, offset);
        }
    }
}
END_TEST

START_TEST(no_tokens_still_write_the_offsets) {
    moe_plan_args args = plan(_i ? vector(MOE_I32, 0) : matrix(MOE_I32, 0, 2), 2, 3, 0, 0);
    if (_i)
        args.tokens = vector(MOE_I32, 0);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.maps.counts, 0);
        EXPECT(args.maps.offsets, 0);
        if (_i)
            EXPECT(args.maps.slot_offsets, 0);
    }
}
END_TEST

/* An expert's rows hold its slots in ascending order and then padding, and the maps are inverses.
 */
static void expect_stable_sort(const moe_plan_args *args) {
    const moe_maps *maps = &args->maps;
    const int64_t top_k = args->ids.shape[1];
    const int64_t experts = maps->counts.shape[0];
    const int64_t align = args->align ? args->align : 1;
    const double *offsets = values_of(maps->offsets);
    double *seen = temporary(experts * sizeof *seen);
    int64_t placed = 0;

    for (int64_t slot = 0; slot < moe_elements(&args->ids); slot++) {
        const int64_t id = (int64_t)get(args->ids, slot);
        int64_t row = -1;
        if (id >= 0 && id < experts) {
            const double rank = seen[id]++;
            if (args->capacity == 0 || rank < args->capacity)
                row = (int64_t)(offsets[id] + rank);
        }
        REQUIRE(get(maps->row_of_slot, slot) == row, "slot %ld is not in row %ld", slot, row);
        if (row < 0)
            continue;
        placed++;
        REQUIRE((int64_t)get(maps->slot_of_row, row) == slot, "row %ld", row);
        REQUIRE((int64_t)get(maps->token_of_row, row) == slot / top_k, "row %ld", row);
    }
    EXPECT_ARRAY(maps->counts, seen);
    EXPECT(slice(maps->offsets, 0, 1), 0);
    for (int64_t id = 0; id < experts; id++) {
        const int64_t aligned = ((int64_t)seen[id] + align - 1) / align * align;
        REQUIRE(offsets[id + 1] - offsets[id] == (args->capacity ? args->capacity : aligned),
                "expert %ld", id);
    }
    int64_t empty = 0;
    for (int64_t row = 0; row < maps->slot_of_row.shape[0]; row++)
        empty += get(maps->slot_of_row, row) == -1 && get(maps->token_of_row, row) == -1;
    REQUIRE(placed + empty == maps->slot_of_row.shape[0], "a row is neither used nor -1");
}

static void expect_random_plan(int64_t tokens, int64_t top_k, int64_t experts, int layout) {
    const moe_tensor ids = matrix(random_below(2) ? MOE_I32 : MOE_I64, tokens, top_k);
    randomize_ints(ids, -1, random_below(4) ? experts : 1);
    const int32_t size = 1 + (int32_t)random_below(40);
    moe_plan_args args = plan(ids, tokens, experts, layout == 1 ? size : 0, layout == 2 ? size : 0);
    while (next_kernel(&args.op, MOE_OK))
        expect_stable_sort(&args);
}

START_TEST(a_plan_is_a_stable_sort) {
    static const int64_t experts[] = {1, 3, 60, 256, 1025, 2305};
    seed_random(_i);
    const int64_t tokens = 1 + random_below(_i % 2 ? 40 : 900);
    expect_random_plan(tokens, 1 + random_below(9), experts[_i / 3 % COUNT(experts)], _i % 3);
}
END_TEST

START_TEST(so_is_a_plan_of_many_tokens_or_experts) {
    expect_random_plan(65536, 3, _i ? MOE_MAX_EXPERTS : 60, _i);
}
END_TEST

static moe_plan_sorted_args sorted(moe_tensor order, int64_t rows) {
    return (moe_plan_sorted_args){
        OP(PLAN_SORTED), .order = order, .row_of_slot = matrix(MOE_I32, 2, 2),
        .slot_of_row = vector(MOE_I32, rows), .token_of_row = vector(MOE_I32, rows)};
}

START_TEST(a_finished_sort_gives_packed_padded_and_binned_maps) {
    moe_plan_sorted_args args = sorted(VECTOR(MOE_I64, 2, 3, 0, 1), 5);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.row_of_slot, 2, 3, 0, 1);
        EXPECT(args.token_of_row, 1, 1, 0, 0, -1);
    }
    args.ends = VECTOR(MOE_I32, 1, 1, 4);
    args.row_ends = VECTOR(MOE_I64, 3, 3, 6);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.row_of_slot, 4, 5, 0, 3);
        EXPECT(args.slot_of_row, 2, -1, -1, 3, 0);
    }
    args.row_ends = (moe_tensor){0};
    args.capacity = 2;
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.row_of_slot, 5, -1, 0, 4);
        EXPECT(args.slot_of_row, 2, -1, -1, -1, 3);
    }
}
END_TEST

START_TEST(a_wrong_sort_is_reported) {
    moe_plan_sorted_args args = sorted(VECTOR(MOE_I64, 2, 0x1p32, 0, 1), 4);
    while (next_kernel(&args.op, MOE_INDEX_FAULT))
        EXPECT(args.row_of_slot, 2, 3, 0, -1);
    args.order = VECTOR(MOE_I32, 2, 3, 0, 1);
    args.ends = VECTOR(MOE_I32, 4, 4, 4);
    args.row_ends = VECTOR(MOE_I32, 4, 5, 3);
    while (next_kernel(&args.op, MOE_INDEX_FAULT))
        EXPECT(args.row_of_slot, 2, 3, 0, 1);
}
END_TEST

static moe_plan_chunks_args chunks(moe_tensor sizes, moe_tensor order, int64_t rows) {
    return (moe_plan_chunks_args){OP(PLAN_CHUNKS), .sizes = sizes, .order = order,
                                  .destination = vector(MOE_I32, rows),
                                  .source = vector(MOE_I32, rows)};
}

START_TEST(chunks_move_and_the_tail_stays) {
    moe_plan_chunks_args args = chunks(VECTOR(MOE_I64, 2, 0, 3), VECTOR(MOE_I32, 2, 1, 0), 7);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(args.destination, 3, 4, 0, 1, 2, 5, 6);
        EXPECT(args.source, 2, 3, 4, 0, 1, 5, 6);
    }
    args = chunks(vector(MOE_I32, 0), vector(MOE_I32, 0), 2);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT(args.source, 0, 1);
}
END_TEST

static const struct {
    double sizes[3], order[3];
} bad_chunks[] = {
    {{1, 1, 1}, {0, 1, 1}},      {{1, 0, 1}, {0, 1, 3}},           {{1, 1, 1}, {0, -1, 2}},
    {{2, -1, 1}, {0, 1, 2}},     {{2, 2, 1}, {2, 1, 0}},           {{0x1p32, 1, 1}, {0, 1, 2}},
    {{1, 1, 1}, {0x1p32, 1, 2}}, {{0x1p62, 0x1p62, 1}, {0, 1, 2}},
};

START_TEST(bad_chunks_give_empty_maps_and_a_fault) {
    moe_plan_chunks_args args = chunks(fill(vector(MOE_I64, 3), bad_chunks[_i].sizes, 3),
                                       fill(vector(MOE_I64, 3), bad_chunks[_i].order, 3), 4);
    while (next_kernel(&args.op, MOE_INDEX_FAULT)) {
        EXPECT(args.destination, -1);
        EXPECT(args.source, -1);
    }
}
END_TEST

START_TEST(row_numbers_stay_exact_past_the_precision_of_f32) {
    const int64_t big = 8388608;
    moe_plan_chunks_args args = chunks(VECTOR(MOE_I32, big, 2), VECTOR(MOE_I32, 1, 0), big + 2);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT(slice(args.destination, big - 2, 4), big, big + 1, 0, 1);
        EXPECT(slice(args.source, 0, 3), big, big + 1, 0);
        EXPECT(slice(args.source, big, 2), big - 2, big - 1);
    }
}
END_TEST

START_TEST(there_may_be_more_chunks_than_experts) {
    const int64_t count = 300000;
    moe_plan_chunks_args args = chunks(vector(MOE_I32, count), vector(MOE_I32, count), count);
    for (int64_t chunk = 0; chunk < count; chunk++) {
        set(args.sizes, chunk, chunk % 2 ? 0 : 2);
        set(args.order, chunk, (double)(count - 1 - chunk));
    }
    while (next_kernel(&args.op, MOE_OK))
        for (int64_t row = 0; row < count; row++) {
            const double moved = (double)((count - 1 - row) ^ 1);
            REQUIRE(get(args.destination, row) == moved && get(args.source, row) == moved,
                    "row %d does not trade places with row %g", (int)row, moved);
        }
}
END_TEST

Suite *plans_suite(void) {
    Suite *suite = suite_create("plans");
    add_test(suite, packed_rows_follow_each_other);
    add_test(suite, aligned_rows_are_padded);
    add_test(suite, a_capacity_keeps_the_earliest_slots);
    add_loop(suite, an_expert_map_renumbers_and_drops, 2);
    add_loop(suite, a_wild_id_is_skipped_and_reported_once, COUNT(wild_ids));
    add_test(suite, ragged_tokens_may_have_no_slots);
    add_loop(suite, tokens_out_of_order_or_range_are_reported, COUNT(bad_tokens));
    add_loop(suite, no_tokens_still_write_the_offsets, 2);
    add_loop(suite, a_plan_is_a_stable_sort, 36);
    add_tagged_test(suite, so_is_a_plan_of_many_tokens_or_experts, 2, "long");
    add_loop(suite, unrouted_slots_can_follow_the_others, 2);
    add_test(suite, a_finished_sort_gives_packed_padded_and_binned_maps);
    add_test(suite, a_wrong_sort_is_reported);
    add_test(suite, chunks_move_and_the_tail_stays);
    add_loop(suite, bad_chunks_give_empty_maps_and_a_fault, COUNT(bad_chunks));
    add_tagged_test(suite, row_numbers_stay_exact_past_the_precision_of_f32, 1, "long");
    add_tagged_test(suite, there_may_be_more_chunks_than_experts, 1, "long");
    return suite;
}

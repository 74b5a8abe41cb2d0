/* Inputs that defeat the shortcuts of the portable kernels, and that random data seldom has. */
#include "suite.h"

enum { TOKENS = 48 };

/* One for each number of keys that a lane may hold, for each way to count lanes, and for a whole
 * block on a token. */
static const struct {
    int64_t experts;
    int32_t top_k;
} routers[] = {{4, 4},    {32, 32},   {60, 7},    {128, 8},   {255, 8},  {256, 1},
               {512, 10}, {1024, 32}, {1100, 40}, {300, 130}, {2900, 20}};

/* The best K of each row, found by K passes over it. */
static double *best_ids(moe_tensor keys, int32_t top_k) {
    const int64_t experts = keys.shape[1];
    double *ids = temporary(sizeof *ids * TOKENS * top_k);
    for (int64_t token = 0; token < TOKENS; token++) {
        bool *taken = temporary(experts * sizeof *taken);
        for (int32_t k = 0; k < top_k; k++) {
            int64_t best = -1;
            for (int64_t expert = 0; expert < experts; expert++)
                if (!taken[expert] && (best < 0 || get(keys, token * experts + expert) >
                                                       get(keys, token * experts + best)))
                    best = expert;
            taken[best] = true;
            ids[token * top_k + k] = (double)best;
        }
    }
    return ids;
}

static void expect_best(moe_tensor logits, int32_t top_k) {
    moe_route_args args = {OP(ROUTE), .routing = {.top_k = top_k}, .logits = logits,
                           .ids = matrix(MOE_I32, TOKENS, top_k),
                           .weights = matrix(MOE_F32, TOKENS, top_k)};
    const double *want = best_ids(logits, top_k);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ARRAY(args.ids, want);
}

/* Runs of one to four values, of either sign, that differ in their last two bits or not at all. */
static void fill_with_near_ties(moe_tensor row, int64_t length, int run, double sign) {
    const int64_t shift = random_below(length);
    for (int64_t i = 0; i < length; i++) {
        const int64_t step = i / run;
        set(row, (i * 7 + shift) % length,
            sign * (1 + (double)step / 2048 + ldexp((double)random_below(4), -23)));
    }
}

START_TEST(logits_that_differ_in_their_last_bits_rank_exactly) {
    const moe_tensor logits = matrix(MOE_F32, TOKENS, routers[_i].experts);
    for (int token = 0; token < TOKENS; token++)
        fill_with_near_ties(slice(logits, token, 1), routers[_i].experts, 1 + token % 4,
                            token % 8 < 4 ? 1 : -1);
    expect_best(logits, routers[_i].top_k);
}
END_TEST

START_TEST(keys_that_differ_in_their_last_bits_rank_exactly) {
    const int64_t experts = routers[_i].experts;
    const int32_t top_k = routers[_i].top_k;
    moe_route_args args = {OP(ROUTE),
                           .routing = {.top_k = top_k, .score = MOE_SIGMOID},
                           .logits = FILL(matrix(MOE_F32, TOKENS, experts), -1000),
                           .bias = vector(MOE_F32, experts),
                           .ids = matrix(MOE_I32, TOKENS, top_k),
                           .weights = matrix(MOE_F32, TOKENS, top_k)};
    fill_with_near_ties(args.bias, experts, 2, 1);
    const moe_tensor keys = like(args.logits, MOE_F32); /* every score is 0 */
    for (int64_t at = 0; at < TOKENS * experts; at++)
        set(keys, at, get(args.bias, at % experts));
    const double *want = best_ids(keys, top_k);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ARRAY(args.ids, want);
}
END_TEST

/* The best lie 32 apart, in one lane; or all but a few are masked, and -inf has to be chosen. */
START_TEST(the_best_may_share_a_lane_or_be_too_few) {
    const int64_t experts = routers[_i].experts;
    const moe_tensor logits = randomize(matrix(MOE_F32, TOKENS, experts), 1);
    for (int64_t at = 0; at < TOKENS * experts; at++) {
        const int64_t token = at / experts;
        if (at % experts % 32 != token % 32)
            set(logits, at, token % 2 ? -INFINITY : get(logits, at) - 8);
    }
    expect_best(logits, routers[_i].top_k);
}
END_TEST

int main(void) {
    Suite *suite = suite_create("shortcuts");
    add_loop(suite, logits_that_differ_in_their_last_bits_rank_exactly, COUNT(routers));
    add_loop(suite, keys_that_differ_in_their_last_bits_rank_exactly, COUNT(routers));
    add_loop(suite, the_best_may_share_a_lane_or_be_too_few, COUNT(routers));
    return run_suites((Suite *const[]){suite, NULL});
}

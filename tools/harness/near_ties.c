/* Finds the tokens whose experts two right kernels could choose differently. */
#include "inputs.h"

#include <stdlib.h>

/* A logit moves by this when near-ties are sought: far more than the error of any f32 sum. */
#define NUDGE 3e-4

static bool compute_logits(const call *of, const char *image, const moe_tensor *logits) {
    const moe_matmul_args product = {{sizeof product, MOE_OP_MATMUL},
                                     .x = view(call_operand(of, "x"), image),
                                     .w = view(call_operand(of, "router"), image),
                                     .bias = view(call_operand(of, "router_bias"), image),
                                     .out = *logits};
    if (moe_present(&product.x))
        return run_on_host(&product.op);
    const moe_tensor given = view(call_operand(of, "logits"), image);
    copy_tensor(logits, &given);
    return true;
}

/* Routes the logits as they are, and then nudged both ways along two random directions. */
bool find_near_ties(const call *of, const char *image, bool *marked) {
    const test_case *spec = &of->spec;
    const moe_mem none = {0};
    memset(marked, 0, (size_t)spec->tokens);
    /* sigmoid(x) + sigmoid(-x) is 1 for every x, so rounding alone orders such groups. */
    const bool sums_tie =
        spec->routing.score == MOE_SIGMOID && spec->routing.group_score == MOE_GROUP_TOP2;
    const bool exact_keys =
        !case_has(spec, "x") && !case_has(spec, "bias") &&
        (spec->routing.groups <= 1 || (spec->values == VALUES_TIES && !sums_tie));
    if (!call_routes(of) || exact_keys)
        return true;

    const moe_tensor logits = with_memory(moe_matrix(none, MOE_F32, spec->tokens, spec->experts));
    const moe_tensor ids =
        with_memory(moe_matrix(none, MOE_I32, spec->tokens, spec->routing.top_k));
    const moe_route_args route = {
        {sizeof route, MOE_OP_ROUTE},
        spec->routing,
        with_memory(logits),
        view(call_operand(of, "bias"), image),
        with_memory(ids),
        .weights = with_memory(moe_matrix(none, MOE_F32, ids.shape[0], ids.shape[1]))};
    const float *plain = logits.mem.handle;
    float *nudged = route.logits.mem.handle;
    bool ok = compute_logits(of, image, &logits);
    for (int trial = 0; ok && trial < 5; trial++) {
        rng random = rng_for((uint64_t)(trial + 1) / 2, "nudges");
        const double reach = trial == 0 ? 0 : trial % 2 ? NUDGE : -NUDGE;
        for (int64_t i = 0; i < moe_elements(&logits); i++)
            nudged[i] = (float)(plain[i] + reach * (2 * rng_uniform(&random) - 1));
        ok = run_on_host(&route.op);
        if (trial == 0)
            copy_tensor(&ids, &route.ids);
        for (int64_t token = 0; token < spec->tokens; token++)
            marked[token] |= memcmp(element_at(&ids, token, 0), element_at(&route.ids, token, 0),
                                    (size_t)ids.shape[1] * sizeof(int32_t)) != 0;
    }
    void *const temporaries[] = {logits.mem.handle, ids.mem.handle, nudged, route.ids.mem.handle,
                                 route.weights.mem.handle};
    for (size_t i = 0; i < COUNT_OF(temporaries); i++)
        free(temporaries[i]);
    return ok;
}

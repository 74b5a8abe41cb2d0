/* layer and experts against the naive layer, and their gradients against its finite differences. */
#include "naive.h"
#include "training.h"

#include <string.h>

typedef struct model {
    int32_t dtype;
    int64_t tokens, hidden, width, experts;
    moe_routing routing;
    moe_activation activation;
    bool b1, b2, transposed, mapped, misaligned;
} model;

/* Clamps and relu stay in f32: rounding h to 16 bits moves some of it across their corners. */
/* clang-format off */
static const model models[] = {
    {MOE_F32, 7, 5, 3, 4, .routing = {.top_k = 2}},
    {MOE_F32, 9, 6, 7, 5, {.top_k = 3, .renormalize = 1},
     {.gate_layout = MOE_GATE_INTERLEAVED, .alpha = 1.702F, .beta = 1, .limit = 0.8F},
     .b1 = true, .b2 = true, .transposed = true},
    {MOE_F32, 8, 5, 1, 6, {.top_k = 2, .score = MOE_SIGMOID, .renormalize = 1, .scale = 2.5F},
     {.function = MOE_RELU, .gate_layout = MOE_GATE_NONE},
     .b2 = true, .mapped = true, .misaligned = true},
    {MOE_F32, 6, 4, 5, 4, {.top_k = 4, .score = MOE_SQRT_SOFTPLUS, .scale = 1.5F},
     {.function = MOE_GELU}, .b1 = true},
    {MOE_F32, 5, 1, 2, 3, {.top_k = 2, .renormalize = 1, .replay = 1},
     .activation = {.function = MOE_GELU_TANH}},
    {MOE_BF16, 20, 64, 32, 8, .routing = {.top_k = 2, .renormalize = 1}},
    {MOE_BF16, 3, 128, 64, 8, {.top_k = 3, .score = MOE_SIGMOID},
     {.gate_layout = MOE_GATE_INTERLEAVED, .alpha = 1.702F, .beta = 1},
     .b1 = true, .b2 = true, .transposed = true},
    {MOE_F16, 17, 40, 24, 6, {.top_k = 2},
     {.function = MOE_RELU2, .gate_layout = MOE_GATE_NONE}, .b1 = true, .mapped = true},
    {MOE_F16, 4, 5, 96, 3, {.top_k = 2}, {.function = MOE_GELU_TANH}, .misaligned = true},
};
/* clang-format on */

/* A layer rounds three or four times on the way to any result. */
static double tolerance(const model *m) { return 3 * rounding_error(m->dtype); }

static int64_t local_experts(const model *m) { return m->mapped ? m->experts / 2 : m->experts; }

static moe_tensor random_weights(const model *m, int64_t out, int64_t in) {
    const int64_t count = local_experts(m);
    return randomize(m->transposed ? moe_transposed(matrices(m->dtype, count, in, out))
                                   : matrices(m->dtype, count, out, in),
                     1 / sqrt((double)in));
}

static moe_tensor random_rows(const model *m, int64_t rows, int64_t columns) {
    return randomize(narrowed(matrix(m->dtype, rows, columns + 8), columns), 1);
}

/* The inputs that layer and experts share, for both sides. The odd experts are the local ones. */
static moe_experts_args draw(const model *m, naive *layer) {
    if (m->misaligned)
        misalign_tensors();
    const int64_t h_width = m->activation.gate_layout == MOE_GATE_NONE ? m->width : 2 * m->width;
    moe_experts_args args = {OP(EXPERTS), .activation = m->activation};
    args.x = random_rows(m, m->tokens, m->hidden);
    args.out = like(args.x, m->dtype);
    args.params.w1 = random_weights(m, h_width, m->hidden);
    args.params.w2 = random_weights(m, m->hidden, m->width);
    if (m->b1)
        args.params.b1 = random_rows(m, local_experts(m), h_width);
    if (m->b2)
        args.params.b2 = random_rows(m, local_experts(m), m->hidden);
    if (m->mapped) {
        args.expert_map = FILL(vector(MOE_I32, m->experts), -1);
        for (int64_t local = 0; local < local_experts(m); local++)
            set(args.expert_map, m->experts - 1 - 2 * local, (double)local);
    }
    *layer = (naive){.tokens = m->tokens,
                     .hidden = m->hidden,
                     .width = m->width,
                     .experts = m->experts,
                     .slots = m->tokens * m->routing.top_k,
                     .routing = m->routing,
                     .activation = m->activation,
                     .x = values_of(args.x),
                     .w1 = values_of(args.params.w1),
                     .b1 = values_of(args.params.b1),
                     .w2 = values_of(args.params.w2),
                     .b2 = values_of(args.params.b2),
                     .expert_map = values_of(args.expert_map),
                     .dout = values_of(random_rows(m, m->tokens, m->hidden)),
                     .out = values_of(args.out)};
    return args;
}

static moe_tensor dout_of(const model *m, const naive *layer) {
    return fill(matrix(m->dtype, m->tokens, m->hidden), layer->dout, m->tokens * m->hidden);
}

/* ---- Gradients ---- */

enum { SAMPLES = 24 };

/* What a gradient must be at some of its elements, or at all of a small one's. */
typedef struct slopes {
    const char *name;
    moe_tensor *tensor;
    double *parameter;
    bool accumulates;
    int64_t count, at[SAMPLES];
    double want[SAMPLES];
} slopes;

#define SLOPES(gradient, values, adds)                                                             \
    { .name = #gradient, .tensor = &(gradient), .parameter = (values), .accumulates = (adds) }

static void measure(slopes *gradient, naive *layer) {
    const int64_t elements = moe_elements(gradient->tensor);
    gradient->count = elements < SAMPLES ? elements : SAMPLES;
    for (int64_t i = 0; i < gradient->count; i++) {
        gradient->at[i] = elements <= SAMPLES ? i : random_below(elements);
        gradient->want[i] = naive_slope(layer, gradient->parameter + gradient->at[i]);
    }
}

static void expect_slopes(const slopes *gradient, double start, double tolerance) {
    const place where = {__FILE__, __LINE__, gradient->name};
    double got[SAMPLES];
    for (int64_t i = 0; i < gradient->count; i++)
        got[i] = get(*gradient->tensor, gradient->at[i]) - start;
    expect_near(where, got, gradient->want, gradient->count, gradient->count, tolerance);
    for (int64_t at = 0; at < moe_elements(gradient->tensor); at++)
        if (!isfinite(get(*gradient->tensor, at)))
            fail_at(where, "element %ld is not finite", at);
}

/* Asks for the gradients from `first` up to `end`, and leaves the others absent. */
static void expect_some(const moe_op *op, int32_t *accumulate, slopes *gradients,
                        const moe_tensor *wanted, int count, int first, int end, double tolerance) {
    const double start = 0.5;
    for (int i = 0; i < count; i++) {
        const bool adds = *accumulate && gradients[i].accumulates;
        *gradients[i].tensor = (moe_tensor){0};
        if (i >= first && i < end)
            *gradients[i].tensor =
                FILL(like(wanted[i], adds ? MOE_F32 : wanted[i].dtype), adds ? start : NAN);
    }
    while (next_kernel(op, MOE_OK))
        for (int i = first; i < end; i++)
            expect_slopes(&gradients[i], *accumulate && gradients[i].accumulates ? start : 0,
                          tolerance);
}

/* All the gradients at once; then added to f32 buffers; then, if asked, each one alone. */
static void expect_gradients(const model *m, naive *layer, const moe_op *op, int32_t *accumulate,
                             slopes *gradients, int count, bool each_alone) {
    moe_tensor *wanted = temporary(count * sizeof *wanted);
    for (int i = 0; i < count; i++) {
        measure(&gradients[i], layer);
        wanted[i] = *gradients[i].tensor;
    }
    for (*accumulate = 0; *accumulate < 2; ++*accumulate)
        expect_some(op, accumulate, gradients, wanted, count, 0, count, tolerance(m));
    *accumulate = 0;
    for (int i = 0; each_alone && i < count; i++)
        if (moe_present(&wanted[i]))
            expect_some(op, accumulate, gradients, wanted, count, i, i + 1, tolerance(m));
}

/* ---- layer ---- */

static moe_layer_args draw_layer(const model *m, naive *layer) {
    const moe_experts_args experts = draw(m, layer);
    moe_layer_args args = {OP(LAYER),
                           .routing = m->routing,
                           .activation = m->activation,
                           .x = experts.x,
                           .params = experts.params,
                           .out = experts.out,
                           .expert_map = experts.expert_map};
    args.router = randomize(m->transposed ? moe_transposed(matrix(m->dtype, m->hidden, m->experts))
                                          : matrix(m->dtype, m->experts, m->hidden),
                            1 / sqrt((double)m->hidden));
    if (m->b1)
        args.router_bias = randomize(vector(m->dtype, m->experts), 1);
    if (m->routing.score != MOE_SOFTMAX)
        args.bias = randomize(vector(MOE_F32, m->experts), 0.2);
    const moe_tensor ids =
        randomize_ints(matrix(MOE_I64, m->tokens, m->routing.top_k), 0, m->experts - 1);

    layer->router = values_of(args.router);
    layer->router_bias = values_of(args.router_bias);
    layer->bias = values_of(args.bias);
    layer->ids = values_of(ids);
    layer->weights = temporary(layer->slots * sizeof(double));
    layer->logits = temporary(m->tokens * m->experts * sizeof(double));
    if (m->routing.replay)
        args.ids = ids;
    else
        naive_choose(layer);
    naive_loss(layer);
    return args;
}

START_TEST(layer_matches_the_naive_layer) {
    const model *m = &models[_i];
    naive layer;
    moe_layer_args args = draw_layer(m, &layer);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROWS_NEAR(args.out, layer.out, tolerance(m));

    keep_for_backward(&args);
    args.out = like(args.out, m->dtype);
    while (next_kernel(&args.op, MOE_OK)) {
        EXPECT_ROWS_NEAR(args.logits, layer.logits, rounding_error(MOE_F32));
        EXPECT_ARRAY(args.ids, layer.ids);
        EXPECT_ROWS_NEAR(args.weights, layer.weights, rounding_error(MOE_F32));
        EXPECT_ROWS_NEAR(args.out, layer.out, tolerance(m));
    }

    moe_layer_grad_args back = layer_backward(&args, dout_of(m, &layer), m->dtype);
    if (m->b2)
        back.dlogits = randomize(like(args.logits, MOE_F32), 1);
    layer.dlogits = values_of(back.dlogits);
    slopes gradients[] = {SLOPES(back.dx, layer.x, false),
                          SLOPES(back.drouter, layer.router, true),
                          SLOPES(back.drouter_bias, layer.router_bias, true),
                          SLOPES(back.dparams.w1, layer.w1, true),
                          SLOPES(back.dparams.b1, layer.b1, true),
                          SLOPES(back.dparams.w2, layer.w2, true),
                          SLOPES(back.dparams.b2, layer.b2, true)};
    expect_gradients(m, &layer, &back.op, &back.accumulate, gradients, COUNT(gradients), m->b2);
}
END_TEST

START_TEST(a_hundred_runs_give_the_same_bits) {
    const model m = {MOE_BF16, 300, 64, 32, 8, .routing = {.top_k = 4}};
    naive layer;
    moe_layer_args args = draw_layer(&m, &layer);
    keep_for_backward(&args);
    moe_layer_grad_args back = layer_backward(&args, dout_of(&m, &layer), MOE_F32);
    const moe_exec forward_exec = exec_for(&args.op, NULL);
    const moe_exec back_exec = exec_for(&back.op, NULL);
    upload_operands(&args.op);
    upload_operands(&back.op);

    const moe_tensor results[] = {args.out, back.dx, back.drouter, back.dparams.w1,
                                  back.dparams.w2};
    void *first[COUNT(results)];
    for (int run = 0; run < 100; run++) {
        REQUIRE_OK(moe_layer(device, &args, &forward_exec));
        REQUIRE_OK(moe_layer_grad(device, &back, &back_exec));
        for (int i = 0; i < COUNT(results); i++) {
            download(results[i]);
            const buffer memory = buffer_of(results[i]);
            if (run == 0)
                first[i] = memcpy(temporary(memory.bytes), memory.host, memory.bytes);
            REQUIRE(memcmp(first[i], memory.host, memory.bytes) == 0, "result %d, run %d", i, run);
        }
    }
    EXPECT_ROWS_NEAR(args.out, layer.out, tolerance(&m));
}
END_TEST

/* ---- experts ---- */

typedef enum routing_form { IDS, RAGGED, PADDED_PLAN, GROUPED, ROUTING_FORMS } routing_form;

/* Consecutive tokens share an expert, and the last has none. */
static void group_tokens(const model *m, moe_experts_args *args, naive *layer) {
    const int64_t experts = local_experts(m);
    args->expert_map = (moe_tensor){0};
    args->maps.offsets = FILL(vector(MOE_I32, experts + 1), 0);
    layer->expert_map = NULL;
    layer->routing.top_k = 1;
    layer->slots = m->tokens;
    layer->ids = values_of(FILL(vector(MOE_I32, m->tokens), -1));
    for (int64_t token = 0; token < m->tokens - 1; token++) {
        const int64_t expert = token * token * experts / (m->tokens * m->tokens);
        layer->ids[token] = (double)expert;
        for (int64_t later = expert + 1; later <= experts; later++)
            set(args->maps.offsets, later, (double)token + 1);
    }
}

static void draw_ids(const model *m, routing_form routing, moe_experts_args *args, naive *layer) {
    args->ids = matrix(MOE_I32, m->tokens, m->routing.top_k);
    if (routing == RAGGED) {
        args->ids = vector(MOE_I64, layer->slots);
        args->tokens = like(args->ids, MOE_I64);
        for (int64_t slot = 0; slot < layer->slots; slot++) {
            const int64_t token = slot * slot * m->tokens / (layer->slots * layer->slots);
            set(args->tokens, slot, token == 1 ? 0 : (double)token);
        }
    }
    layer->ids = values_of(randomize_ints(args->ids, -1, m->experts));
    layer->token_of_slot = values_of(args->tokens);
    if (routing != PADDED_PLAN)
        return;

    const int32_t align = 4;
    moe_plan_args plan = {
        OP(PLAN), .align = align, .ids = args->ids, .expert_map = args->expert_map,
        .maps = new_maps(args->ids, m->tokens, local_experts(m),
                         moe_plan_rows(layer->slots, local_experts(m), align, 0))};
    run_best(&plan.op);
    args->maps = plan.maps;
    args->ids = args->expert_map = (moe_tensor){0};
}

START_TEST(experts_match_the_naive_layer) {
    const model *m = &models[_i / ROUTING_FORMS];
    const routing_form routing = _i % ROUTING_FORMS;
    naive layer;
    moe_experts_args args = draw(m, &layer);
    if (routing == GROUPED)
        group_tokens(m, &args, &layer);
    else
        draw_ids(m, routing, &args, &layer);
    if (_i % 3 != 0)
        args.weights = randomize(routing == GROUPED || routing == RAGGED
                                     ? vector(MOE_F32, layer.slots)
                                     : matrix(MOE_F32, m->tokens, m->routing.top_k),
                                 1);
    layer.weights = values_of(args.weights);
    naive_loss(&layer);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROWS_NEAR(args.out, layer.out, tolerance(m));

    if (moe_present(&args.ids))
        args.maps = new_maps(args.ids, m->tokens, local_experts(m), layer.slots);
    args.h = matrix(m->dtype, routing == GROUPED ? m->tokens : args.maps.token_of_row.shape[0],
                    args.params.w1.shape[1]);
    args.out = like(args.out, m->dtype);
    while (next_kernel(&args.op, MOE_OK))
        EXPECT_ROWS_NEAR(args.out, layer.out, tolerance(m));

    moe_experts_grad_args back = experts_backward(&args, dout_of(m, &layer), m->dtype);
    slopes gradients[] = {
        SLOPES(back.dx, layer.x, false),         SLOPES(back.dweights, layer.weights, false),
        SLOPES(back.dparams.w1, layer.w1, true), SLOPES(back.dparams.b1, layer.b1, true),
        SLOPES(back.dparams.w2, layer.w2, true), SLOPES(back.dparams.b2, layer.b2, true)};
    expect_gradients(m, &layer, &back.op, &back.accumulate, gradients, COUNT(gradients),
                     m->b2 && m->dtype == MOE_F32);
}
END_TEST

Suite *recipes_suite(void) {
    Suite *suite = suite_create("recipes");
    add_loop(suite, layer_matches_the_naive_layer, COUNT(models));
    add_loop(suite, experts_match_the_naive_layer, COUNT(models) * ROUTING_FORMS);
    add_tagged_test(suite, a_hundred_runs_give_the_same_bits, 1, "long");
    return suite;
}

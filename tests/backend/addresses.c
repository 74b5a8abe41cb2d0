/* Elements further than 2^31 from a tensor's start. Only the rows in use are touched, but the
 * device must allocate 4 GiB at once, so these tests are tagged "huge". */
#include "toy.h"
#include "training.h"

#include <string.h>

static const int64_t FAR = INT64_C(1) << 30;
static const form shape = {MOE_BF16, 128};

enum { ROWS = 3, SPACING = 1 << 17 };

/* Several tensors share one allocation, SPACING bytes apart, each with ROWS rows FAR apart. */
typedef struct far_memory {
    moe_mem mem;
    int count;
    moe_tensor near[16], far[16];
} far_memory;

static moe_tensor move_far(far_memory *memory, moe_tensor near) {
    moe_tensor far = near;
    far.mem = (moe_mem){memory->mem.handle, memory->mem.offset + (uint64_t)memory->count * SPACING};
    far.stride[0] = FAR;
    memory->near[memory->count] = near;
    memory->far[memory->count++] = far;
    return far;
}

static void copy_rows(const far_memory *memory, bool to_device) {
    for (int i = 0; i < memory->count; i++)
        for (int64_t row = 0; row < ROWS; row++) {
            const moe_tensor near = slice(memory->near[i], row, 1);
            const moe_mem far = slice(memory->far[i], row, 1).mem;
            void *host = buffer_of(near).host + byte_offset(near, 0);
            const uint64_t bytes = near.stride[0] * moe_dtype_bytes(near.dtype);
            REQUIRE_OK(to_device ? moe_upload(device, NULL, far, host, bytes)
                                 : moe_download(device, NULL, host, far, bytes));
        }
}

static void run_pinned(const moe_op *op, const char *pin) {
    const moe_exec exec = exec_for(op, usable_pin(op, pin));
    REQUIRE_OK(moe_run(device, op, &exec));
    REQUIRE_OK(moe_sync(device, NULL));
}

/* Tokens, rows and experts are all far apart, and so are the gradients. */
static void expect_far_training_step(moe_mem mem, const char *pin) {
    moe_experts_args args = toy_experts(shape, ROWS, FILL(matrix(MOE_I32, ROWS, 1), 1, 0, 2));
    FILL(args.x, 1, 2, 3);
    args.maps = new_maps(args.ids, ROWS, ROWS, ROWS);
    args.h = matrix(shape.dtype, ROWS, 2 * shape.width);
    const moe_experts_grad_args near =
        experts_backward(&args, FILL(like(args.x, shape.dtype), 1), shape.dtype);
    const moe_tensor out = args.out;

    far_memory memory = {.mem = mem};
    moe_experts_grad_args back = near;
    back.x = args.x = move_far(&memory, args.x);
    back.h = args.h = move_far(&memory, args.h);
    back.params.w1 = args.params.w1 = move_far(&memory, args.params.w1);
    back.params.w2 = args.params.w2 = move_far(&memory, args.params.w2);
    args.out = move_far(&memory, out);
    back.dout = move_far(&memory, near.dout);
    back.dx = move_far(&memory, near.dx);
    back.dparams.w1 = move_far(&memory, near.dparams.w1);
    back.dparams.w2 = move_far(&memory, near.dparams.w2);
    upload(args.ids);
    copy_rows(&memory, true);
    run_pinned(&args.op, pin);
    run_pinned(&back.op, pin);
    copy_rows(&memory, false);

    EXPECT(out, 2, 4, 27);
    EXPECT(near.dx, 4, 4, 18);
    EXPECT(near.dparams.w1, 4, 2, 27);
    EXPECT(near.dparams.w2, 4, 1, 9);
}

/* A layer that keeps nothing, which decode kernels take. Token t's only 1 picks expert 2 - t. */
static void expect_far_inference(moe_mem mem, const char *pin) {
    const moe_tensor x = FILL(matrix(shape.dtype, ROWS, shape.width), 0);
    const moe_tensor router = FILL(like(x, shape.dtype), 0);
    const moe_tensor out = like(x, shape.dtype);
    const moe_params params = toy_params(shape, ROWS);
    double *want = values_of(x);
    for (int64_t token = 0; token < ROWS; token++) {
        set(x, token * shape.width + token, 1);
        set(router, (2 - token) * shape.width + token, 1);
        want[token * shape.width + token] = (double)(3 - token);
    }
    far_memory memory = {.mem = mem};
    moe_layer_args args = {OP(LAYER), .routing = {.top_k = 1, .renormalize = 1},
                           .activation = {.function = MOE_RELU}};
    args.x = move_far(&memory, x);
    args.router = move_far(&memory, router);
    args.params.w1 = move_far(&memory, params.w1);
    args.params.w2 = move_far(&memory, params.w2);
    args.out = move_far(&memory, out);
    copy_rows(&memory, true);
    run_pinned(&args.op, pin);
    copy_rows(&memory, false);
    EXPECT_ARRAY(out, want);
}

static void expect_far_rows(moe_mem mem, const char *pin) {
    far_memory memory = {.mem = mem};
    const moe_tensor x = FILL(matrix(shape.dtype, ROWS, shape.width), 0);
    for (int64_t row = 0; row < ROWS; row++)
        set(x, row * shape.width + 10 + row, (double)row + 1);
    const moe_tensor copy = like(x, shape.dtype);
    const moe_tensor order = VECTOR(MOE_I32, 2, 1, 0);
    moe_gather_args gather = {OP(GATHER), .src = move_far(&memory, x), .index = order,
                              .out = move_far(&memory, copy)};
    moe_route_args route = {OP(ROUTE), .routing = {.top_k = 1}, .logits = gather.src,
                            .ids = matrix(MOE_I32, ROWS, 1), .weights = matrix(MOE_F32, ROWS, 1)};
    moe_combine_wgrad_args dots = {OP(COMBINE_WGRAD), .src = gather.src,
                                   .row_of_slot = moe_matrix(order.mem, MOE_I32, ROWS, 1),
                                   .dout = gather.out, .dweights = route.weights};
    upload(order);
    copy_rows(&memory, true);
    run_pinned(&gather.op, pin);
    run_pinned(&route.op, pin);
    run_pinned(&dots.op, pin);
    download(route.ids);
    download(dots.dweights);
    EXPECT(route.ids, 10, 11, 12);
    EXPECT(dots.dweights, 9, 4, 1);
}

static void (*const far_calls[])(moe_mem mem, const char *pin) = {
    expect_far_training_step, expect_far_inference, expect_far_rows};

START_TEST(rows_and_experts_may_lie_far_apart) {
    const moe_mem mem = device_memory((ROWS - 1) * FAR * 2 + 16 * (int64_t)SPACING);
    for (int pin = 0; pin < pin_count(); pin++)
        far_calls[_i](mem, pin_at(pin));
}
END_TEST

START_TEST(a_gather_may_write_more_than_2_to_the_31_elements) {
    enum { MANY = 524289, WIDTH = 4096 };
    const moe_tensor last = matrix(MOE_U8, 1, WIDTH);
    moe_gather_args args = {
        OP(GATHER), .src = FILL(matrix(MOE_U8, 2, WIDTH), 3, 7),
        .index = FILL(vector(MOE_I32, MANY), 0),
        .out = moe_matrix(device_memory((int64_t)MANY * WIDTH), MOE_U8, MANY, WIDTH)};
    set(args.index, MANY - 1, 1);
    upload(args.src);
    upload(args.index);
    void *host = buffer_of(last).host + byte_offset(last, 0);
    const char *kernel;
    for (uint32_t i = 0; (kernel = moe_kernel_name(device, MOE_OP_GATHER, i)); i++) {
        if (!usable_pin(&args.op, kernel))
            continue;
        REQUIRE_OK(moe_upload(device, NULL, slice(args.out, MANY - 1, 1).mem,
                              memset(host, 0, WIDTH), WIDTH));
        run_pinned(&args.op, kernel);
        REQUIRE_OK(moe_download(device, NULL, host, slice(args.out, MANY - 1, 1).mem, WIDTH));
        EXPECT(last, 7);
        REQUIRE_OK(moe_download(device, NULL, host, args.out.mem, WIDTH));
        EXPECT(last, 3);
    }
}
END_TEST

Suite *addresses_suite(void) {
    Suite *suite = suite_create("addresses");
    add_tagged_test(suite, rows_and_experts_may_lie_far_apart, COUNT(far_calls), "huge");
    add_tagged_test(suite, a_gather_may_write_more_than_2_to_the_31_elements, 1, "huge");
    return suite;
}

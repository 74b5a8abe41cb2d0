/* One MoE layer on the best device there is: 2 tokens, each sent to 2 of 3 SwiGLU experts. */
#include <err.h>
#include <moe/moe.h>
#include <stdio.h>

enum { T = 2, H = 2, I = 1, E = 3, K = 2 };
static moe_device *device;

static void check(moe_status status) {
    if (status != MOE_OK)
        errx(1, "%s", moe_last_error());
}

static moe_mem on_device(const float *values, size_t bytes) {
    moe_mem mem;
    check(moe_alloc(device, bytes, &mem));
    check(moe_upload(device, NULL, mem, values, bytes));
    return mem;
}

int main(void) {
    float x[] = {1, 0, 0, 1}, router[] = {2, 0, 1, 1, 0, 2}, out[T * H] = {0};
    float w1[] = {1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3}, w2[] = {1, -1, 1, -1, 1, -1};
    check(moe_open(NULL, NULL, &device));
    moe_layer_args layer = {.op = {sizeof layer, MOE_OP_LAYER}, .routing.top_k = K};
    layer.x = moe_matrix(on_device(x, sizeof x), MOE_F32, T, H);
    layer.router = moe_matrix(on_device(router, sizeof router), MOE_F32, E, H);
    layer.params.w1 = moe_matrices(on_device(w1, sizeof w1), MOE_F32, E, I + I, H);
    layer.params.w2 = moe_matrices(on_device(w2, sizeof w2), MOE_F32, E, H, I);
    layer.out = moe_matrix(on_device(out, sizeof out), MOE_F32, T, H);
    moe_choice needs;
    check(moe_query(device, &layer.op, NULL, &needs));
    moe_exec exec = {.workspace_bytes = needs.workspace_bytes};
    check(moe_alloc(device, exec.workspace_bytes, &exec.workspace));
    check(moe_layer(device, &layer, &exec));
    check(moe_download(device, NULL, out, layer.out.mem, sizeof out));
    printf("%s: %.3f %.3f, %.3f %.3f\n", moe_describe(device).name, out[0], out[1], out[2], out[3]);
}

/* The yardstick for the opencl backend in f32: the layer's products as a loop of CLBlast calls over
 * the experts, on equal groups, with no routing, activation or combine.
 *
 *     clblast_yardstick T H I E K
 *
 * It runs on the first device of the first platform. Compare it with `moe bench` on that device. */
#define CL_TARGET_OPENCL_VERSION 120
#include <clblast_c.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* y = x w^T for one expert, and the buffers that hold all the experts' x, w and y. */
typedef struct linear {
    size_t rows, in, out;
    cl_mem x, w, y;
} linear;

static cl_context context;
static cl_command_queue queue;
static cl_mem workspace; /* CLBlast would otherwise allocate in every call */

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "clblast_yardstick: %s\n", what);
        exit(EXIT_FAILURE);
    }
}

static void open_queue(void) {
    cl_platform_id platform = NULL;
    cl_device_id id = NULL;
    require(!clGetPlatformIDs(1, &platform, NULL) &&
                !clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &id, NULL),
            "there is no OpenCL device");
    context = clCreateContext(NULL, 1, &id, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, id, 0, NULL);
    require(queue, "the device did not open");
}

/* Random values for one expert, repeated for the rest. */
static cl_mem random_buffer(size_t count, size_t experts) {
    const size_t bytes = count * sizeof(float);
    float *values = malloc(bytes);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, bytes * experts, NULL, NULL);
    require(values && buffer, "out of memory");
    for (size_t i = 0; i < count; i++)
        values[i] = (float)drand48() - 0.5F;
    cl_int code = clEnqueueWriteBuffer(queue, buffer, CL_TRUE, 0, bytes, values, 0, NULL, NULL);
    for (size_t expert = 1; expert < experts && !code; expert++)
        code = clEnqueueCopyBuffer(queue, buffer, buffer, 0, expert * bytes, bytes, 0, NULL, NULL);
    require(!code, "out of device memory");
    free(values);
    return buffer;
}

static linear new_linear(size_t rows, size_t in, size_t out, size_t experts) {
    return (linear){rows,
                    in,
                    out,
                    random_buffer(rows * in, experts),
                    random_buffer(out * in, experts),
                    random_buffer(rows * out, experts)};
}

/* c[m,n] = a[m,k] b[k,n], where a or b may be stored transposed. */
static void product(size_t expert, size_t m, size_t n, size_t k, cl_mem a, bool a_transposed,
                    cl_mem b, bool b_transposed, cl_mem c) {
    const CLBlastStatusCode code = CLBlastSgemmWithTempBuffer(
        CLBlastLayoutRowMajor, a_transposed ? CLBlastTransposeYes : CLBlastTransposeNo,
        b_transposed ? CLBlastTransposeYes : CLBlastTransposeNo, m, n, k, 1, a, expert * m * k,
        a_transposed ? m : k, b, expert * k * n, b_transposed ? k : n, 0, c, expert * m * n, n,
        &queue, NULL, workspace);
    require(code == CLBlastSuccess, "a product failed");
}

static void forward(const linear *layer, size_t expert) {
    product(expert, layer->rows, layer->out, layer->in, layer->x, false, layer->w, true, layer->y);
}

/* y serves as the gradient, and dx and dw go to `gradients`. */
static void backward(const linear *layer, const linear *gradients, size_t expert) {
    product(expert, layer->rows, layer->in, layer->out, layer->y, false, layer->w, false,
            gradients->x);
    product(expert, layer->out, layer->in, layer->rows, layer->y, true, layer->x, false,
            gradients->w);
}

static float element(cl_mem buffer, size_t at) {
    float value = NAN;
    clEnqueueReadBuffer(queue, buffer, CL_TRUE, at * sizeof value, sizeof value, &value, 0, NULL,
                        NULL);
    return value;
}

static void verify_first_output(const linear *layer) {
    double sum = 0;
    for (size_t i = 0; i < layer->in; i++)
        sum += (double)element(layer->x, i) * element(layer->w, i);
    require(fabs(element(layer->y, 0) - sum) < 1e-3, "the product is wrong");
}

static double seconds_when_idle(void) {
    require(!clFinish(queue), "the device failed");
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv) {
    enum { T, H, I, E, K, SIZES, ROUNDS = 3, WIDEST_TILE = 256 };
    size_t size[SIZES];
    for (int i = 0; i < SIZES; i++) {
        size[i] = argc == SIZES + 1 ? strtoul(argv[i + 1], NULL, 10) : 0;
        require(size[i] > 0, "expected five positive numbers: T H I E K");
    }
    const size_t rows = size[T] * size[K] / size[E];
    require(rows > 0, "T*K must be at least E");

    open_queue();
    const linear layers[] = {new_linear(rows, size[H], 2 * size[I], size[E]),
                             new_linear(rows, size[I], size[H], size[E])};
    const linear gradients[] = {new_linear(rows, size[H], 2 * size[I], size[E]),
                                new_linear(rows, size[I], size[H], size[E])};
    const size_t side = rows + size[H] + 2 * size[I] + 3 * (size_t)WIDEST_TILE;
    workspace = clCreateBuffer(context, CL_MEM_READ_WRITE, side * side * sizeof(float), NULL, NULL);

    double best[] = {INFINITY, INFINITY};
    for (int round = 0; round < ROUNDS; round++) {
        const double start = seconds_when_idle();
        for (size_t i = 0; i < 2 * size[E]; i++)
            forward(&layers[i % 2], i / 2);
        const double middle = seconds_when_idle();
        for (size_t i = 0; i < 2 * size[E]; i++)
            backward(&layers[i % 2], &gradients[i % 2], i / 2);
        best[0] = fmin(best[0], middle - start);
        best[1] = fmin(best[1], seconds_when_idle() - middle);
    }
    verify_first_output(&layers[1]);

    const double teraflops = 6e-12 * (double)(rows * size[E] * size[H] * size[I]);
    printf("forward  %9.3f ms  %7.3f TFLOP/s\n", 1e3 * best[0], teraflops / best[0]);
    printf("backward %9.3f ms  %7.3f TFLOP/s\n", 1e3 * best[1], 2 * teraflops / best[1]);
    return EXIT_SUCCESS;
}

/* A block takes consecutive elements of one expert's output. Where there are many runs, several
 * threads share the runs of each element, and then add what they found. */
#include "partials.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MOST_SHARERS = 32; /* leaves a sector of 32 bytes to each of them */
constexpr int RUNS_ALONE = 16;   /* as many as one thread adds without help */

__global__ void __launch_bounds__(THREADS)
    sum_partials(const float *partials, Runs runs, Matrices out, bool accumulate, int width,
                 unsigned pieces) {
    __shared__ float shares[THREADS];
    await_earlier_kernels();
    const int expert = int(block_number() / pieces);
    if (expert >= runs.experts)
        return;
    const Range own = runs.runs_of(expert);
    if (accumulate && own.count == 0)
        return;
    const int64_t elements = int64_t(out.rows) * out.columns;
    const int64_t element = int64_t(block_number() % pieces) * width + threadIdx.x % width;

    float sum = 0.0f;
    if (element < elements)
#pragma unroll 4
        for (int run = threadIdx.x / width; run < own.count; run += THREADS / width)
            sum += partials[(own.begin + run) * elements + element];
    shares[threadIdx.x] = sum;
    __syncthreads();
    if (int(threadIdx.x) >= width || element >= elements)
        return;
    for (int other = threadIdx.x + width; other < THREADS; other += width)
        sum += shares[other];

    const int row = int(element / out.columns), column = int(element % out.columns);
    out[expert].set(row, column, accumulate ? out[expert].get(row, column) + sum : sum);
}

} // namespace

moe_status add_partials(const moe_launch *launch, const float *partials, const Runs &runs,
                        const Matrices &out, bool accumulate) {
    int sharers = 1;
    while (sharers < MOST_SHARERS && runs.limit > sharers * RUNS_ALONE * runs.experts)
        sharers *= 2;
    const int width = THREADS / sharers;
    const int64_t pieces = ceil_div(int64_t(out.rows) * out.columns, width);
    return enqueue(launch, sum_partials, grid_of(pieces * runs.experts), THREADS, 0, partials, runs,
                   out, accumulate, width, unsigned(pieces));
}

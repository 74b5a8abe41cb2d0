/* A block takes consecutive elements of one expert's output. Where there are many runs, several
 * threads share the runs of each element, and then add what they found. Where there are many
 * elements, each thread has EACH of them in flight. */
#include "partials.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MOST_SHARERS = 32; /* leaves a sector of 32 bytes to each of them */
constexpr int RUNS_ALONE = 16;   /* as many as one thread adds without help */
constexpr int MOST_EACH = 4;

template <int EACH>
__global__ void __launch_bounds__(THREADS)
    sum_partials(const float *partials, Runs runs, Matrices out, bool accumulate, int width,
                 unsigned pieces, uint32_t *fault) {
    __shared__ float shares[THREADS];
    const int expert = int(block_number() / pieces);
    /* It starts once the kernel before has awaited all before that, so the runs are final. */
    const Range own = expert < runs.experts ? runs.find_runs(expert, fault) : Range{};
    await_earlier_kernels();
    if (expert >= runs.experts || (accumulate && own.count == 0))
        return;
    const int64_t elements = int64_t(out.rows) * out.columns;
    const int64_t first = int64_t(block_number() % pieces) * width * EACH + threadIdx.x % width;

    float sums[EACH] = {};
    constexpr int BATCH = RUNS_ALONE / EACH;
    const int step = THREADS / width;
#pragma unroll 1
    for (int run = threadIdx.x / width; run < own.count; run += BATCH * step) {
        const float *from = partials + (own.begin + run) * elements + first;
        float parts[BATCH][EACH];
#pragma unroll
        for (int turn = 0; turn < BATCH; turn++, from += step * elements)
#pragma unroll
            for (int i = 0; i < EACH; i++)
                parts[turn][i] = run + turn * step < own.count && first + i * width < elements
                                     ? from[i * width]
                                     : 0.0f;
#pragma unroll
        for (int i = 0; i < BATCH * EACH; i++)
            sums[i % EACH] += parts[i / EACH][i % EACH];
    }
    if (EACH == 1 && width < THREADS) {
        shares[threadIdx.x] = sums[0];
        __syncthreads();
        if (int(threadIdx.x) >= width)
            return;
        for (int other = threadIdx.x + width; other < THREADS; other += width)
            sums[0] += shares[other];
    }

#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (const int64_t element = first + i * width; element < elements) {
            const int row = int(element / out.columns), column = int(element % out.columns);
            out[expert].set(row, column,
                            accumulate ? out[expert].get(row, column) + sums[i] : sums[i]);
        }
}

} // namespace

moe_status add_partials(const moe_launch *launch, const float *partials, const Runs &runs,
                        const Matrices &out, bool accumulate) {
    const gpu_device &device = device_of(launch);
    const int64_t elements = int64_t(out.rows) * out.columns;
    const bool many = elements >= MOST_EACH * THREADS &&
                      elements * runs.experts > int64_t(FILLING_THREADS) * device.processors;
    int sharers = 1;
    while (!many && sharers < MOST_SHARERS && runs.limit > sharers * RUNS_ALONE * runs.experts)
        sharers *= 2;
    const int width = THREADS / sharers;
    const int64_t pieces = ceil_div(elements, many ? width * MOST_EACH : width);
    return enqueue(launch, many ? sum_partials<MOST_EACH> : sum_partials<1>,
                   grid_of(pieces * runs.experts), THREADS, 0, partials, runs, out, accumulate,
                   width, unsigned(pieces), device.fault);
}

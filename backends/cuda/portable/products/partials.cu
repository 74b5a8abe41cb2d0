/* A block takes consecutive elements of one expert's output, or of a few in turn if most have
 * nothing to add. Where there are many runs, several threads share the runs of each element, and
 * then add what they found. Where there are many elements, each thread has EACH of them in flight.
 */
#include "partials.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MOST_SHARERS = 32; /* leaves a sector of 32 bytes to each of them */
constexpr int RUNS_ALONE = 16;   /* as many as one thread adds without help */
constexpr int MOST_EACH = ADDED_BY_BLOCK / THREADS;
constexpr int MOST_IN_TURN = 32;

struct Addition {
    const float *partials;
    Matrices out;
    bool accumulate;
    int stride;      /* between the rows of a partial */
    int width;       /* threads that take different elements */
    int in_turn;     /* experts of a block */
    unsigned pieces; /* of an expert */
};

/* One thread's elements of a matrix, `width` apart. */
template <int EACH>
struct Spots {
    int64_t first;
    int rows[EACH];
    unsigned columns[EACH];

    DEVICE explicit Spots(const Addition &call)
        : first(int64_t(block_number() % call.pieces) * call.width * EACH +
                threadIdx.x % call.width),
          rows{int(first / call.stride)}, columns{unsigned(first % call.stride)} {
#pragma unroll
        for (int i = 1; i < EACH; i++) {
            rows[i] = rows[i - 1] + int((columns[i - 1] + call.width) / call.stride);
            columns[i] = (columns[i - 1] + call.width) % call.stride;
        }
    }

    DEVICE bool exists(int i, const Matrices &out) const {
        return rows[i] < out.rows && int(columns[i]) < out.columns;
    }
};

template <int EACH>
DEVICE void sum_expert(const Addition &call, const Spots<EACH> &spots, int expert, Range own) {
    __shared__ float shares[THREADS];
    constexpr int BATCH = RUNS_ALONE / EACH;
    const int width = call.width, step = THREADS / width;
    const int64_t elements = int64_t(call.out.rows) * call.stride;
    float sums[EACH] = {};
#pragma unroll 1
    for (int run = threadIdx.x / width; run < own.count; run += BATCH * step) {
        const float *from = call.partials + (own.begin + run) * elements + spots.first;
        float parts[BATCH][EACH];
#pragma unroll
        for (int turn = 0; turn < BATCH; turn++, from += step * elements)
#pragma unroll
            for (int i = 0; i < EACH; i++)
                parts[turn][i] = run + turn * step < own.count && spots.exists(i, call.out)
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
        if (spots.exists(i, call.out))
            deliver(call.out[expert], spots.rows[i], int(spots.columns[i]), sums[i],
                    call.accumulate);
}

/* Taking experts IN_TURN costs half as many registers again. */
template <int EACH, bool IN_TURN = false>
__global__ void __launch_bounds__(THREADS) sum_partials(Addition call, Runs runs, uint32_t *fault) {
    int expert = int(block_number() / call.pieces) * call.in_turn;
    const int end = least(expert + call.in_turn, runs.experts);
    /* It starts once the kernel before has awaited all before that, so the runs are final. */
    Range own = expert < end ? runs.find_runs(expert, fault) : Range{};
    const Spots<EACH> spots(call);
    await_earlier_kernels();
#pragma unroll 1
    while (expert < end) {
        if (own.count > 1 || (own.count == 0 && !call.accumulate))
            sum_expert(call, spots, expert, own);
        if (!IN_TURN || ++expert == end)
            return;
        own = runs.find_runs(expert, fault);
    }
}

} // namespace

moe_status add_partials(const moe_launch *launch, const float *partials, const Runs &runs,
                        const Matrices &out, bool accumulate, int gap) {
    const gpu_device &device = device_of(launch);
    const int stride = out.columns + gap;
    const int64_t elements = int64_t(out.rows) * stride;
    /* A thread that has more elements has fewer runs in flight. */
    const int64_t waits = least<int64_t>(
        ceil_div(runs.likely() * MOST_EACH, int64_t(runs.experts) * RUNS_ALONE), MOST_EACH);
    const int64_t filling = int64_t(FILLING_THREADS) * device.processors;
    const bool many = elements >= MOST_EACH * THREADS && elements * runs.experts > waits * filling;
    int sharers = 1;
    while (!many && sharers < MOST_SHARERS && runs.limit > sharers * RUNS_ALONE * runs.experts)
        sharers *= 2;
    const int width = THREADS / sharers;
    const int64_t pieces = ceil_div(elements, many ? width * MOST_EACH : width);
    /* Few experts are longer than the mean, and enough blocks must be left to fill the device. */
    const bool rare = many && runs.first_run && int64_t(runs.length) * runs.experts > runs.rows;
    const int in_turn =
        rare ? int(least(ceil_div(pieces * runs.experts * THREADS, filling), MOST_IN_TURN)) : 1;
    const Addition call = {partials, out, accumulate, stride, width, in_turn, unsigned(pieces)};
    return enqueue(launch,
                   rare   ? sum_partials<MOST_EACH, true>
                   : many ? sum_partials<MOST_EACH>
                          : sum_partials<1>,
                   grid_of(pieces * ceil_div(runs.experts, call.in_turn)), THREADS, 0, call, runs,
                   device.fault);
}

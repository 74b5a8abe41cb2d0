/* A block takes consecutive elements of one expert's output, or of a few in turn if most have
 * nothing to add. Where there are many runs, several threads share the runs of each element, and
 * then add what they found. Where there are many elements, a thread takes a quad. */
#include "partials.cuh"

namespace {

constexpr int THREADS = ADDED_BY_BLOCK / QUAD;
constexpr int MOST_SHARERS = 32; /* leaves at least a sector to each of them */
constexpr int MOST_IN_TURN = 32;

/* The runs that a thread has in flight. */
__host__ __device__ constexpr int batch_of(int n) { return n == 1 ? 16 : 6; }

struct Addition {
    const float *partials;
    Matrices out;
    bool accumulate;
    int stride;          /* between the rows of a partial */
    int width = THREADS; /* threads that take different elements */
    int in_turn = 1;     /* sums of a block */
    unsigned pieces = 0; /* of a sum */
};

/* A thread's N elements of a row, as get_runs and set_runs take them. */
template <int N>
struct Spot {
    static constexpr int step = 1;
    int row, first, count;

    DEVICE explicit Spot(const Addition &call) {
        const int64_t number =
            int64_t(block_number() % call.pieces) * call.width + threadIdx.x % call.width;
        const unsigned spots = ceil_div(unsigned(call.out.columns), N);
        row = int(number / spots), first = int(number % spots) * N;
        count = row < call.out.rows ? call.out.columns - first : 0;
    }

    DEVICE bool has(int i) const { return i < count; }
};

template <int N>
DEVICE void deliver(const Addition &call, const Spot<N> &spot, int expert, float (&sums)[N]) {
    const AnyFloats out = call.out[expert];
    if (call.accumulate) {
        float old[N];
        out.get_runs<1>(spot.row, spot, 0.0f, old);
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += old[i];
    }
    N > 1 && call.out.vectors ? out.set_runs<N>(spot.row, spot, sums)
                              : out.set_runs<1>(spot.row, spot, sums);
}

/* Adds every `step`th partial of these, whose elements are read RUN at a time. */
template <int RUN, int N>
DEVICE void add_some(const Addition &call, const Spot<N> &spot, Range partials, int step,
                     float (&sums)[N]) {
    constexpr int BATCH = batch_of(N);
    const int64_t elements = int64_t(call.out.rows) * call.stride;
    const float *row = call.partials + partials.begin * elements + int64_t(spot.row) * call.stride;
#pragma unroll 1
    for (int left = spot.has(0) ? partials.count : 0; left > 0; left -= BATCH * step) {
        float parts[BATCH][N] = {};
#pragma unroll
        for (int turn = 0; turn < BATCH; turn++, row += step * elements)
            if (turn * step < left)
                get_runs<RUN>(row, spot, 0.0f, parts[turn]);
#pragma unroll
        for (int i = 0; i < BATCH * N; i++)
            sums[i % N] += parts[i / N][i % N];
    }
}

template <int N>
DEVICE void add_up(const Addition &call, const Spot<N> &spot, PendingSum sum) {
    __shared__ Vector<float, N> shares[THREADS];
    const int width = call.width;
    const Range own = after(sum.partials, int(threadIdx.x) / width);
    float sums[N] = {};
    N > 1 && call.stride % N == 0 ? add_some<N>(call, spot, own, THREADS / width, sums)
                                  : add_some<1>(call, spot, own, THREADS / width, sums);
    if (width < THREADS) {
        shares[threadIdx.x] = Vector<float, N>::of(sums);
        __syncthreads();
        if (int(threadIdx.x) >= width)
            return;
        for (int other = threadIdx.x + width; other < THREADS; other += width) {
            const Vector<float, N> share = shares[other];
#pragma unroll
            for (int i = 0; i < N; i++)
                sums[i] += share[i];
        }
    }
    if (spot.has(0))
        deliver(call, spot, sum.expert, sums);
}

/* Experts go in turn only in quads, and where no threads share an element. */
template <int N>
__global__ void __launch_bounds__(FILLING_THREADS, 1)
    sum_partials(Addition call, Runs runs, uint32_t *fault) {
    int expert = int(block_number() / call.pieces) * call.in_turn;
    const int end = least(expert + call.in_turn, runs.experts);
    /* It starts once the kernel before has awaited all before that, so the runs are final. */
    Range own = expert < end ? runs.find_runs(expert, fault) : Range{};
    const Spot<N> spot(call);
    await_earlier_kernels();
#pragma unroll 1
    while (expert < end) {
        if (own.count > 1 || (own.count == 0 && !call.accumulate))
            add_up(call, spot, {expert, own});
        if (N == 1 || ++expert == end)
            return;
        own = runs.find_runs(expert, fault);
    }
}

template <int N>
__global__ void __launch_bounds__(FILLING_THREADS, 1) sum_listed(Addition call, PendingSums list) {
    const int number = int(block_number() / call.pieces);
    const Spot<N> spot(call);
    await_earlier_kernels();
    const PendingSum sum = number < list.count ? list.sums[number] : PendingSum{};
    if (sum.partials.count > 1)
        add_up(call, spot, sum);
}

int64_t filling_threads(const moe_launch *launch) {
    return int64_t(FILLING_THREADS) * device_of(launch).processors;
}

/* Divides this many sums, of at most `partials` in all, among threads. Returns whether those take
 * quads, which they do if there are more elements than threads to fill the device. */
bool divide(const moe_launch *launch, Addition &call, int64_t sums, int64_t partials) {
    const auto spots = [&](int n) {
        return call.out.rows * ceil_div(int64_t(call.out.columns), n);
    };
    const int64_t filling = filling_threads(launch);
    int sharers = 1;
    while (sharers < MOST_SHARERS && partials > sharers * batch_of(1) * sums)
        sharers *= 2;
    const bool quads = spots(1) >= ADDED_BY_BLOCK && spots(1) * sums * sharers > filling;
    while (quads && sharers > 1 && spots(QUAD) * sums * sharers > 2 * filling)
        sharers /= 2;
    call.width = THREADS / sharers;
    call.pieces = unsigned(ceil_div(spots(quads ? QUAD : 1), call.width));
    return quads;
}

} // namespace

moe_status add_partials(const moe_launch *launch, const float *partials, int stride,
                        const Runs &runs, const Matrices &out, bool accumulate) {
    Addition call = {partials, out, accumulate, stride};
    const bool quads = divide(launch, call, runs.experts, runs.limit);
    /* Few experts are longer than the mean, and enough blocks must be left to fill the device. */
    const int64_t pieces = call.pieces;
    if (quads && call.width == THREADS && runs.first_run &&
        int64_t(runs.length) * runs.experts > runs.rows)
        call.in_turn = int(least(ceil_div(pieces * runs.experts * THREADS, filling_threads(launch)),
                                 MOST_IN_TURN));
    return enqueue(launch, quads ? sum_partials<QUAD> : sum_partials<1>,
                   grid_of(pieces * ceil_div(runs.experts, call.in_turn)), THREADS, 0, call, runs,
                   device_of(launch).fault);
}

moe_status add_partials(const moe_launch *launch, const float *partials, const PendingSums &list,
                        const Matrices &out, bool accumulate) {
    Addition call = {partials, out, accumulate, int(in_quads(out.columns))};
    const bool quads = divide(launch, call, list.count, list.partials);
    return enqueue(launch, quads ? sum_listed<QUAD> : sum_listed<1>,
                   grid_of(int64_t(call.pieces) * list.count), THREADS, 0, call, list);
}

/* dbias[e] = the sum of scale[r] g[r] over an expert's rows, at the speed of memory.
 *
 * A block sums one run of rows for a piece of the columns, so the work is even whatever the
 * routing; add_partials then sums those of an expert that has several. */
#include "bias_gradient.cuh"
#include "partials.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MOST_LANES = 32;  /* threads along a row */
constexpr int BATCH = 4;        /* rows that a thread has in flight */
constexpr int RUN_LENGTH = 256; /* keeps the partials under 1% of the rows that they sum */

struct Terms {
    Matrices g;
    int columns; /* fewer than those of a padded g */
    const int32_t *index;
    const float *scale;
    Matrices dbias;
    bool accumulate;
    uint32_t *fault;
};

template <class T, int N>
__global__ void __launch_bounds__(THREADS)
    sum_runs(Terms terms, Runs runs, int lanes, unsigned pieces, float *partials) {
    __shared__ float shares[THREADS * N];
    __shared__ int sources[RUN_LENGTH];
    __shared__ float scales[RUN_LENGTH];
    await_earlier_kernels();
    const int number = int(block_number() / pieces), thread = threadIdx.x;
    const Run run = runs.find<true>(number, terms.fault);
    const Range rows = run.rows;
    if (rows.count == 0)
        return;

    static_assert(THREADS == RUN_LENGTH, "each thread looks up one row");
    sources[thread] = -1;
    scales[thread] = 0.0f;
    if (thread < rows.count) {
        const int row = rows.begin + thread;
        sources[thread] =
            terms.index ? checked_index(terms.index[row], terms.g.rows, terms.fault) : row;
        scales[thread] = terms.scale ? terms.scale[row] : 1.0f;
    }
    __syncthreads();

    const Range columns = piece_of(terms.columns, lanes * N, int(block_number() % pieces));
    const int column = thread % lanes * N, step = THREADS / lanes;
    const Rows<const T> g = {static_cast<const T *>(terms.g.first.data), terms.g.first.stride};
    float sums[N] = {};
    for (int top = thread / lanes; top < rows.count && column < columns.count;
         top += BATCH * step) {
        Vector<T, N> values[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (const int source = sources[top + i * step]; source >= 0)
                values[i] = Vector<T, N>::load(g[source] + columns.begin + column);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
#pragma unroll
            for (int j = 0; j < N; j++)
                sums[j] = fmaf(scales[top + i * step], values[i][j], sums[j]);
    }
#pragma unroll
    for (int j = 0; j < N; j++)
        shares[thread * N + j] = sums[j];
    __syncthreads();

    if (thread < columns.count) {
        float sum = 0.0f;
        for (int share = thread; share < THREADS * N; share += lanes * N)
            sum += shares[share];
        const int column = columns.begin + thread;
        if (run.expert >= 0) {
            const AnyFloats out = terms.dbias[run.expert];
            out.set(0, column, terms.accumulate ? out.get(0, column) + sum : sum);
        } else {
            partials[int64_t(number) * terms.columns + column] = sum;
        }
    }
}

Runs runs_for(const moe_matmul_wgrad_args &args) {
    return runs_of(args.offsets, row_count(args), RUN_LENGTH, false);
}

template <class T, int N>
moe_status enqueue_runs(const moe_launch *launch, const Terms &terms, Runs &runs) {
    int lanes = BATCH; /* with fewer, one batch of the block would reach past a run */
    while (lanes < MOST_LANES && lanes * N < terms.columns)
        lanes *= 2;
    const int64_t pieces = ceil_div(int64_t(terms.columns), lanes * N);
    /* add_partials needs a kernel before it, even with no rows. */
    const int64_t blocks = most(runs.limit * pieces, 1);
    if (const moe_status status = runs.prepare(launch, blocks))
        return status;
    return enqueue(launch, sum_runs<T, N>, grid_of(blocks), THREADS, 0, terms, runs, lanes,
                   unsigned(pieces), runs.after_tables(launch));
}

} // namespace

int64_t bias_gradient_scratch(const moe_matmul_wgrad_args &args) {
    if (moe_elements(&args.dbias) == 0)
        return 0;
    const Runs runs = runs_for(args);
    return runs.table_bytes() + runs.limit * args.dbias.shape[1] * int64_t(sizeof(float));
}

moe_status enqueue_bias_gradient(const moe_launch *launch, const moe_matmul_wgrad_args &args) {
    if (moe_elements(&args.dbias) == 0)
        return MOE_OK;
    Runs runs = runs_for(args);
    const Terms terms = {
        matrices_of(args.g),        int(args.dbias.shape[1]), data_of<int32_t>(args.g_index),
        data_of<float>(args.scale), vectors_of(args.dbias),   bool(args.accumulate),
        device_of(launch).fault};
    const moe_status status = with_float_type(args.g.dtype, [&](auto tag) {
        using T = typename decltype(tag)::type;
        return terms.g.vectors ? enqueue_runs<T, VECTOR_LENGTH<T>>(launch, terms, runs)
                               : enqueue_runs<T, 1>(launch, terms, runs);
    });
    return status ? status
                  : add_partials(launch, runs.after_tables(launch), terms.dbias.columns, runs,
                                 terms.dbias, args.accumulate);
}

/* The small kernels that turn the offsets into a table of bands, for tiles.cuh. */
#ifndef MOE_SM90_SCHEDULE_CUH
#define MOE_SM90_SCHEDULE_CUH

#include "product.cuh"

constexpr int SCHEDULE_THREADS = 256;

/* Gives out consecutive places to all the block's threads at once, in their order. */
struct Places {
    int count = 0;

    DEVICE int take(int wanted) {
        const auto [before, total] = block_scan(wanted);
        count += total;
        return count - total + before;
    }
};

/* Lists a band for each tile of rows. A block lists one pass: a share of each expert's rows. */
static __global__ void schedule_rows(Schedule *schedule, uint32_t *finished, Runs runs,
                                     uint32_t *fault) {
    await_earlier_kernels();
    const uint32_t pass = blockIdx.x, passes = gridDim.x;
    const int counters = finished && pass == 0 ? runs.rows / TILE_M + runs.experts : 0;
#pragma unroll 1
    for (int i = int(threadIdx.x); i < counters; i += SCHEDULE_THREADS)
        finished[i] = 0;
    const auto tiles_before = [&](Range all, uint32_t number) {
        return int((all.count * number + passes / 2) / passes);
    };
    Places places;
    if (pass > 0)
        runs.walk_by_block(fault,
                           [&](int, Range, Range all) { places.take(tiles_before(all, pass)); });
    runs.walk_by_block(fault, [&](int group, Range rows, Range all) {
        const int skipped = tiles_before(all, pass), tiles = tiles_before(all, pass + 1) - skipped;
        const int first = passes > 1 ? places.take(tiles) : all.begin;
        /* Every band reads the weights again, so one tile more does not start another. */
        const int band_tiles = ceil_div(tiles, most((tiles + BAND_TILES / 2) / BAND_TILES, 1));
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile += band_tiles) {
            const int length = least(band_tiles, tiles - tile);
            const Range rest = after(rows, (skipped + tile) * TILE_M);
            const int end = rest.begin + least(rest.count, length * TILE_M);
#pragma unroll 1
            for (int i = 0; i < length; i++)
                schedule->bands[first + tile + i] = {runs.expert_of(group), rest.begin, end,
                                                     first + tile};
        }
        if (group == runs.experts + 1 && pass == 0) {
            schedule->claimed = 0;
            schedule->count = all.begin + all.count;
        }
    });
}

/* Lists a gradient's experts, or their runs if it has more than one, and then fills as much of
 * their table as Runs::find_runs reads. One expert's runs are made alike in length.
 *
 * They go through a counting sort, with a class for each thread. That is by size, so that no long
 * one starts late; or by how far into its expert's rows a run starts, so that those at work
 * together read the same tokens. */
static __global__ void schedule_gradient(Schedule *schedule, Runs runs, bool by_tokens,
                                         uint32_t *fault) {
    struct Expert {
        Range rows, runs;

        DEVICE uint32_t steps() const {
            return ceil_div(uint32_t(rows.count), uint32_t(most(runs.count, 1) * BOX));
        }
    };
    __shared__ Expert experts[MOST_SORTED];
    __shared__ int places[SCHEDULE_THREADS];
    __shared__ uint32_t longest;
    places[threadIdx.x] = 0;
    if (threadIdx.x == 0)
        longest = 1;
    await_earlier_kernels();
    const bool cuts = runs.first_run;
    const int sorted = runs.experts <= MOST_SORTED ? runs.experts : 0;
    runs.walk_by_block(fault, [&](int group, Range rows, Range own) {
        const int e = runs.expert_of(group);
        if (e >= 0 && sorted) {
            experts[e] = {rows, cuts ? own : Range{0, 1}};
            atomicMax(&longest, experts[e].steps());
        } else if (e >= 0) {
            schedule->bands[e] = band_of(e, rows, 0);
        }
        if (cuts && group <= runs.experts + 1)
            runs.first_run[group] = own.begin;
        if (group == runs.experts + 1) {
            schedule->claimed = 0;
            schedule->count = cuts ? own.begin : runs.experts;
        }
    });
    __syncthreads();
    const auto for_each_run = [&](auto visit) {
#pragma unroll 1
        for (int e = int(threadIdx.x); e < sorted; e += SCHEDULE_THREADS) {
            const Expert expert = experts[e];
            const uint32_t steps = expert.steps();
            const float scale = (SCHEDULE_THREADS - 1) *
                                fast_reciprocal(float(by_tokens ? expert.runs.count : longest));
#pragma unroll 1
            for (int run = 0; run < expert.runs.count; run++)
                visit(e, expert, run, steps * BOX,
                      &places[int(float(by_tokens ? run : longest - steps) * scale)]);
        }
    };
    for_each_run([](int, Expert, int, int64_t, int *place) { atomicAdd(place, 1); });
    __syncthreads();
    places[threadIdx.x] = block_scan(places[threadIdx.x]).before;
    __syncthreads();
    for_each_run([&](int e, Expert expert, int run, int64_t length, int *place) {
        const auto start = [&](int number) {
            return expert.rows.begin + int(least(number * length, expert.rows.count));
        };
        schedule->bands[atomicAdd(place, 1)] = {expert.runs.count > 1 ? expert.runs.begin + run
                                                                      : cuts * runs.limit + e,
                                                start(run), start(run + 1), 0};
    });
}

inline moe_status enqueue_schedule(const moe_launch *launch, const Chain &chain) {
    const Product &first = chain.links[0];
    if (first.weight_gradient)
        return enqueue(launch, schedule_gradient, 1, SCHEDULE_THREADS, 0, chain.schedule,
                       chain.row_runs, first.by_tokens, first.fault);
    return enqueue(launch, schedule_rows, first.passes, SCHEDULE_THREADS, 0, chain.schedule,
                   chain.finished, chain.row_runs, first.fault);
}

#endif

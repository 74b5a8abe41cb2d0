/* The small kernels that turn the offsets into a table of bands, for tiles.cuh. */
#ifndef MOE_SM90_SCHEDULE_CUH
#define MOE_SM90_SCHEDULE_CUH

#include <cub/block/block_scan.cuh>
#include <thrust/functional.h>

#include "portable/warp.cuh"
#include "product.cuh"

constexpr int SCHEDULE_THREADS = 256;

/* Calls visit(band) on every thread, for each expert and, as UNOWNED, the rows before and after
 * them all. Threads with nothing to visit get an empty UNOWNED band. Bad offsets are cut to the
 * last one and raised to the largest before them, so that no two experts share a row. */
template <class Visit>
DEVICE void for_each_group(Groups groups, int rows, uint32_t *fault, Visit visit) {
    using Scan = cub::BlockScan<int, SCHEDULE_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    const int last = groups.offsets[groups.experts];
    int reached = 0;
    for (int base = 0; base < groups.experts + 2; base += SCHEDULE_THREADS) {
        const int group = base + int(threadIdx.x);
        const int offset = group <= groups.experts ? groups.offsets[group] : rows;
        const int end = group <= groups.experts ? least(least(offset, last), rows) : rows;
        int begin, furthest;
        Scan(storage).ExclusiveScan(end, begin, reached, thrust::maximum<>(), furthest);
        if (offset < begin || offset > end)
            raise_fault(fault);
        visit(Band{group <= groups.experts ? group - 1 : UNOWNED, begin, most(begin, end), 0});
        reached = most(reached, furthest);
        __syncthreads();
    }
}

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
static __global__ void schedule_rows(Schedule *schedule, uint32_t *finished, Groups groups,
                                     int rows, uint32_t *fault) {
    await_earlier_kernels();
    const uint32_t pass = blockIdx.x, passes = gridDim.x;
    const int counters = finished && pass == 0 ? rows / TILE_M + groups.experts : 0;
    for (int i = int(threadIdx.x); i < counters; i += SCHEDULE_THREADS)
        finished[i] = 0;
    const auto tiles_before = [&](Band group, uint32_t number) {
        const bool wanted = group.expert != UNOWNED || groups.zero_unowned;
        const uint32_t tiles = wanted ? ceil_div(uint32_t(group.end - group.begin), TILE_M) : 0;
        return int((tiles * number + passes / 2) / passes);
    };
    Places places;
    if (pass > 0)
        for_each_group(groups, rows, fault,
                       [&](Band group) { places.take(tiles_before(group, pass)); });
    for_each_group(groups, rows, fault, [&](Band group) {
        const int skipped = tiles_before(group, pass);
        const int tiles = tiles_before(group, pass + 1) - skipped, first = places.take(tiles);
        /* Every band reads the weights again, so one tile more does not start another. */
        const int band_tiles = ceil_div(tiles, most((tiles + BAND_TILES / 2) / BAND_TILES, 1));
        for (int tile = 0; tile < tiles; tile += band_tiles) {
            const int length = least(band_tiles, tiles - tile);
            const int begin = group.begin + (skipped + tile) * TILE_M;
            const int end = begin + least(group.end - begin, length * TILE_M);
            for (int i = 0; i < length; i++)
                schedule->bands[first + tile + i] = {group.expert, begin, end, first + tile};
        }
    });
    if (threadIdx.x == 0 && pass == passes - 1) {
        schedule->claimed = 0;
        schedule->count = places.count;
    }
}

/* Lists a gradient's experts, or their runs if it has more than one, and then fills as much of
 * their table as Runs::find_runs reads. One expert's runs are made alike in length. So that no long
 * one starts late, they go through a counting sort, with a class of sizes for each thread. */
static __global__ void schedule_gradient(Schedule *schedule, Groups groups, int rows,
                                         uint32_t *fault) {
    __shared__ Band experts[MOST_SORTED]; /* `first` is the number of its first run */
    __shared__ int places[SCHEDULE_THREADS];
    __shared__ uint32_t longest;
    places[threadIdx.x] = 0;
    if (threadIdx.x == 0)
        longest = 1;
    await_earlier_kernels();
    const Runs &runs = groups.runs;
    const bool cuts = runs.limit > 1;
    const auto count_of = [&](Band group) {
        return cuts ? int(ceil_div(uint32_t(group.end - group.begin), uint32_t(runs.length))) : 1;
    };
    const auto steps_of = [&](Band group) {
        return ceil_div(uint32_t(group.end - group.begin),
                        uint32_t(most(count_of(group), 1) * BOX));
    };
    const int sorted = groups.experts <= MOST_SORTED ? groups.experts : 0;
    Places numbers;
    for_each_group(groups, rows, fault, [&](Band group) {
        const bool owned = group.expert != UNOWNED;
        group.first = cuts ? numbers.take(owned ? count_of(group) : 0) : 0;
        if (owned && cuts)
            runs.first_run[group.expert + 1] = group.first;
        if (owned && sorted) {
            experts[group.expert] = group;
            atomicMax(&longest, steps_of(group));
        } else if (owned) {
            schedule->bands[group.expert] = group;
        }
    });
    const float scale = (SCHEDULE_THREADS - 1) * fast_reciprocal(float(longest));
    const auto place_of = [&](Band group) {
        return &places[int(float(longest - steps_of(group)) * scale)];
    };
    for (int e = int(threadIdx.x); e < sorted; e += SCHEDULE_THREADS)
        atomicAdd(place_of(experts[e]), count_of(experts[e]));
    __syncthreads();
    places[threadIdx.x] = block_scan(places[threadIdx.x]).before;
    __syncthreads();
    for (int e = int(threadIdx.x); e < sorted; e += SCHEDULE_THREADS) {
        const Band group = experts[e];
        const int count = count_of(group);
        const int64_t length = int64_t(steps_of(group)) * BOX;
        const auto start = [&](int run) {
            return int(least(group.begin + run * length, group.end));
        };
        Band *const bands = &schedule->bands[atomicAdd(place_of(group), count)];
        for (int run = 0; run < count; run++)
            bands[run] = {count > 1 ? group.first + run : cuts * runs.limit + e, start(run),
                          start(run + 1), 0};
    }
    if (threadIdx.x == 0) {
        schedule->claimed = 0;
        schedule->count = cuts ? numbers.count : groups.experts;
        if (cuts)
            runs.first_run[groups.experts + 1] = numbers.count;
    }
}

inline moe_status enqueue_schedule(const moe_launch *launch, const Chain &chain, Groups groups) {
    const Product &first = chain.links[0];
    if (!first.weight_gradient)
        return enqueue(launch, schedule_rows, first.passes, SCHEDULE_THREADS, 0, chain.schedule,
                       chain.finished, groups, first.rows, first.fault);
    return enqueue(launch, schedule_gradient, 1, SCHEDULE_THREADS, 0, chain.schedule, groups,
                   first.rows, first.fault);
}

#endif

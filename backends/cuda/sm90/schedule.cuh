/* The small kernels that turn the offsets into a table of bands, for tiles.cuh. */
#ifndef MOE_SM90_SCHEDULE_CUH
#define MOE_SM90_SCHEDULE_CUH

#include <cub/block/block_scan.cuh>
#include <thrust/functional.h>

#include "portable/warp.cuh"
#include "product.cuh"

constexpr int SCHEDULE_THREADS = 256;
constexpr int MOST_SORTED = 1024; /* with more experts than this, no single one is a long job */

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

/* Lists a band for each tile of rows. A block lists one pass: a share of each expert's rows. */
static __global__ void schedule_rows(Schedule *schedule, uint32_t *finished, Groups groups,
                                     int rows, uint32_t *fault) {
    using Scan = cub::BlockScan<int, SCHEDULE_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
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
    int count = 0;
    const auto place_of = [&](int tiles) {
        int first, total;
        Scan(storage).ExclusiveSum(tiles, first, total);
        count += total;
        return count - total + first;
    };
    if (pass > 0)
        for_each_group(groups, rows, fault,
                       [&](Band group) { place_of(tiles_before(group, pass)); });
    for_each_group(groups, rows, fault, [&](Band group) {
        const int skipped = tiles_before(group, pass);
        const int tiles = tiles_before(group, pass + 1) - skipped, first = place_of(tiles);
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
        schedule->count = count;
    }
}

/* Lists the experts, so that no long reduction starts late: by a counting sort, with a class of
 * sizes for each thread. */
static __global__ void schedule_experts(Schedule *schedule, Groups groups, int rows,
                                        uint32_t *fault) {
    __shared__ int begins[MOST_SORTED], sizes[MOST_SORTED], places[SCHEDULE_THREADS];
    __shared__ uint32_t largest;
    places[threadIdx.x] = 0;
    if (threadIdx.x == 0)
        largest = 1;
    await_earlier_kernels();
    const int sorted = groups.experts <= MOST_SORTED ? groups.experts : 0;
    for_each_group(groups, rows, fault, [&](Band group) {
        if (group.expert != UNOWNED && sorted) {
            begins[group.expert] = group.begin;
            sizes[group.expert] = group.end - group.begin;
            atomicMax(&largest, uint32_t(group.end - group.begin));
        } else if (group.expert != UNOWNED) {
            schedule->bands[group.expert] = group;
        }
    });
    const float scale = (SCHEDULE_THREADS - 1) * fast_reciprocal(float(largest));
    const auto place_of = [&](int e) { return &places[int(float(largest - sizes[e]) * scale)]; };
    for (int e = int(threadIdx.x); e < sorted; e += SCHEDULE_THREADS)
        atomicAdd(place_of(e), 1);
    __syncthreads();
    places[threadIdx.x] = block_scan(places[threadIdx.x]).before;
    __syncthreads();
    for (int e = int(threadIdx.x); e < sorted; e += SCHEDULE_THREADS)
        schedule->bands[atomicAdd(place_of(e), 1)] = {e, begins[e], begins[e] + sizes[e], 0};
    if (threadIdx.x == 0) {
        schedule->claimed = 0;
        schedule->count = groups.experts;
    }
}

/* Lists the runs of a gradient as if they were experts. One expert's are made alike in length. */
static __global__ void schedule_runs(Schedule *schedule, Runs runs, uint32_t *fault) {
    await_earlier_kernels();
    runs.walk_by_warp(fault, [&](int group, Range rows, Range own) {
        const int steps = int(ceil_div(uint32_t(rows.count), uint32_t(most(own.count, 1) * BOX)));
        const auto start = [&](int run) {
            return rows.begin + int(least(int64_t(run) * steps * BOX, rows.count));
        };
        for (int run = 0; run < own.count; run++)
            schedule->bands[own.begin + run] = {own.begin + run, start(run), start(run + 1), 0};
        if (group == runs.experts + 1) {
            schedule->claimed = 0;
            schedule->count = own.begin;
        }
    });
}

inline moe_status enqueue_schedule(const moe_launch *launch, const Chain &chain, Groups groups) {
    const Product &first = chain.links[0];
    if (!first.weight_gradient)
        return enqueue(launch, schedule_rows, first.passes, SCHEDULE_THREADS, 0, chain.schedule,
                       chain.finished, groups, first.rows, first.fault);
    if (first.runs > 1)
        return enqueue(launch, schedule_runs, 1, WARP, 0, chain.schedule, groups.runs, first.fault);
    return enqueue(launch, schedule_experts, 1, SCHEDULE_THREADS, 0, chain.schedule, groups,
                   first.rows, first.fault);
}

#endif

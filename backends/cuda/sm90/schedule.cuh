/* Which tile a cluster takes next.
 *
 * A small kernel turns the offsets into a table of bands. Clusters then claim tiles in order from a
 * counter, so uneven experts, or another stream that holds some of the GPU, leave nobody idle. Who
 * computes a tile does not change its bits. Without offsets all tiles are alike, and are dealt out
 * with neither table nor counter. */
#ifndef MOE_SM90_SCHEDULE_CUH
#define MOE_SM90_SCHEDULE_CUH

#include <cub/block/block_scan.cuh>
#include <thrust/functional.h>

#include "portable/warp.cuh"
#include "product.cuh"

/* A claim takes about this many steps to reach the loads. Any earlier, and a busy cluster would
 * hold a tile that an idle one could take. */
constexpr int CLAIM_STEPS = 8;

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

/* Lists a band for each tile of rows. */
static __global__ void schedule_rows(Schedule *schedule, Groups groups, int rows, uint32_t *fault) {
    using Scan = cub::BlockScan<int, SCHEDULE_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    await_earlier_kernels();
    int count = 0;
    for_each_group(groups, rows, fault, [&](Band group) {
        const bool wanted = group.expert != UNOWNED || groups.zero_unowned;
        const int tiles = wanted ? int(ceil_div(uint32_t(group.end - group.begin), TILE_M)) : 0;
        int first, total;
        Scan(storage).ExclusiveSum(tiles, first, total);
        first += count;
        count += total;
        /* Every band reads the weights again, so one tile more does not start another. */
        const int band_tiles = ceil_div(tiles, most((tiles + BAND_TILES / 2) / BAND_TILES, 1));
        for (int tile = 0; tile < tiles; tile += band_tiles) {
            const int begin = group.begin + tile * TILE_M;
            const int end = begin + least(group.end - begin, band_tiles * TILE_M);
            for (int i = tile; i < least(tile + band_tiles, tiles); i++)
                schedule->bands[first + i] = {group.expert, begin, end, first + tile};
        }
    });
    if (threadIdx.x == 0) {
        schedule->claimed = 0;
        schedule->count = count;
    }
}

/* Lists the experts, most rows first, so that no long reduction starts late. */
static __global__ void schedule_experts(Schedule *schedule, Groups groups, int rows,
                                        uint32_t *fault) {
    __shared__ int begins[MOST_SORTED], sizes[MOST_SORTED];
    await_earlier_kernels();
    const bool sorts = groups.experts <= MOST_SORTED;
    for_each_group(groups, rows, fault, [&](Band group) {
        if (group.expert != UNOWNED && sorts) {
            begins[group.expert] = group.begin;
            sizes[group.expert] = group.end - group.begin;
        } else if (group.expert != UNOWNED) {
            schedule->bands[group.expert] = group;
        }
    });
    for (int e = int(threadIdx.x); sorts && e < groups.experts; e += SCHEDULE_THREADS) {
        int place = 0;
#pragma unroll 8
        for (int other = 0; other < groups.experts; other++)
            place += sizes[other] > sizes[e] || (sizes[other] == sizes[e] && other < e);
        schedule->bands[place] = {e, begins[e], begins[e] + sizes[e], 0};
    }
    if (threadIdx.x == 0) {
        schedule->claimed = 0;
        schedule->count = groups.experts;
    }
}

DEVICE Tile row_tile(const Product &product, uint32_t number) {
    const uint32_t run = product.runs > 1 ? number % product.runs : 0;
    number = product.runs > 1 ? number / product.runs : number;
    const uint32_t row_tile = number / product.n_tiles;
    Band band;
    if (product.schedule) {
        band = product.schedule->bands[row_tile];
    } else {
        const int first = int(row_tile / BAND_TILES * BAND_TILES), begin = first * TILE_M;
        band = {0, begin, begin + least(product.rows - begin, BAND_TILES * TILE_M), first};
    }
    const uint32_t within = number - band.first * product.n_tiles;
    const uint32_t band_tiles = ceil_div(band.end - band.begin, TILE_M);
    const int begin = band.begin + int(within % band_tiles) * TILE_M;
    return {band.expert, begin, begin + least(band.end - begin, TILE_M), uint16_t(run),
            uint16_t(within / band_tiles)};
}

DEVICE Tile gradient_tile(const Product &product, uint32_t number) {
    const uint32_t expert_tiles = product.m_tiles * product.n_tiles;
    const int group = int(number / expert_tiles);
    Band band;
    if (product.schedule) {
        band = product.schedule->bands[group];
    } else {
        const int run = int(ceil_div(ceil_div(uint32_t(product.rows), BOX), product.runs)) * BOX;
        const int begin = least(group * run, product.rows);
        band = {group, begin, begin + least(product.rows - begin, run), 0};
    }
    const uint32_t first = number % expert_tiles / product.n_tiles / BAND_TILES * BAND_TILES;
    const uint32_t within = number % expert_tiles - first * product.n_tiles;
    const uint32_t band_tiles = least(product.m_tiles - first, BAND_TILES);
    return {band.expert, band.begin, band.end, uint16_t(first + within % band_tiles),
            uint16_t(within / band_tiles)};
}

/* One thread of the cluster: posts tiles to both blocks, just ahead of the loads. */
DEVICE void post_tiles(const Product &product, Shared &shared) {
    const uint32_t clusters = gridDim.x / CLUSTER_BLOCKS;
    uint32_t count = product.n_tiles;
    if (product.weight_gradient)
        count *= product.m_tiles * (product.schedule ? product.schedule->count : product.runs);
    else
        count *= product.schedule ? product.schedule->count : product.m_tiles * product.runs;

    uint32_t number = blockIdx.x / CLUSTER_BLOCKS;
    const auto claim = [&] {
        return clusters + (product.schedule ? atomicAdd(&product.schedule->claimed, 1) : number);
    };
    /* A short tile is over before a claim comes back. Given plenty, those are claimed in advance.
     */
    const bool eager = !product.weight_gradient && product.run_steps < CLAIM_STEPS &&
                       count > 4 * TILE_SLOTS * clusters;
    for (uint32_t turn = 0;;) {
        const uint32_t next = eager ? claim() : 0;
        Tile tile = {NO_MORE, 0, 0, 0, 0};
        if (number < count)
            tile = product.weight_gradient ? gradient_tile(product, number)
                                           : row_tile(product, number);
        const bool solo = product.solo(tile);
        if (!solo || tile.n % 2 == 0) {
            const int slot = turn % TILE_SLOTS;
            shared.taken[slot].wait(turn / TILE_SLOTS - 1);
            for (int rank = 0; rank < CLUSTER_BLOCKS; rank++)
                shared.posted[slot].send(
                    rank, &shared.tiles[slot],
                    {tile.expert, tile.begin, tile.end, tile.m | (tile.n + rank * solo) << 16});
            if (number >= count)
                return;
            if (!eager)
                shared.wanted.wait(turn);
            turn++;
        }
        number = eager ? next : claim();
    }
}

/* A whole warp: calls body(tile) for each of the cluster's tiles. */
template <class Body>
DEVICE void for_each_tile(Shared &shared, Body body) {
    for (uint32_t turn = 0;; turn++) {
        const int slot = turn % TILE_SLOTS;
        shared.posted[slot].wait(turn / TILE_SLOTS);
        const uint4 words = load_shared(shared_address(&shared.tiles[slot]));
        /* Through a shuffle, the compiler knows that the tile is the same for all lanes. */
        const uint32_t place = shuffle(words.w, 0);
        const Tile tile = {int(shuffle(words.x, 0)), int(shuffle(words.y, 0)),
                           int(shuffle(words.z, 0)), uint16_t(place), uint16_t(place >> 16)};
        if (tile.expert == NO_MORE)
            return;
        arrive_in_cluster_if(lane_id() == 0, in_block(shared.taken[slot].address(), 0));
        body(tile);
    }
}

#endif

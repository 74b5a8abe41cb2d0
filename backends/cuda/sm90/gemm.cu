/* The grouped GEMM: one persistent kernel for every large product, forward and backward.
 *
 * A block has four warpgroups, which meet only at barriers in shared memory:
 *
 *   0, 1   math       wgmma on a part of 64 x 256 each                       mainloop.cuh
 *   2      epilogue   activation, its gradient, and the stores               epilogues.cuh
 *   3      loads      a warp for each team's A, a warp for B,                loads.cuh
 *                     and a warp that posts the tiles                        tiles.cuh
 *
 * The kind of product is chosen at run time, so there is one kernel for each dtype. */
#include "epilogues.cuh"
#include "gemm_setup.cuh"
#include "loads.cuh"
#include "schedule.cuh"

constexpr int GEMM_THREADS = 512;

/* These share out the 128 registers that a thread has at launch. */
constexpr int MATH_REGISTERS = 160, EPILOGUE_REGISTERS = 120, LOAD_REGISTERS = 72;

DEVICE void init_barriers(Shared &shared) {
    constexpr int MATH_WARPS = TEAMS * TEAM_WARPS, LOAD_WARPS = TEAMS + 1;
    for (int i = 0; i < RING_BARRIERS; i++) {
        shared.loaded[i].init(1 + TEAMS * WARP);
        shared.consumed[i].init(CLUSTER_BLOCKS * MATH_WARPS);
    }
    for (int team = 0; team < TEAMS; team++) {
        shared.staged[team].init(TEAM_THREADS);
        shared.drained[team].init(EPILOGUE_THREADS);
    }
    for (int slot = 0; slot < TILE_SLOTS; slot++) {
        shared.posted[slot].init(2);
        shared.taken[slot].init(CLUSTER_BLOCKS * (MATH_WARPS + EPILOGUE_WARPS + LOAD_WARPS));
    }
    shared.wanted.init(1);
    shared.rider_claimed = 0;
    fence_barrier_init();
}

template <class T>
static __global__ __cluster_dims__(CLUSTER_BLOCKS)
    __launch_bounds__(GEMM_THREADS, 1) void grouped_gemm(const __grid_constant__ Chain chain) {
    Shared &shared = *aligned_shared<Shared>();
    const int warp = shuffle(warp_id(), 0), warpgroup = warp / TEAM_WARPS;
    if (threadIdx.x == 0)
        init_barriers(shared);
    if (warp == 1 && lane_id() < chain.length) {
        const Product &product = chain.links[lane_id()];
        prefetch_map(product.b_map);
        if (!product.source)
            prefetch_map(product.a_map);
    }
    sync_cluster();

    /* Each role awaits the earlier kernels as late as it can, by when its code has been fetched. */
    if (warpgroup < TEAMS) {
        grow_registers<MATH_REGISTERS>();
        do_math<T>(chain, shared, warpgroup);
        finish_ride<T>(chain, shared);
    } else if (warpgroup == TEAMS) {
        shrink_registers<EPILOGUE_REGISTERS>();
        Epilogue<T>{chain, shared, warp % EPILOGUE_WARPS}.run();
        finish_ride<T>(chain, shared);
    } else {
        shrink_registers<LOAD_REGISTERS>();
        const int role = warp % TEAM_WARPS;
        if (role < TEAMS)
            load_a(chain, shared, role);
        else if (role == TEAMS)
            load_b(chain, shared);
        else
            Poster{chain, shared}.run();
        sync_warp();
    }
    /* A block's shared memory must outlive the other block's arrivals on it. */
    sync_cluster();
}

/* Narrow tiles have room for more stages, and need them, as their steps are short. What is left
 * over goes to A: gathered rows are the likelier to miss L2. */
static void lay_out_rings(Chain &chain) {
    uint32_t b = 0;
    for (int link = 0; link < chain.length; link++)
        b = most(b, chain.links[link].boxes_of(0) * BOX_BYTES);
    const uint32_t a = chain.links[0].shifted ? sizeof(ShiftedStage) : TEAMS * BOX_BYTES;
    uint32_t b_stages = POOL_BYTES / (a + b), a_stages = (POOL_BYTES - b_stages * b) / a;
    chain.a_ring = {a_stages, a, 0, a_stages * a};
    chain.b_ring = {b_stages, b, chain.a_ring.end, chain.a_ring.end + b_stages * b};
    static_assert((POOL_BYTES - BOX_BYTES) / ((TEAMS + 1) * BOX_BYTES) < RING_BARRIERS);
}

/* A short tile is over before a claim comes back. Given plenty, claims can come early, unless tiles
 * share sectors of h: those are to be written at the same time. */
static bool claims_early(const Product &product, const Runs &runs, int64_t clusters) {
    const bool shares = product.h.data && product.width * ELEMENT_BYTES % SECTOR_BYTES != 0;
    return !product.weight_gradient && product.run_steps < CLAIM_STEPS && !shares &&
           runs.likely() * product.n_tiles > 4 * TILE_SLOTS * clusters;
}

moe_status enqueue_chain(const moe_launch *launch, Chain &chain, const MapMaker &maps,
                         int32_t dtype) {
    if (const moe_status status = maps.finish(launch->error))
        return status;
    lay_out_rings(chain);
    const int64_t most_clusters = clusters_of(launch->device);
    int64_t most_tiles = 0;
    for (int link = 0; link < chain.length; link++) {
        Product &product = chain.links[link];
        product.eager = !chain.schedule || claims_early(product, chain.row_runs, most_clusters);
        product.fault = device_of(launch).fault;
        most_tiles += int64_t(chain.most_bands()) * product.run_tiles();
    }
    if (chain.schedule)
        if (const moe_status status = enqueue_schedule(launch, chain))
            return status;
    const int64_t clusters = chain.rider_tokens ? most_clusters : least(most_tiles, most_clusters);
    return enqueue(launch, dtype == MOE_BF16 ? grouped_gemm<bf16> : grouped_gemm<f16>,
                   unsigned(clusters * CLUSTER_BLOCKS), GEMM_THREADS, sizeof(Shared), chain);
}

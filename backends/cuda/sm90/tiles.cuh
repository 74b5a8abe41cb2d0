/* Which tile a cluster takes next.
 *
 * Clusters claim tiles in order from a counter, so uneven experts, or another stream that holds
 * some of the GPU, leave nobody idle. Who computes a tile does not change its bits. Tiles that are
 * all alike, or about as few as the clusters, are dealt out with neither table nor counter. */
#ifndef MOE_SM90_TILES_CUH
#define MOE_SM90_TILES_CUH

#include "product.cuh"

/* A claim takes about this many steps to reach the loads. Any earlier, and a busy cluster would
 * hold a tile that an idle one could take. */
constexpr int CLAIM_STEPS = 8;

/* A whole warp asks together. Past the last, a band has no rows. */
DEVICE Band row_band(const Chain &chain, int number) {
    if (chain.schedule)
        return chain.schedule->bands[number];
    if (!chain.row_runs.grouped) {
        const int first = number / BAND_TILES * BAND_TILES, begin = first * TILE_M;
        return band_of(0, {begin, least(chain.row_runs.rows - begin, BAND_TILES * TILE_M)}, first);
    }
    const Run run = chain.row_runs.find(number, chain.links[0].fault);
    return band_of(run.expert, run.rows, number);
}

/* Likewise. Where rows are cut, the matrices of the runs come before those of the experts. */
DEVICE Band gradient_band(const Chain &chain, int number) {
    const Product &product = chain.links[0];
    if (chain.schedule)
        return chain.schedule->bands[number];
    if (product.runs == 1)
        return band_of(number, chain.row_runs.find_rows(number, product.fault), 0);
    const Run run = chain.row_runs.find<true>(number, product.fault);
    return band_of(run.rows.count == 0 ? NO_MORE
                   : run.expert < 0    ? number
                                       : product.runs + run.expert,
                   run.rows, 0);
}

DEVICE Tile row_tile(const Chain &chain, const Product &product, uint32_t number) {
    const uint32_t run = product.runs > 1 ? number % product.runs : 0;
    number = product.runs > 1 ? number / product.runs : number;
    const Band band = row_band(chain, int(number / product.n_tiles));
    if (band.begin == band.end)
        return {NO_MORE};
    const uint32_t within = number - band.first * product.n_tiles;
    const uint32_t band_tiles = ceil_div(band.end - band.begin, TILE_M);
    const int begin = band.begin + int(within % band_tiles) * TILE_M;
    return {band.expert, begin, begin + least(band.end - begin, TILE_M), uint16_t(run),
            uint16_t(within / band_tiles)};
}

DEVICE Tile gradient_tile(const Chain &chain, uint32_t bands, uint32_t number) {
    const Product &product = chain.links[0];
    const uint32_t expert_tiles = product.run_tiles();
    if (product.passes > 1) /* one for each of an expert's tiles */
        number = number % bands * expert_tiles + number / bands;
    const Band band = gradient_band(chain, int(number / expert_tiles));
    const uint32_t first = number % expert_tiles / product.n_tiles / BAND_TILES * BAND_TILES;
    const uint32_t within = number % expert_tiles - first * product.n_tiles;
    const uint32_t band_tiles = least(product.m_tiles - first, BAND_TILES);
    return {band.expert, band.begin, band.end, uint16_t(first + within % band_tiles),
            uint16_t(within / band_tiles)};
}

/* A tile's extent along m. */
DEVICE Part whole_part(const Product &product, const Tile &tile) {
    return product.weight_gradient ? Part{tile.m * TILE_M, product.m_width - tile.m * TILE_M}
                                   : Part{tile.begin, tile.end - tile.begin};
}

/* A tile that one block can hold would leave the cluster half idle, at the full cost of loading B.
 * So two such tiles that are neighbours along n go together, one to each block, sharing nothing.
 * A weight gradient's gather needs its teams a fixed distance apart, so there it must fit one. */
DEVICE bool goes_solo(const Product &product, const Tile &tile) {
    return whole_part(product, tile).count <= (product.weight_gradient ? 1 : TEAMS) * BOX &&
           (tile.n | 1) < product.n_tiles;
}

/* One warp of the cluster, which posts tiles to both blocks just ahead of the loads. */
struct Poster {
    const Chain &chain;
    Shared &shared;
    uint32_t turn = 0, asked = 0;

    /* Completes a tile for one block, and sends it there. */
    DEVICE void send(const Product &product, const Tile &tile, int rank) const {
        const int n = tile.n + rank * tile.solo, unit = 1 + product.paired;
        const int boxes = product.boxes_of(n);
        const int first_box = n * product.tile_boxes + least(n, product.wider_tiles) * unit;
        const int column = (first_box >> product.paired) * BOX;
        const int steps = tile.expert == UNOWNED    ? 0
                          : product.weight_gradient ? ceil_div(uint32_t(tile.end - tile.begin), BOX)
                                                    : product.run_steps;
        const Part whole = whole_part(product, tile);
        const int before = tile.solo ? 0 : rank * BOX;
        const auto count = [&](int team) {
            return most(least(whole.count - before - team * team_spacing(tile.solo), BOX), 0);
        };
        const int slot = turn % TILE_SLOTS;
        shared.posted[slot].send(rank, &shared.tiles[slot][0],
                                 {tile.expert, tile.begin, tile.end, tile.m | n << 16});
        shared.posted[slot].send(rank, &shared.tiles[slot][1],
                                 {steps, boxes | tile.solo << 8 | count(0) << 16 | count(1) << 24,
                                  whole.first + before, column});
    }

    DEVICE void post(const Product &product, const Tile &tile) {
        if (lane_id() < CLUSTER_BLOCKS) {
            shared.taken[turn % TILE_SLOTS].wait(turn / TILE_SLOTS - 1);
            send(product, tile, lane_id());
        }
        sync_warp();
        turn++;
    }

    /* Lane 0 gets the number. */
    DEVICE uint32_t claim(uint32_t last) const {
        return chain.schedule && lane_id() == 0 ? take_ticket(&chain.schedule->claimed)
                                                : last + gridDim.x / CLUSTER_BLOCKS;
    }

    /* The second product's numbers follow the first's. Its tiles wait only for earlier ones, which
     * running clusters have claimed, so nothing hangs if the other clusters cannot start. */
    DEVICE void run() {
        await_earlier_kernels();
        if (cluster_rank() > 0)
            return;
        uint32_t number = claim(blockIdx.x / CLUSTER_BLOCKS - gridDim.x / CLUSTER_BLOCKS);
        const uint32_t bands = chain.schedule ? chain.schedule->count : chain.most_bands();
        uint32_t first = 0;
#pragma unroll 1
        for (int link = 0; link < chain.length; link++) {
            const Product &product = chain.links[link];
            const uint32_t end = first + bands * product.run_tiles();
            while ((number = shuffle(number, 0)) < end) {
                const uint32_t next = product.eager ? claim(number) : 0;
                Tile tile = product.weight_gradient ? gradient_tile(chain, bands, number)
                                                    : row_tile(chain, product, number - first);
                if (tile.expert == NO_MORE)
                    break;
                tile.solo = goes_solo(product, tile);
                if (!tile.solo || tile.n % 2 == 0) {
                    if (link > 0)
                        await_count(chain.finished_of(tile), chain.all_finished());
                    post(product, tile);
                    if (!product.eager)
                        shared.wanted.wait(asked++);
                }
                number = product.eager ? next : claim(number);
            }
            post(product, {NO_MORE});
            first = end;
        }
    }
};

/* A whole warp's view of the posted tiles. */
struct Tiles {
    Shared &shared;
    uint32_t turn = 0;

    /* Through a shuffle, the compiler knows that the words are the same for all lanes. */
    DEVICE static uint4 read(const uint4 &posted) {
        const uint4 words = load_shared(shared_address(&posted));
        return {shuffle(words.x, 0), shuffle(words.y, 0), shuffle(words.z, 0), shuffle(words.w, 0)};
    }

    /* Always true, as no count of steps is negative. An arrival in another block can overtake this
     * warp's loads, and the poster would then replace the tile before it is read. A release at
     * cluster scope would also wait for the warp's stores and copies, so instead the arrival is
     * made to depend on every word. */
    DEVICE static bool have_come(uint4 place, uint4 work) {
        return int(place.x & place.y & place.z & place.w & work.x & work.y & work.z & work.w) >= 0;
    }

    /* Calls body(tile) for each of the cluster's tiles of the next product. */
    template <class Body>
    DEVICE void for_each(Body body) {
        if (turn == 0)
            await_earlier_kernels();
        for (;;) {
            const int slot = turn % TILE_SLOTS;
            shared.posted[slot].wait(turn++ / TILE_SLOTS);
            const uint4 place = read(shared.tiles[slot][0]), work = read(shared.tiles[slot][1]);
            arrive_in_cluster_if(lane_id() == 0 && have_come(place, work),
                                 in_block(shared.taken[slot].address(), 0));
            if (int(place.x) == NO_MORE)
                return;
            body(Tile{int(place.x),
                      int(place.y),
                      int(place.z),
                      uint16_t(place.w),
                      uint16_t(place.w >> 16),
                      int(work.x),
                      uint8_t(work.y),
                      bool(work.y & 0x100),
                      {uint8_t(work.y >> 16), uint8_t(work.y >> 24)},
                      int(work.z),
                      int(work.w)});
        }
    }
};

#endif

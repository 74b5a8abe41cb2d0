/* The epilogue warpgroup takes each part of a tile from shared memory to global memory, while the
 * math warpgroups work on the next tile. */
#ifndef MOE_SM90_EPILOGUES_CUH
#define MOE_SM90_EPILOGUES_CUH

#include "activator.cuh"
#include "rider.cuh"
#include "unaligned.cuh"
#include "wide.cuh"

template <class T>
struct Epilogue {
    const Chain &chain;
    Shared &shared;
    int warp;                                /* within the warpgroup */
    const Product &product = chain.links[0]; /* the only one that does more than store */
    Activator<T> activator = {product, shared, warp};
    Tiles tiles = {shared};
    uint32_t received = 0; /* a bit for each team: the parity of the parts it has handed over */

    /* Calls work(team) on each of a tile's parts, once it is staged. */
    template <class Work>
    DEVICE void drain(const Tile &tile, Work work) {
#pragma unroll 1
        for (int team = 0; team < TEAMS; team++) {
            if (tile.part(team).count == 0)
                continue;
            shared.staged[team].wait(received >> team);
            received ^= 1 << team;
            work(team);
            shared.drained[team].arrive();
            sync_warp();
        }
    }

    DEVICE void ride_until_staged(const Tile &tile) const {
        while (chain.rider_tokens && tile.counts[0] &&
               !warp_ballot(shared.staged[0].ended(received)) && ride<T>(chain, shared)) {
        }
    }

    /* Calls meanwhile() while the copy engine stores a team's part, if that is wanted. An
     * ACTIVATED part is of a, and has a box for each pair. */
    template <bool ACTIVATED = false, class Meanwhile>
    DEVICE void store_and(const Product &stored, const Tile &tile, int team,
                          Meanwhile meanwhile) const {
        const Part part = tile.part(team);
        const bool stores = (ACTIVATED || stored.stores) && epilogue_thread() == 0;
        if (stores) {
            fence_async_proxy();
            for (int box = 0; box < tile.boxes >> ACTIVATED; box++) {
                const int column = stored.column(tile, box << ACTIVATED);
                int4 at = ragged_box(column, part.first, part.count);
                if (!ACTIVATED && stored.stacked())
                    at = stored.transpose ? stack_box(part.first, column, tile.expert)
                                          : stack_box(column, part.first, tile.expert);
                store_box(ACTIVATED ? chain.activated_map : stored.c_maps[stored.half(box)], at,
                          shared_address(&shared.c[team][box]));
            }
        }
        sync_warp();
        meanwhile();
        if (stores)
            await_box_reads();
    }

    DEVICE void store(const Product &stored, const Tile &tile) {
        drain(tile, [&](int team) { store_and(stored, tile, team, [] {}); });
    }

    DEVICE void store_by_lines(const Target &c, int matrix, const Tile &tile) {
        drain(tile, [&](int team) {
            store_lines(shared.c[team], lines_of_c(product, c, matrix, tile, tile.part(team)));
        });
    }

    /* Unaligned rows take a pass for each half of h, and a last one for a, which replaces it. */
    template <bool INTERLEAVED, class Function>
    DEVICE void activate(const Tile &tile, int team, const Function &activation) const {
        constexpr int BARRIER = 3; /* after those of the teams' turns */
        const Part part = tile.part(team);
        const int halves = product.unaligned && product.h.data ? 1 + product.paired : 0;
#pragma unroll 1
        for (int pass = 0; pass <= halves; pass++) {
            StagedLines lines = activator.lines_of_a(tile, part);
            if (pass < halves) {
                lines = activator.lines_of_h(tile, part, pass);
            } else {
                if (halves > 0)
                    sync_threads<EPILOGUE_THREADS>(BARRIER);
                activator.template activate<INTERLEAVED>(lines, team, activation);
                if (!product.unaligned)
                    return;
                sync_warp();
                sync_threads<EPILOGUE_THREADS>(BARRIER);
            }
            store_lines(shared.c[team], lines);
            sync_warp();
        }
    }

    /* The teams hand over h and a apart, so every tile must have steps. */
    DEVICE void store_activated(const Tile &tile) {
        if (product.h.data)
            drain(tile, [&](int team) {
                store_and(product, tile, team, [&] {
#pragma unroll 1
                    for (int half = 0; half < 2 && product.unaligned; half++)
                        store_lines(shared.c[team],
                                    activator.lines_of_h(tile, tile.part(team), half));
                });
            });
        drain(tile, [&](int team) {
            if (!product.unaligned)
                return store_and<true>(product, tile, team, [] {});
            StagedLines lines = activator.lines_of_a(tile, tile.part(team));
            lines.order = {};
            store_lines(shared.c[team], lines);
        });
    }

    template <bool INTERLEAVED, class Function>
    DEVICE void run_with(const Function &activation) {
        if (product.output == DEACTIVATE)
            return tiles.for_each([&](const Tile &tile) {
                drain(tile, [&](int team) {
                    activator.template deactivate<INTERLEAVED>(tile, tile.part(team), team,
                                                               activation);
                });
            });
        tiles.for_each([&](const Tile &tile) {
            drain(tile, [&](int team) {
                store_and(product, tile, team,
                          [&] { activate<INTERLEAVED>(tile, team, activation); });
            });
            if (chain.length > 1 && elect_one())
                release_count(chain.finished_of(tile), tile.solo ? CLUSTER_BLOCKS : 1);
            sync_warp();
        });
    }

    /* Each kind of output has its own loop over the tiles, and so all the registers to itself. */
    DEVICE void run() {
        const auto apply = [&](const auto &activation) {
            activator.interleaved() ? run_with<true>(activation) : run_with<false>(activation);
        };
        const moe_activation &options = product.activation;
        if (product.output == STORE)
            tiles.for_each([&](const Tile &tile) {
                ride_until_staged(tile);
                store(product, tile);
            });
        else if (product.output == UNALIGNED)
            tiles.for_each([&](const Tile &tile) {
                store_by_lines(product.c, product.weight_gradient ? tile.expert : 0, tile);
            });
        else if (product.output == WIDE)
            tiles.for_each([&](const Tile &tile) {
                ride_until_staged(tile);
                if (tile.expert >= product.first_rounded)
                    return store_by_lines(chain.whole, tile.expert - product.runs, tile);
#pragma unroll 1
                for (int box = 0; box < tile.boxes; box += WIDE_BOXES)
                    drain(tile, [&](int team) {
                        WideRound(chain, shared.c[team], tile, tile.part(team), box).store<T>();
                    });
            });
        else if (product.output == TEAMS_ACTIVATE)
            tiles.for_each([&](const Tile &tile) { store_activated(tile); });
        else if (PlainSwiglu::serves(options))
            apply(PlainSwiglu());
        else
            with_activation<true>(options, apply);

        if (chain.length > 1)
            tiles.for_each([&](const Tile &tile) { store(chain.links[1], tile); });
    }
};

#endif

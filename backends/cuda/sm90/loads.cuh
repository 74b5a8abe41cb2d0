/* The warps that fill the stages: one for B, and one for each team's A. Whatever lies past the end
 * of an expert's rows loads as zeros, in both operands, so no expert sees its neighbour's NaN. */
#ifndef MOE_SM90_LOADS_CUH
#define MOE_SM90_LOADS_CUH

#include "shifted_a.cuh"
#include "tiles.cuh"

/* The coordinates of one step of an operand whose k runs along the tile's rows. */
DEVICE int4 step_of_rows(const Tile &tile, int column, int step) {
    const int row = tile.begin + step * BOX;
    return ragged_box(column, row, least(tile.end - row, BOX));
}

/* Each block loads every other box, for both, unless they go solo. */
DEVICE void load_b(const Chain &chain, Shared &shared) {
    Filler filler = {shared, chain.b_ring};
    const auto load = [&](const Product &product, const Tile &tile) {
        const int steps = tile.steps, boxes = tile.boxes;
        const auto ask_for_tile = [&](bool now) {
            shared.wanted.arrive(now && !product.eager && lane_id() == 0 && cluster_rank() == 0);
        };
        ask_for_tile(steps < CLAIM_STEPS);
        const bool solo = tile.solo;
#pragma unroll 1
        for (int step = 0; step < steps; step++, filler.advance()) {
            const auto place = [&](int box) {
                const int column = product.column(tile, box) + product.half(box) * product.n_width;
                if (product.weight_gradient)
                    return step_of_rows(tile, column, step);
                const int k = product.k_of(tile, step);
                return product.b_major == K_MAJOR ? stack_box(k, column, tile.expert)
                                                  : stack_box(column, k, tile.expert);
            };
            ask_for_tile(steps - step == CLAIM_STEPS);
            Barrier &loaded = filler.loaded();
            const uint32_t to = shared_address(filler.boxes());
            const int4 at[] = {place(cluster_rank()), place(cluster_rank() + CLUSTER_BLOCKS)};
            filler.await_room();
            if (elect_one()) {
                loaded.arrive_expecting(boxes * BOX_BYTES);
                if (solo) {
#pragma unroll 1
                    for (int box = 0; box < boxes; box++)
                        load_box(to + box * BOX_BYTES, product.b_map, place(box), loaded);
                } else {
#pragma unroll
                    for (int i = 0; i < TILE_BOXES / CLUSTER_BLOCKS; i++)
                        if (const int box = cluster_rank() + i * CLUSTER_BLOCKS; box < boxes)
                            load_box_for_pair(to + box * BOX_BYTES, product.b_map, at[i], loaded);
                }
            }
        }
    };
    Tiles tiles = {shared};
    tiles.for_each([&](const Tile &tile) { load(chain.links[0], tile); });
    if (chain.length > 1)
        tiles.for_each([&](const Tile &tile) { load(chain.links[1], tile); });
}

/* A stage counts a warp's worth of arrivals for each team, however its A comes. */
DEVICE void load_boxes_of_a(const Product &product, const Tile &tile, int team, Filler &filler) {
    const Part part = tile.part(team);
#pragma unroll 1
    for (int step = 0; step < tile.steps; step++, filler.advance()) {
        Barrier &loaded = filler.loaded();
        const int4 at = product.weight_gradient
                            ? step_of_rows(tile, part.first, step)
                            : ragged_box(product.k_of(tile, step), part.first, part.count);
        filler.await_room();
        if (elect_one()) {
            loaded.arrive_expecting(part.count ? BOX_BYTES : 0);
            if (part.count)
                load_box(shared_address(filler.boxes()) + team * BOX_BYTES, product.a_map, at,
                         loaded);
            loaded.arrive_for(WARP - 1);
        }
    }
}

/* The copy engine cannot gather, so two warps do: eight lanes a row, four rows at a time. A warp
 * issues slowly beside the tensor cores, so the loops spend as few instructions a copy as they can.
 */
struct RowGather {
    static constexpr int ROW_LANES = BOX / CHUNK, ROWS_AT_ONCE = WARP / ROW_LANES;
    static constexpr int WARP_COPIES =
        WARP / ROWS_AT_ONCE; /* for as many rows as there are lanes */

    /* A load returns only after the copies before it, so the index is fetched this far ahead. */
    static constexpr int FETCHED_STEPS = 4;

    const Product &product;
    int warp;
    Filler &filler;

    DEVICE static int chunk() { return lane_id() % ROW_LANES; }

    /* Where a lane's `i`th copy goes in a box. */
    DEVICE static uint32_t place(int i) {
        return box_offset(i % 2 * ROWS_AT_ONCE + lane_id() / ROW_LANES, chunk()) +
               i / 2 * 2 * ROWS_AT_ONCE * BOX_ROW_BYTES;
    }

    /* The index of a row for each lane, from `row` up to `end`. */
    DEVICE int fetch(int row, int end) const {
        return row + lane_id() < end ? product.index[row + lane_id()] : -1;
    }

    DEVICE int checked(int source) const {
        return checked_index(source, product.source_rows, product.fault);
    }

    /* The source of a lane's `i`th copy. */
    DEVICE static int dealt(int sources, int i) {
        return shuffle(sources, i * ROWS_AT_ONCE + lane_id() / ROW_LANES);
    }

    /* A column of the source's first row. Behind a shuffle, the compiler cannot take this sum apart
     * and redo it in every copy. */
    DEVICE const char *top_of(int column) const {
        const uint64_t top =
            reinterpret_cast<uint64_t>(product.source + column * int(sizeof(uint16_t)));
        return reinterpret_cast<const char *>(shuffle(top, lane_id()));
    }

    DEVICE const char *below(const char *top, int source) const {
        return top + uint64_t(uint32_t(source)) * product.source_stride;
    }

    /* Calls copy(the stage's first box) once there is room. */
    template <class Copy>
    DEVICE void fill(Copy copy) {
        filler.await_room();
        copy(shared_address(filler.boxes()));
        filler.loaded().arrive_after_copies();
        filler.advance();
    }

    /* A row product. Each warp fills one team's box, from the same rows at every step. */
    DEVICE void along_m(const Tile &tile) {
        const Part part = tile.part(warp);
        const int steps = tile.steps;
        if (part.count == 0 || steps == 0) {
#pragma unroll 1
            for (int step = 0; step < steps; step++)
                fill([](uint32_t) {});
            return;
        }
        const int end = part.first + part.count;
        const int low = fetch(part.first, end), high = fetch(part.first + WARP, end);
        const int halves[] = {checked(low), checked(high)};
        const char *top = top_of(chunk() * CHUNK), *from[2 * WARP_COPIES];
        uint32_t absent = 0; /* a bit for each copy */
#pragma unroll
        for (int i = 0; i < 2 * WARP_COPIES; i++) {
            const int source = dealt(halves[i / WARP_COPIES], i % WARP_COPIES);
            from[i] = below(top, source);
            absent |= uint32_t(source < 0) << i;
        }
        /* Within a run, the step is an offset in the instruction. L2 fetches two at a time. */
        constexpr int RUN = 4;
#pragma unroll 1
        for (int step = 0; step < steps; step += RUN) {
#pragma unroll
            for (int ahead = 0; ahead < RUN && step + ahead < steps; ahead++)
                fill([&](uint32_t boxes) {
                    const uint32_t zeros =
                        (step + ahead) * BOX + chunk() * CHUNK < product.k_width ? absent : ~0u;
#pragma unroll
                    for (int i = 0; i < 2 * WARP_COPIES; i++)
                        copy_16<2 * BOX_ROW_BYTES>(boxes + warp * BOX_BYTES + place(i),
                                                   from[i] + ahead * BOX_ROW_BYTES,
                                                   zeros & 1u << i);
                });
#pragma unroll
            for (const char *&row : from)
                advance_alone<RUN * BOX_ROW_BYTES>(row);
        }
    }

    /* A weight gradient. Each warp fills half the rows of both teams' boxes, and every step has
     * other rows. Columns past the width are left as they are: they reach only sums that are not
     * stored. */
    DEVICE void along_k(const Tile &tile) {
        constexpr int TEAM_COLUMNS = CLUSTER_BLOCKS * BOX;
        const int column = tile.first + chunk() * CHUNK;
        const char *top = top_of(column);
        const bool inside[] = {column < product.m_width, column + TEAM_COLUMNS < product.m_width};

        /* These loads have no condition, or the compiler would wait for them at once. */
        int row = tile.begin + warp * WARP + lane_id(), next[FETCHED_STEPS];
        const auto fetch_next = [&] {
#pragma unroll
            for (int i = 0; i < FETCHED_STEPS; i++)
                next[i] = product.index[least(row + i * BOX, product.rows - 1)];
        };
        fetch_next();
        uint32_t furthest = 0; /* of the sources plus one, to check them all at once */
#pragma unroll 1
        for (int step = 0; step < tile.steps; step += FETCHED_STEPS) {
            int fetched[FETCHED_STEPS];
#pragma unroll
            for (int i = 0; i < FETCHED_STEPS; i++, row += BOX) {
                fetched[i] = row < tile.end ? next[i] : -1;
                furthest = most(furthest, uint32_t(fetched[i]) + 1);
            }
            fetch_next();
#pragma unroll
            for (int ahead = 0; ahead < FETCHED_STEPS && step + ahead < tile.steps; ahead++) {
                uint32_t sources[WARP_COPIES];
                const char *from[WARP_COPIES];
#pragma unroll
                for (int i = 0; i < WARP_COPIES; i++) {
                    sources[i] = dealt(fetched[ahead], i);
                    from[i] = below(top, sources[i]);
                    pin(from[i]); /* before the wait for room */
                }
                fill([&](uint32_t boxes) {
#pragma unroll
                    for (int i = 0; i < WARP_COPIES; i++)
#pragma unroll
                        for (int team = 0; team < TEAMS; team++)
                            copy_16(boxes + team * BOX_BYTES + warp * WARP * BOX_ROW_BYTES +
                                        place(i),
                                    from[i] + team * TEAM_COLUMNS * sizeof(uint16_t),
                                    sources[i] >= uint32_t(product.source_rows), inside[team]);
                });
            }
        }
        checked(int(furthest - 1));
    }
};

DEVICE void load_a(const Chain &chain, Shared &shared, int team) {
    const Product &first = chain.links[0];
    Filler filler = {shared, chain.a_ring};
    Tiles tiles = {shared};
    RowGather gather = {first, team, filler};
    if (first.shifted)
        tiles.for_each(ShiftedLoads(first, team, filler));
    else if (!first.index)
        tiles.for_each([&](const Tile &tile) { load_boxes_of_a(first, tile, team, filler); });
    else if (first.weight_gradient)
        tiles.for_each([&](const Tile &tile) { gather.along_k(tile); });
    else
        tiles.for_each([&](const Tile &tile) { gather.along_m(tile); });

    if (chain.length > 1)
        tiles.for_each([&](const Tile &tile) {
            fence_async_global();
            load_boxes_of_a(chain.links[1], tile, team, filler);
        });
}

#endif

/* The warps that fill the stages: one for B, and one for each team's A. Whatever lies past the end
 * of an expert's rows loads as zeros, in both operands, so no expert sees its neighbour's NaN. */
#ifndef MOE_SM90_LOADS_CUH
#define MOE_SM90_LOADS_CUH

#include "schedule.cuh"

/* The coordinates of one step of an operand whose k runs along the tile's rows. */
DEVICE int4 step_of_rows(const Tile &tile, int column, int step) {
    const int row = tile.begin + step * BOX;
    return ragged_box(column, row, least(tile.end - row, BOX));
}

/* Each block loads every other box, for both, unless they go solo. */
DEVICE void load_b(const Product &product, Shared &shared) {
    uint32_t clock = 0, stage = 0;
    for_each_tile(shared, [&](const Tile &tile) {
        const int steps = product.steps(tile), boxes = product.boxes(tile);
        const auto ask_for_tile = [&](bool now) {
            shared.wanted.arrive(now && lane_id() == 0 && cluster_rank() == 0);
        };
        ask_for_tile(steps < CLAIM_STEPS);
        const bool solo = product.solo(tile);
#pragma unroll 1
        for (int step = 0; step < steps; step++, clock++) {
            const auto place = [&](int box) {
                const int column = product.column(tile, box) + product.half(box) * product.n_width;
                if (product.weight_gradient)
                    return step_of_rows(tile, column, step);
                const int k = product.k_of(tile, step);
                return product.b_major == K_MAJOR ? stack_box(k, column, tile.expert)
                                                  : stack_box(column, k, tile.expert);
            };
            ask_for_tile(steps - step == CLAIM_STEPS);
            Barrier &loaded = shared.loaded[clock % A_STAGES];
            const uint32_t to = shared_address(&shared.b[stage]);
            const int4 at[] = {place(cluster_rank()), place(cluster_rank() + CLUSTER_BLOCKS)};
            shared.await_room(clock, B_STAGES);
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
            stage = stage + 1 == B_STAGES ? 0 : stage + 1;
        }
    });
}

DEVICE void load_a(const Product &product, Shared &shared, int team) {
    uint32_t clock = 0;
    for_each_tile(shared, [&](const Tile &tile) {
        const Part part(product, tile, team);
        const int steps = product.steps(tile);
#pragma unroll 1
        for (int step = 0; step < steps; step++, clock++) {
            Barrier &loaded = shared.loaded[clock % A_STAGES];
            const int4 at = product.weight_gradient
                                ? step_of_rows(tile, part.first, step)
                                : ragged_box(product.k_of(tile, step), part.first, part.count);
            shared.await_room(clock, A_STAGES);
            if (elect_one()) {
                loaded.arrive_expecting(part.count ? BOX_BYTES : 0);
                if (part.count)
                    load_box(shared_address(&shared.a[clock % A_STAGES][team]), product.a_map, at,
                             loaded);
            }
        }
    });
}

/* The copy engine cannot gather, so two warps do: eight lanes a row, four rows at a time. A warp
 * issues slowly beside the tensor cores, so the loops spend as few instructions a copy as they can.
 */
struct RowGather {
    static constexpr int ROW_LANES = BOX / CHUNK, ROWS_AT_ONCE = WARP / ROW_LANES;
    static constexpr int WARP_COPIES =
        WARP / ROWS_AT_ONCE; /* for as many rows as there are lanes */

    const Product &product;
    Shared &shared;
    int warp;
    uint32_t clock = 0;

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
        shared.await_room(clock, A_STAGES);
        copy(shared_address(&shared.a[clock % A_STAGES]));
        shared.loaded[clock++ % A_STAGES].arrive_after_copies();
    }

    /* A row product. Each warp fills one team's box, from the same rows at every step. */
    DEVICE void along_m(const Tile &tile) {
        const Part part(product, tile, warp);
        const int steps = product.steps(tile);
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
        /* Within a run, the step is an offset in the instruction. */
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
                        copy_16(boxes + warp * BOX_BYTES + place(i),
                                from[i] + ahead * BOX_ROW_BYTES, zeros & 1u << i);
                });
#pragma unroll
            for (const char *&row : from)
                asm("add.u64 %0, %0, %1;" : "+l"(row) : "n"(RUN * BOX_ROW_BYTES)); /* kept apart */
        }
    }

    /* A weight gradient. Each warp fills half the rows of both teams' boxes. Every step has other
     * rows, whose index is fetched a step ahead. Columns past the width are left as they are: they
     * reach only sums that are not stored. */
    DEVICE void along_k(const Tile &tile) {
        constexpr int TEAM_COLUMNS = CLUSTER_BLOCKS * BOX;
        const int column = tile.m * TILE_M + cluster_rank() * BOX + chunk() * CHUNK;
        const char *top = top_of(column);
        int row = tile.begin + warp * WARP, next = fetch(row, tile.end);
#pragma unroll 1
        for (int step = product.steps(tile); step > 0; step--) {
            const int fetched = checked(next);
            next = fetch(row += BOX, tile.end);
            int sources[WARP_COPIES];
#pragma unroll
            for (int i = 0; i < WARP_COPIES; i++)
                sources[i] = dealt(fetched, i);
            fill([&](uint32_t boxes) {
#pragma unroll
                for (int team = 0; team < TEAMS; team++) {
                    if (column + team * TEAM_COLUMNS >= product.m_width)
                        break;
#pragma unroll
                    for (int i = 0; i < WARP_COPIES; i++)
                        copy_16(boxes + team * BOX_BYTES + warp * WARP * BOX_ROW_BYTES + place(i),
                                below(top, sources[i]) + team * TEAM_COLUMNS * sizeof(uint16_t),
                                sources[i] & INT32_MIN);
                }
            });
        }
    }

    DEVICE void operator()(const Tile &tile) {
        product.weight_gradient ? along_k(tile) : along_m(tile);
    }
};

#endif

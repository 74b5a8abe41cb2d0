/* The warps that fill the stages: one for B, and one for each team's A. Whatever lies past the end
 * of an expert's rows loads as zeros, in both operands, so no expert sees its neighbour's NaN. */
#ifndef MOE_SM90_LOADS_CUH
#define MOE_SM90_LOADS_CUH

#include "schedule.cuh"

/* The coordinates of one step of an operand whose k runs along the tile's rows. */
DEVICE int3 step_of_rows(const Tile &tile, int column, int step) {
    const int row = tile.begin + step * BOX;
    return ragged_box(column, row, least(tile.end - row, BOX));
}

DEVICE int3 b_box(const Product &product, const Tile &tile, int box, int step) {
    const int column = product.column(tile, box) + product.half(box) * product.n_width;
    if (product.weight_gradient)
        return step_of_rows(tile, column, step);
    return product.b_major == K_MAJOR ? make_int3(step * BOX, column, tile.expert)
                                      : make_int3(column, step * BOX, tile.expert);
}

/* Each block loads every other box, for both. */
DEVICE void load_b(const Product &product, Shared &shared) {
    uint32_t clock = 0, stage = 0;
    const int ahead = product.tune & 15;
    for_each_tile(shared, [&](const Tile &tile) {
        if (lane_id() == 0) {
            if (cluster_rank() == 0)
                shared.wanted.arrive();
            const int steps = product.steps(tile), boxes = product.boxes(tile);
            for (int step = 0; step < steps; step++, clock++) {
                Barrier &loaded = shared.loaded[clock % A_STAGES];
                if (ahead)
                    for (int s = step ? step + ahead : 0; s <= step + ahead && s < steps; s++)
                        for (int box = cluster_rank(); box < boxes; box += CLUSTER_BLOCKS)
                            prefetch_box(product.b_map, b_box(product, tile, box, s));
                shared.await_room(clock, B_STAGES);
                loaded.arrive_expecting(boxes * BOX_BYTES);
                for (int box = cluster_rank(); box < boxes; box += CLUSTER_BLOCKS)
                    load_box_for_pair(shared_address(&shared.b[stage][box]), product.b_map,
                                      b_box(product, tile, box, step), loaded);
                stage = stage + 1 == B_STAGES ? 0 : stage + 1;
            }
        }
        sync_warp();
    });
}

DEVICE void load_a(const Product &product, Shared &shared, int team) {
    uint32_t clock = 0;
    for_each_tile(shared, [&](const Tile &tile) {
        if (lane_id() == 0) {
            const Part part(product, tile, team);
            const int steps = product.steps(tile);
            for (int step = 0; step < steps; step++, clock++) {
                Barrier &loaded = shared.loaded[clock % A_STAGES];
                shared.await_room(clock, A_STAGES);
                loaded.arrive_expecting(part.count ? BOX_BYTES : 0);
                if (part.count)
                    load_box(shared_address(&shared.a[clock % A_STAGES][team]), product.a_map,
                             product.weight_gradient
                                 ? step_of_rows(tile, part.first, step)
                                 : ragged_box(step * BOX, part.first, part.count),
                             loaded);
            }
        }
        sync_warp();
    });
}

/* The copy engine cannot gather, so a warp does: eight lanes a row, four rows at a time. */
struct RowGather {
    static constexpr int ROW_LANES = BOX / CHUNK, ROWS_AT_ONCE = WARP / ROW_LANES;
    static constexpr int COPIES = BOX / ROWS_AT_ONCE;

    const Product &product;
    Shared &shared;
    int team;
    uint32_t clock;

    /* The index of rows `lane` and `lane + 32` of a box with `count` rows from `row` on. */
    DEVICE int2 fetch(int row, int count) const {
        const int32_t *index = product.index + row + lane_id();
        return make_int2(lane_id() < count ? index[0] : -1,
                         lane_id() + WARP < count ? index[WARP] : -1);
    }

    /* Hands each lane the sources of its own copies. */
    DEVICE void deal(int2 fetched, int (&sources)[COPIES]) const {
        const int low = checked_index(fetched.x, product.source_rows, product.fault);
        const int high = checked_index(fetched.y, product.source_rows, product.fault);
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            sources[i] = shuffle(i < COPIES / 2 ? low : high,
                                 i * ROWS_AT_ONCE % WARP + lane_id() / ROW_LANES);
    }

    DEVICE void copy_step(const int (&sources)[COPIES], int first_column, int width, bool wanted) {
        const int chunk = lane_id() % ROW_LANES, column = first_column + chunk * CHUNK;
        const uint32_t box = shared_address(&shared.a[clock % A_STAGES][team]);
        const int row = lane_id() / ROW_LANES;
        uint32_t to[] = {box + box_offset(row, chunk), box + box_offset(row + ROWS_AT_ONCE, chunk)};
        const char *from = product.source + column * sizeof(uint16_t);
        uint32_t limit = column < width ? product.source_rows : 0;
        /* Computed once, and not again inside each copy. */
        asm volatile("" : "+r"(to[0]), "+r"(to[1]), "+l"(from), "+r"(limit));
        shared.await_room(clock, A_STAGES);
        if (wanted) {
#pragma unroll
            for (int i = 0; i < COPIES; i++)
                copy_16(to[i % 2] + i / 2 * 2 * ROWS_AT_ONCE * BOX_ROW_BYTES, from, sources[i],
                        product.source_stride, limit);
        }
        shared.loaded[clock++ % A_STAGES].arrive_after_copies();
    }

    DEVICE void operator()(const Tile &tile) {
        const Part part(product, tile, team);
        const int steps = product.steps(tile);
        int sources[COPIES];
        if (!product.weight_gradient) {
            deal(fetch(part.first, steps ? part.count : 0), sources);
            for (int step = 0; step < steps; step++)
                copy_step(sources, step * BOX, product.k_width, part.count);
            return;
        }
        /* Every step has other rows. Their index is fetched two steps ahead. */
        const auto fetch_step = [&](int step) {
            return fetch(tile.begin + step * BOX, tile.end - tile.begin - step * BOX);
        };
        int2 even = fetch_step(0), odd = fetch_step(1);
        const auto take_step = [&](int2 &fetched, int step) {
            deal(fetched, sources);
            fetched = fetch_step(step + 2);
            copy_step(sources, part.first, product.m_width, part.count);
        };
        for (int step = 0; step < steps; step += 2) {
            take_step(even, step);
            if (step + 1 < steps)
                take_step(odd, step + 1);
        }
    }
};

#endif
